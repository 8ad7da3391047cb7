"""An audit from start to end: find the tasks, read the source, run the comparisons, decide."""

import platform
import secrets
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kaudit.auditor import verdict
from kaudit.auditor.config.loading import LoadedConfig, load_config
from kaudit.auditor.errors import UsageError
from kaudit.auditor.harness.failures import CannotCheck
from kaudit.auditor.model import Environment, NotChecked, Result
from kaudit.auditor.options import Options
from kaudit.auditor.stages import reading
from kaudit.auditor.stages.excerpts import with_context
from kaudit.auditor.stages.observed import Observed, Progress, Suspect
from kaudit.auditor.tasks.discovery import NOTHING_TO_AUDIT, discover
from kaudit.auditor.tasks.task import Task

if TYPE_CHECKING:
    from kaudit.auditor.stages.running import Runner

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
    runs: list[Observed] = []
    facts: dict[str, Any] = {}
    if options.static_only:
        gaps = [_NOT_RUN if scan.files_scanned else _NOTHING_TO_READ]
    elif tasks:
        runs, facts, unprotected = _run([reading.as_suspect(task, scan) for task in tasks], options, progress)
        gaps += unprotected
    elif not gaps:
        gaps = [NOTHING_TO_AUDIT]

    findings = with_context(root, verdict.merge(static, runs))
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
        not_checked=not_checked,
        environment=Environment(
            kaudit=version("kaudit"),
            python=platform.python_version(),
            platform=f"{platform.system()} {platform.release()} {platform.machine()}",
            started=started.isoformat(timespec="seconds"),
            seconds=time.monotonic() - clock,
            **facts,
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


@contextmanager
def runner(options: Options) -> Iterator["Runner"]:
    if sys.platform != "linux":
        raise CannotCheck("Running kernels needs Linux. --static-only works here.")
    from kaudit.auditor.harness.launcher import Launcher

    # The launcher comes first, so that its process imports torch while this one does.
    with Launcher() as launcher:
        from kaudit.auditor.stages.running import open_runner

        seed = secrets.randbits(53) if options.seed is None else options.seed
        with open_runner(launcher, options, seed) as opened:
            yield opened


def _run(
    suspects: Sequence[Suspect], options: Options, progress: Progress
) -> tuple[list[Observed], dict[str, Any], list[NotChecked]]:
    runs: list[Observed] = []
    progress("starting the harness")
    try:
        with runner(options) as opened:
            for number, suspect in enumerate(suspects, 1):
                name = f"{suspect.task.name} ({number}/{len(suspects)})" if len(suspects) > 1 else suspect.task.name
                if "syntax-error" in suspect.suspected:
                    runs.append(_not_run(suspect, "It does not parse."))
                else:
                    runs.append(opened.compare(suspect, _prefixed(progress, name)))
            gaps = [
                NotChecked(check=f"sandbox layer: {layer.name}", reason=f"It {layer.detail}.")
                for layer in opened.sandbox
                if not layer.active
            ]
            return runs, opened.environment(), gaps
    except CannotCheck as reason:
        return runs + [_not_run(suspect, str(reason)) for suspect in suspects[len(runs) :]], {}, []


def _not_run(suspect: Suspect, reason: str) -> Observed:
    gap = NotChecked(check="running the kernel", reason=reason, required=True, comparison=suspect.task.name)
    return Observed(suspect.task.comparison(), (), (gap,), suspect.reach, {})


def _prefixed(progress: Progress, name: str) -> Progress:
    return lambda step: progress(f"{name}: {step}")
