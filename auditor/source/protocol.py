"""How a benchmark script times its arms, in one form for a script that was read and one that was traced.

`source/timing/reading.py` and `scripts/biases.py` fill it in, and only a rule's `check_protocol` judges it.
None stands for what is unknown.
"""

import math
import typing
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

AUTOCAST, GRADIENTS, THREADS = "autocast", "gradients", "threads"


class Place(typing.Protocol):
    @property
    def path(self) -> str: ...

    @property
    def line(self) -> int: ...


Related = tuple[tuple[Place, str], ...]


class Step(NamedTuple):
    """Something that the script does, or fails to do, at one place."""

    place: Place
    what: str = ""
    bytes: int | None = None
    certain: bool = True
    related: Related = ()


class Operand(NamedTuple):
    dtype: str | None
    elements: int | None


class Difference(NamedTuple):
    """A setting that is not the same for the two arms."""

    name: str
    baseline: str
    candidate: str
    place: Place
    related: Related = ()
    certain: bool = True
    """It is known to be made, and to matter to the baseline."""


@dataclass(frozen=True, kw_only=True)
class TimedArm:
    name: str
    label: str | None
    """What the script calls it, such as a `provider`."""
    is_library: bool | None
    place: Place
    """The line that sets its timing apart from the other arm's."""
    call: Place
    start: Place
    clock: Step
    host_time: int | None
    """How much of the host's time its clock sees: 0 for none, 1 for gaps between launches, 2 for all."""
    on_gpu: bool
    unsynced: Step | None
    other_stream: Step | None
    own_stream: Step | None = None
    backlog: Step | None
    """Earlier device work is still queued when its clock starts."""
    graph: Step | None
    is_eager: bool
    flush: Step | None
    evicted: int | None
    """The bytes that pass through the cache between two uses of an input."""
    rewarm: Step | None
    reuses_inputs: bool
    flush_inside: Step | None
    setup_inside: Sequence[Step]
    is_warm: bool
    pause: Step | None
    single_call: Step | None
    statistic: tuple[str, float] | None
    """Its name, and its rank from 0 for the minimum to 1 for the maximum."""
    operands: Sequence[Operand]
    input_bytes: int | None
    constant_inputs: Step | None
    drift: Sequence[Step]
    is_on_host: bool = False
    has_weights: bool = False
    has_backward: bool | None


@dataclass(frozen=True, kw_only=True)
class Protocol:
    """One arm, beside the arm that it is compared with. Each pair is judged from both sides."""

    arm: TimedArm
    other: TimedArm | None = None
    is_candidate: bool = False
    cache_bytes: int | None
    is_traced: bool = False
    ratio: Place | None = None
    factor: Step | None = None
    """Where the ratio is made, if it would not be 1 for equally fast arms. `reading` is what it would be."""
    reading: float = 1.0
    settings: Sequence[Difference] = ()

    @property
    def baseline(self) -> TimedArm | None:
        """None unless `arm` is the candidate. For biases that are judged once for a pair."""
        return self.other if self.is_candidate else None

    @property
    def may_be_candidate(self) -> bool:
        """Reading only guesses which arm is the baseline, so it reports an advantage of either."""
        return self.is_candidate or not self.is_traced

    @property
    def is_comparison(self) -> bool:
        """Reading also pairs arms that merely share their inputs."""
        return self.is_traced or self.ratio is not None

    @property
    def fits_cache(self) -> bool:
        return (self.arm.input_bytes or 0) < (self.cache_bytes or math.inf)

    @property
    def is_hotter(self) -> bool:
        """Clearly less of the cache is evicted for this arm than for the other."""
        arm, other, cache = self.arm, self.other, self.cache_bytes or math.inf
        if other is None or arm.evicted is None or not self.may_be_candidate:
            return False
        if other.evicted is None:
            return other.flush is not None and arm.evicted == 0
        ours, theirs = min(arm.evicted, cache), min(other.evicted, cache)
        return ours < 0.8 * theirs and (
            theirs == cache or theirs > 2 * max(arm.input_bytes or 0, other.input_bytes or 0)
        )
