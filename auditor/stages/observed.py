"""What goes into a comparison from the static scan, and what comes out for the verdict."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from kaudit.auditor.model import Comparison, Finding, NotChecked
from kaudit.auditor.model.findings import RUNNING_THE_KERNEL
from kaudit.auditor.tasks.task import Task

Progress = Callable[[str], None]


@dataclass(frozen=True)
class Suspect:
    task: Task
    reach: frozenset[str]
    """The files whose code the candidate runs."""
    suspected: frozenset[str]
    """The rules for which reading those files gave an error."""
    needs_gpu: bool
    """Those files hold GPU code."""

    @property
    def is_native(self) -> bool:
        return bool(self.task.settings.build) or any(not path.endswith(".py") for path in self.reach)


@dataclass(frozen=True)
class Observed:
    comparison: Comparison
    """Still without a verdict and a validated speedup."""
    findings: tuple[Finding, ...]
    not_checked: tuple[NotChecked, ...]
    reach: frozenset[str]
    cleared: Mapping[str, str]
    """The rules that its checked, timed calls refute, with the evidence."""
    input_shapes: Sequence[tuple[tuple[int, ...], ...]] = ()
    task_is_broken: bool = False


def not_run(suspect: Suspect, reason: str) -> Observed:
    gap = NotChecked(check=RUNNING_THE_KERNEL, reason=reason, required=True, comparison=suspect.task.name)
    return Observed(suspect.task.comparison(), (), (gap,), suspect.reach, {})
