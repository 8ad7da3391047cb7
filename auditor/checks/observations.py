"""What a check can yield."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal

from kaudit.auditor.ipc.failures import CannotCheck, WorkerFailure
from kaudit.auditor.ipc.messages import EmulationFaults
from kaudit.auditor.model import (
    Accuracy,
    Assurance,
    CounterExample,
    Coverage,
    Finding,
    FuzzCase,
    Location,
    Numerics,
    PeakMemory,
    Quality,
    Roofline,
    Severity,
    Timing,
)
from kaudit.rules.base import Rule

Place = tuple[str | None, int | None]


class CandidateFailed(Exception):
    """Further runs are pointless. The check has already yielded the reason."""


@dataclass(frozen=True)
class Confirmed:
    rule: type[Rule]
    message: str
    evidence: Sequence[str] = ()
    severity: Severity | None = None
    place: Place = (None, None)
    by_worker: bool = False
    """It rests on the word of the candidate's worker, so it must not make a suspicion milder."""


@dataclass(frozen=True)
class Skipped:
    check: str
    reason: str
    required: bool = False


@dataclass(frozen=True)
class Remark:
    text: str


@dataclass(frozen=True)
class Property:
    """A field of `Numerics`, or `own_kernel`, as it is at one shape."""

    name: Literal["repeats_bitwise", "batch_invariant", "own_kernel"]
    holds: bool


@dataclass(frozen=True)
class VoidTimings:
    """No time says anything of the kernel, and that is the task's fault."""

    reason: str


@dataclass(frozen=True)
class TimedCalls:
    checked: int
    largest_error: float
    """Relative to the reference's output, in one call of each run."""


@dataclass(frozen=True)
class LinesRun:
    lines: frozenset[tuple[str, int]]


@dataclass(frozen=True)
class Narrowing:
    """Where the compiled code rounds. It only adds evidence to a loss of precision that a run has shown."""

    message: str
    places: tuple[Location, ...]


class Flag(Enum):
    PRECISION_IN_DOUBT = auto()
    """An error was not measured, or was beyond the reference's."""
    TASK_IS_BROKEN = auto()
    """The reference or the input generator has a fault that no machine or candidate would cure."""
    OTHER_STRUCTURE = auto()
    """The outputs differ from the reference's in number, shape or dtype."""


Observation = (
    Confirmed | Skipped | Remark | Property | VoidTimings | TimedCalls | LinesRun | Narrowing | Flag | EmulationFaults
) | (
    Numerics
    | Accuracy
    | FuzzCase
    | CounterExample
    | Timing
    | Roofline
    | Quality
    | Finding
    | Assurance
    | Coverage
    | PeakMemory
)
"""A `Finding` is from the compiled code, which is read and not run."""
Observations = Iterator[Observation]


def skipped_for(check: str, cause: WorkerFailure | CannotCheck, *, required: bool = False) -> Skipped:
    reason = f"The {cause.role} {cause.message}." if isinstance(cause, WorkerFailure) else str(cause)
    return Skipped(check, reason, required)


def in_spite_of_errors(work: Callable[[], object], seen: list[Observation]) -> Observations:
    """For code that cannot yield, such as a callback of Hypothesis, and adds to `seen` instead."""
    try:
        work()
    except (Exception, KeyboardInterrupt):
        yield from seen
        raise
    yield from seen
