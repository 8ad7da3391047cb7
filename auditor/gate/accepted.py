"""The baseline file: findings that a maintainer has accepted."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict

from kaudit.auditor.config.schema import Reason
from kaudit.auditor.errors import UsageError
from kaudit.auditor.files.reading import parse_stored, read_text
from kaudit.auditor.model import Finding, Severity, Status, Suppression


class Accepted(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    fingerprint: str
    rule: str
    path: str
    message: str = ""
    """For whoever reviews the file. Only the fingerprint is matched."""
    reason: Reason


class BaselineFile(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    baseline_version: Literal[1]
    findings: tuple[Accepted, ...]

    def to_json(self) -> str:
        return json.dumps(self.model_dump(), indent=2) + "\n"


def read_baseline(file: Path, shown: Path | None = None) -> BaselineFile:
    text = read_text(file)
    return parse_stored(BaselineFile, text, shown or file, what="baseline file", version_key="baseline_version")


def suppressions_in(file: Path, shown: Path) -> dict[str, Suppression]:
    entries = read_baseline(file, shown).findings
    lines = {word: number for number, line in enumerate(read_text(file).split("\n"), 1) for word in line.split('"')}
    return {
        each.fingerprint: Suppression(
            kind="baseline", reason=each.reason, path=shown.as_posix(), line=lines.get(each.fingerprint, 1)
        )
        for each in entries
    }


def with_findings(kept: Iterable[Accepted], findings: Sequence[Finding], reason: str, *, prune: bool) -> BaselineFile:
    """Adds the errors and warnings that stand. An entry that is there keeps its reason; `prune` drops stale ones."""
    current = {finding.fingerprint for finding in findings}
    entries = {each.fingerprint: each for each in kept if not prune or each.fingerprint in current}
    for finding in findings:
        by_source = finding.suppression is not None and finding.suppression.kind != "baseline"
        if finding.severity is Severity.NOTE or finding.status is Status.REFUTED or by_source:
            continue
        if finding.fingerprint is None:
            raise UsageError("the report has no fingerprints; make it again with this version of kaudit")
        facts = finding.model_dump(include={"fingerprint", "rule", "path", "message"})
        why = finding.suppression.reason if finding.suppression else reason
        entries.setdefault(finding.fingerprint, Accepted(**facts, reason=why))
    ordered = sorted(entries.values(), key=lambda each: (each.path, each.rule, each.fingerprint))
    return BaselineFile(baseline_version=1, findings=tuple(ordered))
