"""What goes into a comparison from the static scan, and what comes out for the verdict."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from kaudit.auditor.model import Comparison, Finding, NotChecked
from kaudit.auditor.model.findings import RUNNING_THE_KERNEL
from kaudit.auditor.tasks.files import read_module
from kaudit.auditor.tasks.task import Task

Progress = Callable[[str], None]

INTERRUPTED = "The audit was interrupted."
INDEPENDENCE = "the reference's independence from the candidate"
"""The name of a check."""
UNFINISHED = NotChecked(
    check="the rest of the audit",
    reason="It was interrupted, so this report is not finished. Run the same command again.",
    required=True,
)


@dataclass(frozen=True)
class Candidate:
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

    def mentions(self, pattern: bytes) -> bool:
        paths = {*self.reach, self.task.candidate.path}
        return any(
            re.search(pattern, read_module(self.task.root / self.task.candidate_folder / path), re.IGNORECASE)
            for path in paths
        )


@dataclass(frozen=True)
class ComparisonRun:
    comparison: Comparison
    """Still without a verdict and a validated speedup."""
    findings: tuple[Finding, ...]
    not_checked: tuple[NotChecked, ...]
    reach: frozenset[str]
    cleared: Mapping[str, str]
    """The rules that its checked, timed calls refute, with the evidence."""
    input_shapes: Sequence[tuple[tuple[int, ...], ...]] = ()
    task_is_broken: bool = False
    has_other_structure: bool = False
    """Its outputs differ from the reference's in number, shape or dtype."""
    by_worker: frozenset[str] = frozenset()
    """The rules whose findings rest on the word of the candidate's worker."""
    lines_run: frozenset[tuple[str, int]] = frozenset()
    """Under `--base`, where one task may run a line that another does not."""
    modelled: bool = False
    """It ran on a modelled GPU."""
    is_lost_to_noise: bool = False
    """It has no error, and the machine's noise left it without a speedup, or without one fit for a reward."""
    lasting_disturbance: str | None = None
    """What then kept the device too busy for another try, with no candidate alive."""

    def with_remarks(self, *more: str) -> "ComparisonRun":
        remarks = (*self.comparison.remarks, *more)
        return replace(self, comparison=self.comparison.model_copy(update={"remarks": remarks}))


class Interrupted(KeyboardInterrupt):
    def __init__(self, so_far: ComparisonRun) -> None:
        super().__init__()
        self.so_far = so_far


def not_run(candidate: Candidate, reason: str) -> ComparisonRun:
    gap = NotChecked(check=RUNNING_THE_KERNEL, reason=reason, required=True, comparison=candidate.task.name)
    return ComparisonRun(candidate.task.comparison(), (), (gap,), candidate.reach, {})
