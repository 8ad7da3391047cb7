"""SARIF 2.1.0, within the limits of GitHub's code scanning."""

from collections.abc import Mapping
from typing import Any, ClassVar, Protocol
from urllib.parse import quote

from kaudit.auditor.model import Finding, Patch, Result, Verdict
from kaudit.reports import phrases, summary
from kaudit.reports.escaping import visible
from kaudit.reports.json import strict_json

_MOST_RESULTS = 25_000
_MOST_RELATED = 100

Json = dict[str, Any]


class RuleText(Protocol):
    summary: ClassVar[str]

    @property
    def explanation(self) -> str: ...


def render_sarif(result: Result, rules: Mapping[str, RuleText]) -> str:
    """Refuted findings are left out. A rule that `rules` lacks, as in an old report, is described by its id."""
    findings = phrases.unrefuted(result)
    kept = findings[:_MOST_RESULTS]
    ids = sorted({finding.rule for finding in kept})
    notices = []
    for gap in summary.gaps(result.not_checked):
        notices.append(("warning" if gap.required else "note", f"Not checked: {phrases.missing(gap)}. {gap.reason}"))
    for each in summary.unmet(result):
        level = "error" if each.outcome is Verdict.FAIL else "warning"
        notices.append((level, f"{phrases.demand(each)}: {each.detail}"))
    if len(findings) > len(kept):
        notices.append(("warning", f"{len(findings) - len(kept):,} more findings are in report.json."))
    run = {
        "tool": {
            "driver": {
                "name": "kaudit",
                "version": result.environment.kaudit,
                "rules": [_rule(each, rules.get(each)) for each in ids],
            }
        },
        "invocations": [
            {
                "executionSuccessful": result.verdict is not Verdict.INCOMPLETE,
                "toolExecutionNotifications": [{"level": level, "message": _message(text)} for level, text in notices],
            }
        ],
        "columnKind": "unicodeCodePoints",
        "results": [_result(result, finding) | {"ruleIndex": ids.index(finding.rule)} for finding in kept],
        "properties": {
            "verdict": result.verdict,
            "reason": summary.reason(result),
            "comparisons": [
                each.model_dump(include={"name", "verdict", "claimed", "speedup"}) for each in result.comparisons
            ],
        },
    }
    return strict_json({"$schema": "https://json.schemastore.org/sarif-2.1.0.json", "version": "2.1.0", "runs": [run]})


def _rule(rule_id: str, rule: RuleText | None) -> Json:
    short, markdown = (rule.summary, rule.explanation) if rule else (rule_id, rule_id)
    return {
        "id": rule_id,
        "shortDescription": {"text": short},
        "fullDescription": {"text": short},
        "help": {"text": markdown, "markdown": markdown},
    }


def _result(result: Result, finding: Finding) -> Json:
    entry: Json = {
        "ruleId": finding.rule,
        # Not every reader heeds `suppressions`, and an error there would block the merge all the same.
        "level": "note" if finding.suppression else finding.severity,
        "message": _message("\n".join(phrases.described(finding))),
        "locations": [_location(result, finding.path, finding.line, finding.column)],
        "relatedLocations": [
            _location(result, place.path, place.line) | {"id": number, "message": _message(place.label)}
            for number, place in enumerate(finding.related[:_MOST_RELATED], 1)
        ],
        "suppressions": [],
        "properties": finding.model_dump(include={"category", "severity", "status", "comparison"}, exclude_none=True),
    }
    if finding.fingerprint:
        entry["partialFingerprints"] = {"primaryLocationLineHash": finding.fingerprint}
    if finding.patch and finding.patch.replacements:
        entry["fixes"] = [_fix(result, finding, finding.patch)]
    if finding.new is not None:
        entry["baselineState"] = "new" if finding.new else "unchanged"
    if waiver := finding.suppression:
        kind = "inSource" if waiver.kind == "inline" else "external"
        entry["suppressions"] = [{"kind": kind, "status": "accepted", "justification": visible(waiver.reason)}]
    return entry


def _fix(result: Result, finding: Finding, patch: Patch) -> Json:
    changes: dict[str, list[Json]] = {}
    for each in patch.replacements:
        lines = {"startLine": each.line, "startColumn": 1, "endLine": each.line + each.deleted_lines, "endColumn": 1}
        changes.setdefault(each.path, []).append({"deletedRegion": lines, "insertedContent": {"text": each.text}})
    return {
        "description": _message(finding.fix),
        "artifactChanges": [
            {"artifactLocation": _artifact(phrases.repo_path(result, path)), "replacements": replacements}
            for path, replacements in changes.items()
        ],
        "properties": {"safe": patch.safe},
    }


def _artifact(path: str) -> Json:
    return {"uri": quote(path.lstrip("/"), errors="backslashreplace"), "uriBaseId": "%SRCROOT%"}


def _location(result: Result, path: str, line: int, column: int | None = None) -> Json:
    on_disk, line = phrases.on_disk(result, path, line)
    region = {"startLine": line}
    if column and on_disk == phrases.repo_path(result, path):
        region["startColumn"] = column
    return {"physicalLocation": {"artifactLocation": _artifact(on_disk), "region": region}}


def _message(text: str) -> Json:
    """Even in SARIF's plain text, `{0}` is a placeholder and `[a](b)` is a link."""
    return {"text": visible(text, keep="\n").replace("{", "{{").replace("}", "}}").replace("](", "] (")}
