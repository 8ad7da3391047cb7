"""The part of an audit that executes audited code: the comparisons, then the author's benchmark scripts."""

import secrets
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kaudit.auditor.config.loading import LoadedConfig
from kaudit.auditor.harness.failures import CannotCheck
from kaudit.auditor.model import Finding, NotChecked, Script
from kaudit.auditor.options import Options
from kaudit.auditor.stages import reading
from kaudit.auditor.stages.observed import Observed, Progress, Suspect
from kaudit.auditor.tasks.task import Task
from kaudit.rules.scan import ScanResult

if TYPE_CHECKING:
    from kaudit.auditor.stages.running import Runner


@dataclass
class Executed:
    runs: list[Observed] = field(default_factory=list)
    scripts: list[Script] = field(default_factory=list)
    script_findings: list[Finding] = field(default_factory=list)
    not_checked: list[NotChecked] = field(default_factory=list)
    environment: dict[str, Any] = field(default_factory=dict)


def execute(
    target: Path, config: LoadedConfig, tasks: Sequence[Task], scan: ScanResult, options: Options, progress: Progress
) -> Executed:
    done = Executed()
    suspects = [reading.as_suspect(task, scan) for task in tasks]
    if not suspects:
        return done
    progress("starting the harness")
    try:
        with runner(options) as opened:
            for number, suspect in enumerate(suspects, 1):
                name = f"{suspect.task.name} ({number}/{len(suspects)})" if len(suspects) > 1 else suspect.task.name
                if "syntax-error" in suspect.suspected:
                    done.runs.append(_not_run(suspect, "It does not parse."))
                else:
                    done.runs.append(opened.compare(suspect, _prefixed(progress, name)))
            done.not_checked += [
                NotChecked(check=f"sandbox layer: {layer.name}", reason=f"It {layer.detail}.")
                for layer in opened.sandbox
                if not layer.active
            ]
            done.environment = opened.environment()
    except CannotCheck as reason:
        done.runs += [_not_run(suspect, str(reason)) for suspect in suspects[len(done.runs) :]]
    return done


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


def _not_run(suspect: Suspect, reason: str) -> Observed:
    gap = NotChecked(check="running the kernel", reason=reason, required=True, comparison=suspect.task.name)
    return Observed(suspect.task.comparison(), (), (gap,), suspect.reach, {})


def _prefixed(progress: Progress, name: str) -> Progress:
    return lambda step: progress(f"{name}: {step}")
