"""kaudit from Python. These names and those of `kaudit.auditor.model` are public; every other module is private."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from kaudit.auditor import audit
from kaudit.auditor.errors import UsageError
from kaudit.auditor.execution import replay_from_script, runner
from kaudit.auditor.fuzz.saved_case import read_case
from kaudit.auditor.harness.failures import CannotCheck
from kaudit.auditor.model import Result, Verdict
from kaudit.auditor.options import Options
from kaudit.auditor.report_folder import prepare_folder, write_report

__all__ = ["Options", "Replay", "Result", "UsageError", "Verdict", "check", "replay"]


@dataclass(frozen=True)
class Replay:
    verdict: Verdict
    """`fail` while the case still breaks the kernel."""
    comparison: str
    description: str
    detail: str


def check(
    path: str | os.PathLike[str], options: Options | None = None, *, progress: Callable[[str], None] | None = None
) -> Result:
    """Audit a folder or a file. With `options.output`, also write the report there. Bad input raises UsageError."""
    options, target = options or Options(), Path(path)
    if options.output is not None and target.exists():
        prepare_folder(options.output)
    result = audit.audit(target, options, progress or (lambda _: None))
    return result if options.output is None else write_report(result, options.output, options.config)


def replay(
    case: str | os.PathLike[str], options: Options | None = None, *, path: str | os.PathLike[str] | None = None
) -> Replay:
    """Run a saved counter-example again. `path` says where the repo is now, if it has moved."""
    file, options = Path(case), options or Options()
    saved = read_case(file)
    folder = file.resolve().parent
    target = Path(os.path.normpath(folder / saved.target) if path is None else path)
    if not target.exists():
        raise UsageError(f"{file}: the audited code is not at {target}; say where it is with --path")
    if options.config is None and saved.config is not None:
        options = replace(options, config=folder / saved.config)
    options = replace(options, static_only=False)
    with audit.runnable_tasks(target, options) as tasks:
        outcome: tuple[Verdict, str] | None
        try:
            if task := next((task for task in tasks if task.name == saved.comparison), None):
                with runner(options) as opened:
                    outcome = opened.replay(task, saved)
            else:
                root, config, _, _ = audit.find_tasks(target, options)
                outcome = replay_from_script(root, config, tasks, saved, options)
        except CannotCheck as reason:
            outcome = Verdict.INCOMPLETE, str(reason)
    if outcome is None:
        known = ", ".join(task.name for task in tasks) or "none"
        raise UsageError(f"{file}: {target} has no comparison named {saved.comparison!r}; it has: {known}")
    return Replay(outcome[0], saved.comparison, saved.recipe.description, outcome[1])
