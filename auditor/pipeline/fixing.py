"""`kaudit fix` in order: audit, repair, audit a repaired copy, and keep the repairs that held."""

import shutil
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from kaudit.auditor.compare.records import Progress
from kaudit.auditor.errors import UsageError
from kaudit.auditor.model import Finding, Result, Severity
from kaudit.auditor.options import Options
from kaudit.auditor.pipeline import reading
from kaudit.auditor.pipeline.audit import audit, find_tasks
from kaudit.auditor.pipeline.execution import labelled
from kaudit.auditor.repair.draft import Draft
from kaudit.auditor.repair.patches import fixable
from kaudit.auditor.repair.plan import Plan, plan_repairs
from kaudit.auditor.repair.repairer import Repair, Repairer
from kaudit.auditor.tasks.files import repo_files

_MOST_ROUNDS = 8


@dataclass
class Fixing:
    """No file has been changed yet."""

    root: Path
    selected: Sequence[str]
    before: Result
    after: Result | None = None
    """The audit of the repaired copy. None if nothing was repaired, or no script was run."""
    repairs: list[Repair] = field(default_factory=list)
    dropped: list[tuple[Repair, str]] = field(default_factory=list)
    """Each with what the next audit showed."""
    remaining: list[Finding] = field(default_factory=list)
    needing_unsafe: int = 0
    stale: list[str] = field(default_factory=list)
    """Files that changed while they were audited."""

    @property
    def files(self) -> dict[str, tuple[bytes, bytes]]:
        """What each file held, and what it should hold."""
        originals = {each.path: each.before for each in reversed(self.repairs)}
        return {each.path: (originals[each.path], each.after) for each in self.repairs}


def fix(target: Path, options: Options, progress: Progress, *, unsafe: bool) -> Fixing:
    root, config, _, _ = find_tasks(target, options)
    scan_options, selected = reading.options_for_scripts(config, options), reading.selected_rules(config, options)
    as_read = _digests(Draft(root), target)
    current = audit(target, options, progress, patches=False)
    done, draft = Fixing(root, selected, current, remaining=list(current.findings)), Draft(root)
    repairer = Repairer(draft, scan_options)
    given_up: set[tuple[str, str | None]] = set()

    def wanted() -> list[Finding]:
        found = fixable(done.remaining, selected)
        return [each for each in found if (each.rule, each.fingerprint) not in given_up and each.path not in done.stale]

    paths = sorted({each.path for each in wanted()} & as_read.keys())
    done.stale = [path for path in paths if draft.digest(path) != as_read[path]]
    for _ in range(_MOST_ROUNDS):
        plan = plan_repairs(repairer, draft, wanted(), unsafe=unsafe)
        if not plan.repairs:
            break
        if all(script.outcome == "not-run" for script in done.before.scripts):
            cured = {*plan.also_cured, *(each.finding for each in plan.repairs)}
            remaining = [plan.as_edited(each) for each in done.remaining if each not in cured]
        else:
            after = _audit_copy(target, plan.draft, options, labelled(progress, "with the fixes"))
            if failed := _failed(plan, current, after):
                done.dropped += failed
                given_up |= {(each.finding.rule, each.finding.fingerprint) for each, _ in failed}
                continue
            done.after = current = after
            remaining = list(after.findings)
        done.repairs += plan.repairs
        done.remaining, draft = remaining, plan.draft
    if not unsafe:
        done.needing_unsafe = sum(
            not each.safe for each in plan_repairs(repairer, draft, wanted(), unsafe=True).repairs
        )
    return done


def _digests(draft: Draft, target: Path) -> dict[str, str]:
    paths = draft.walk() if target.is_dir() else [target.name]
    return {path: draft.digest(path) for path in paths if path.endswith(".py")}


def _audit_copy(target: Path, draft: Draft, options: Options, progress: Progress) -> Result:
    with tempfile.TemporaryDirectory(prefix="kaudit-fix-") as scratch:
        copy = Path(scratch, draft.root.name)
        try:
            for file in repo_files(draft.root, (Path(scratch),)):
                path = file.relative_to(draft.root)
                (copy / path).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(file, copy / path, follow_symlinks=False)
            for name, content in draft.edited.items():
                (copy / name).parent.mkdir(parents=True, exist_ok=True)
                (copy / name).unlink(missing_ok=True)
                (copy / name).write_bytes(content)
        except OSError as error:
            raise UsageError(
                f"cannot copy {draft.root} to try the fixes: {error}. --static-only needs no copy"
            ) from None
        folders = (draft.root / each if (draft.root / each).is_dir() else each for each in options.pythonpath)
        inside = tuple(each.resolve().relative_to(draft.root) for each in folders)
        again = replace(options, use_cache=False, pythonpath=inside)
        return audit(copy if target.is_dir() else copy / target.name, again, progress, patches=False)


def _failed(plan: Plan, before: Result, after: Result) -> list[tuple[Repair, str]]:
    finished = {each.command for each in before.scripts if each.outcome == "finished"}
    for script in (each for each in after.scripts if each.command in finished and each.outcome != "finished"):
        suspects = [each for each in plan.repairs if each.path == script.path] or plan.repairs
        suspects = [each for each in suspects if not each.safe] or suspects
        return [(each, f"{script.path} then stops early. {script.detail}".strip()) for each in suspects]
    old, new = _tally(before.findings), _tally(after.findings)
    unproven = (each for each in plan.repairs if not each.is_proven)
    kept = (each for each in unproven if new[key := (each.finding.rule, each.finding.path)] >= old[key] > 0)
    return [(each, "The finding is still there with it.") for each in kept]


def _tally(findings: Sequence[Finding]) -> Counter[tuple[str, str]]:
    return Counter((each.rule, each.path) for each in findings if each.severity is not Severity.NOTE)
