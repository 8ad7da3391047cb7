"""The base's kernel as a second baseline, to catch a regression."""

from collections.abc import Mapping
from dataclasses import replace
from typing import get_args

from kaudit.auditor.compare.records import ComparisonRun
from kaudit.auditor.config.schema import Fuzz, FuzzAxis
from kaudit.auditor.gate.proposal import Proposal
from kaudit.auditor.model import BaseKernel
from kaudit.auditor.source.files import NATIVE_SUFFIXES
from kaudit.auditor.tasks.task import Task

_PREBUILT = "The base's kernel cannot be built: the binary on disk is the change's. Set `build` in the configuration."


def rivals(proposal: Proposal, runs: Mapping[str, ComparisonRun], tasks: Mapping[str, Task]) -> dict[str, Task | str]:
    """For each edited kernel that held up: the task that times it against its old self, or why there is none."""
    found: dict[str, Task | str] = {}
    has_binary = any(path.endswith(".so") for path in proposal.files.unversioned)
    for name, run in runs.items():
        old = proposal.at_base.same_kernel.get(name)
        if old is None or run.comparison.measured is None or any(finding.fails for finding in run.findings):
            continue
        edits_native = any(path.endswith(NATIVE_SUFFIXES) for path in run.reach & proposal.files.changed)
        if has_binary and edits_native and not old.settings.build:
            found[name] = _PREBUILT
            continue
        # The first run has fuzzed it.
        no_fuzzing = Fuzz(skip=list(get_args(FuzzAxis)))
        settings = old.settings.model_copy(update={"extra_baselines": [], "claimed": None, "fuzz": no_fuzzing})
        found[name] = replace(tasks[name], baseline=old.candidate, settings=settings, metric=None)
    return found


def with_outcome(
    run: ComparisonRun, rivals: Mapping[str, Task | str], timed: Mapping[str, ComparisonRun]
) -> ComparisonRun:
    name = run.comparison.name
    if name not in rivals:
        return run
    rival, second = rivals[name], timed.get(name)
    # A kernel that is wrong only the second time is wrong.
    errors = tuple(finding for finding in second.findings if finding.fails) if second else ()
    if second is None:
        kernel = BaseKernel(detail=rival if isinstance(rival, str) else "The --budget was used up.")
    elif errors or second.comparison.measured is None:
        reasons = (gap.reason for gap in second.not_checked if gap.required)
        kernel = BaseKernel(detail=next(reasons, "The changed kernel failed when it was run again."))
    else:
        kernel = BaseKernel(speedup=second.comparison.measured, conclusion=second.comparison.conclusion)
    comparison = run.comparison.model_copy(update={"base_kernel": kernel})
    return replace(run, comparison=comparison, findings=(*run.findings, *errors), cleared={} if errors else run.cleared)
