"""Results of running the author's benchmark scripts. They can show a bias, but never validate a speedup."""

from typing import Literal

from kaudit.auditor.model.base import Record
from kaudit.auditor.model.timing import Interval


class ProtocolRow(Record):
    """One aspect of how the two arms were measured, such as the clock or the flush."""

    aspect: str
    baseline: str
    candidate: str
    differs: bool = False
    rule: str | None = None
    """Set when the difference favours the candidate: the finding that it gave."""


class Control(Record):
    """A run of the script with an arm swapped."""

    kind: Literal["same-kernel", "reversed", "wrong-kernel"]
    outcome: Literal["passed", "failed", "not-run"]
    detail: str
    reading: Interval | None = None


class WaterfallStep(Record):
    """One figure on the way from the claim to the validated speedup. Each keeps the remedies of those before it."""

    kind: Literal["claimed", "script", "bias", "validated"]
    """`claimed` was stated and not measured, so its interval has no width. `script` is the script as it is."""
    label: str
    speedup: Interval
    rule: str | None = None
    share: float | None = None
    """This step's part of the whole drop, on a log scale. On a `script` or `validated` step that is unexplained."""


class WorkingSetPoint(Record):
    """The speedup at one size, under the script's flushes and under a full one for both arms."""

    bytes: int
    as_scripted: Interval
    fully_flushed: Interval


class ScriptPair(Record):
    """A baseline and a candidate that a script times against each other."""

    baseline: str
    candidate: str
    shapes: tuple[str, ...]
    """All that were traced. The protocol is that of the first with a finding, or else of the first."""
    comparison: str | None = None
    """The name of the comparison that judged these arms."""
    claimed: Interval | None = None
    """What the script reads here, over several runs. None on a modelled GPU."""
    protocol: tuple[ProtocolRow, ...] = ()
    controls: tuple[Control, ...] = ()
    waterfall: tuple[WaterfallStep, ...] = ()
    working_sets: tuple[WorkingSetPoint, ...] = ()


class Script(Record):
    path: str
    command: str
    outcome: Literal["finished", "partial", "not-run"]
    """`partial` if it stopped early, and what it had timed until then is kept."""
    detail: str = ""
    modelled_gpu: str | None = None
    """Set when its CUDA code ran on the CPU, with this card's cache size. No time of such a run is reported."""
    cache_bytes: int | None = None
    timed: tuple[str, ...] = ()
    """The names of all that it timed, paired or not."""
    pairs: tuple[ScriptPair, ...] = ()
