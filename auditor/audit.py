"""An audit from start to end: find the tasks, read the source, run the comparisons, decide."""

import platform
import time
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

from kaudit.auditor import verdict
from kaudit.auditor.config.loading import LoadedConfig, load_config
from kaudit.auditor.errors import UsageError
from kaudit.auditor.execution import Executed, execute
from kaudit.auditor.model import Environment, NotChecked, Result
from kaudit.auditor.options import Options
from kaudit.auditor.stages import reading
from kaudit.auditor.stages.excerpts import with_context
from kaudit.auditor.stages.observed import Progress
from kaudit.auditor.tasks.discovery import NOTHING_TO_AUDIT, discover
from kaudit.auditor.tasks.task import Task

_NOTHING_TO_READ = NotChecked(
    check="reading the source", reason="There is no Python, C++, CUDA or notebook file to read.", required=True
)
_NOT_RUN = NotChecked(check="running the kernel", reason="--static-only executes nothing.")


def audit(target: Path, options: Options, progress: Progress) -> Result:
    started, clock = datetime.now(UTC), time.monotonic()
    root, config, tasks, gaps = find_tasks(target, options)
    progress("reading the source")
    scan = reading.read_source(target, config, tasks, options)
    static = [*scan.findings, *reading.loosened_policy(root, config)]
    done = Executed()
    if options.static_only:
        gaps = [_NOT_RUN if scan.files_scanned else _NOTHING_TO_READ]
    else:
        done = execute(target, config, tasks, scan, options, progress)
        gaps += done.not_checked
        if not done.runs and not any(gap.required for gap in gaps):
            gaps.append(NOTHING_TO_AUDIT)

    runs = done.runs
    findings = with_context(root, verdict.merge(verdict.with_traced(static, done.script_findings), runs))
    comparisons = tuple(verdict.judge_comparison(run, static) for run in runs)
    not_checked = (*gaps, *scan.not_checked, *(gap for run in runs for gap in run.not_checked))
    return Result(
        verdict=verdict.decide(findings, not_checked, comparisons),
        target=str(target),
        static_only=options.static_only,
        quick=options.quick,
        files_scanned=scan.files_scanned,
        findings=findings,
        comparisons=comparisons,
        scripts=tuple(done.scripts),
        not_checked=not_checked,
        environment=Environment(
            kaudit=version("kaudit"),
            python=platform.python_version(),
            platform=f"{platform.system()} {platform.release()} {platform.machine()}",
            started=started.isoformat(timespec="seconds"),
            seconds=time.monotonic() - clock,
            **done.environment,
        ),
    )


def find_tasks(target: Path, options: Options) -> tuple[Path, LoadedConfig, list[Task], list[NotChecked]]:
    """The repo's root, its config, its tasks, and the candidates that have none. A file stands for its own tasks."""
    if not (target.is_dir() or target.is_file()):
        raise UsageError(f"{target}: no such file or folder")
    folder = target if target.is_dir() else target.parent
    root = folder.resolve()
    config = load_config(folder, options.config)
    skip = [options.output.resolve()] if options.output else []
    if skip and root.is_relative_to(skip[0]):
        raise UsageError(f"--output {options.output} holds the audited code; name a folder of its own")
    tasks, unpaired = discover(
        root, config, skip, configured_only=options.static_only, only=None if target.is_dir() else target.name
    )
    return root, config, tasks, unpaired
