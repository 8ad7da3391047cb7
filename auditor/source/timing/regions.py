"""Timed regions: the stretch of a script between two readings of a clock."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from itertools import pairwise

from kaudit.auditor.source.flow import vocabulary
from kaudit.auditor.source.flow.events import WORK, Action, Event
from kaudit.auditor.source.flow.library import touched_by
from kaudit.auditor.source.flow.tensors import size_in_bytes
from kaudit.auditor.source.flow.timers import TIMER_END
from kaudit.auditor.source.flow.values import NONE, Kind, Origin, Value, ancestors, origin_of
from kaudit.auditor.source.streams import identities, reads_back, waits_for_device

_DO_BENCH_FLUSH = 256 * 2**20
_COPIES = vocabulary.CASTS | {"clone"}
_GRAPH_MODES = ("reduce-overhead", "max-autotune")


class Clock(StrEnum):
    HOST = "a host clock"
    EVENTS = "CUDA events"
    DO_BENCH = "do_bench"
    DO_BENCH_GRAPH = "do_bench_cudagraph"
    TORCH_TIMER = "torch.utils.benchmark"
    TIMEIT = "timeit"
    UNSEEN = "a helper outside the repo"


_GPU_CLOCKS = (Clock.EVENTS, Clock.DO_BENCH, Clock.DO_BENCH_GRAPH)


@dataclass(frozen=True)
class Flush:
    event: Event
    size: int | None
    """The bytes that it touches, if known."""

    @property
    def is_certain(self) -> bool:
        """It writes or reads, and its size rests on no default that a caller may override."""
        buffer = next(iter(touched_by(self.event)), self.event.result)
        return self.size != 0 and not any(each.origin & Origin.ASSUMED for each in ancestors(buffer, limit=12))


@dataclass(eq=False)
class Region:
    clock: Clock
    start: Event
    end: Event
    time: Value
    inside: list[Event]
    before: list[Event] = field(default_factory=list)
    """What happens between the region before it and its start."""
    flushes: list[Flush] = field(default_factory=list)
    """Those that precede each sample."""
    timed_flushes: list[Flush] = field(default_factory=list)
    captured: list[Event] = field(default_factory=list)
    """The work in the graphs that it replays."""

    @cached_property
    def work(self) -> list[Event]:
        flushing = {flush.event for flush in self.timed_flushes}
        found = (event for event in self.inside if event.action in WORK and event not in flushing)
        return [event for event in found if not waits_for_device(event)]

    @cached_property
    def signature(self) -> frozenset[tuple[str, str, int]]:
        """Equal for two regions that time the same code."""
        return frozenset(event.code for event in self.work if not reads_back(event))

    @property
    def entered(self) -> list[Event]:
        """The calls inside the region that lead to its first work, outermost first."""
        return [event for event in self.work[0].stack if event.index > self.start.index]

    @cached_property
    def label(self) -> str:
        names = (event.op for event in (*self.entered, self.work[0]) if event.op[:1].isalpha())
        return next((f"`{name}`" for name in names), "the callable")

    @property
    def timed_call(self) -> Event:
        """The outermost call inside the region that leads to work."""
        return next(iter(self.entered), self.work[0])

    def as_given(self, root: Value) -> Value:
        """The view of an input that the timed code is handed."""
        handed = (value for event in (self.timed_call, *self.work) for value in event.operands)
        return next((value for value in handed if value.root is root), root)

    @cached_property
    def inputs(self) -> list[Value]:
        """The tensors that its work reads or writes, and that were made before it."""
        roots = dict.fromkeys(value.root for event in self.work for value in touched_by(event))
        return [root for root in roots if root.tensor and root.event and root.event.index < self.start.index]

    @cached_property
    def data(self) -> list[Value]:
        """The inputs that are operands: not outputs, and not made to be filled."""
        written = {option.root for event in self.work for value in event.written for option in value.options}
        allocated = (value for value in self.inputs if _source(value).op in vocabulary.UNINITIALISED)
        blank = {value for value in allocated if not self._filled(value)}
        outputs = {value for value in written if not value.origin & Origin.RANDOM}
        return [value for value in self.inputs if value not in blank and value not in outputs]

    def _filled(self, value: Value) -> bool:
        timed = {event.name for event in self.work}
        writes = (event for event in self.before if event.action in WORK and event.name not in timed)
        return any(option.root is value for event in writes for operand in event.operands for option in operand.options)

    @cached_property
    def constant_data(self) -> list[Event]:
        """What made the floating-point inputs, if none of them holds anything but constants or whole numbers."""
        floats = [value for value in self.inputs if "float" in (value.dtype or "float")]
        sources = [_source(value) for value in floats]
        if all(made.op == "randint" for made in sources) and all(value.dtype for value in floats):
            return sources
        if any(origin_of(value) & Origin.RANDOM or self._filled(value) for value in floats):
            return []
        unseen = any(
            value.name == "<unknown>" or (value.event and value.event.action is Action.OPAQUE)
            for event in self.work
            for value in event.args
        )
        is_constant = all(made.op in vocabulary.CONSTANT_FACTORIES | vocabulary.UNINITIALISED for made in sources)
        return sources if is_constant and not unseen and not self.drawn_inside else []

    @cached_property
    def drawn_inside(self) -> list[Event]:
        """Large random tensors that are made inside the region, on every call."""
        if any(value.origin & Origin.RANDOM for value in self.inputs):
            return []
        drawn = (event for event in self.inside if event.action is Action.ALLOCATE and event.op in ("rand", "randn"))
        always = (event for event in drawn if event.guards == self.start.guards)
        return [event for event in always if (size_in_bytes(event.result) or math.inf) >= 2**16]

    @property
    def place(self) -> Event:
        """The call that sets this arm apart from one that goes through the same helper."""
        callers = (event for event in self.start.stack if event.receiver and _is_given_code(event))
        return next(callers, self.start)

    @property
    def footprint(self) -> int | None:
        sizes = [size_in_bytes(value) for value in self.inputs]
        return sum(filter(None, sizes)) if sizes and None not in sizes else None

    @property
    def on_gpu(self) -> bool:
        return self.clock in _GPU_CLOCKS or self.replays_graph or any(event.origin & Origin.GPU for event in self.work)

    @property
    def replays_graph(self) -> bool:
        return any(event.op == "replay" for event in self.work)

    @cached_property
    def own_calls(self) -> list[Event]:
        """Its direct calls of the repo's functions, followed or not."""
        direct = (event for event in self.inside if len(event.stack) == len(self.start.stack))
        return [event for event in direct if event.action in (Action.ENTER, Action.OPAQUE) and _calls_the_repo(event)]

    @cached_property
    def is_cut_short(self) -> bool:
        """It calls code of the repo that was not followed, so what is not seen in it may still happen."""
        return any(event.action is Action.OPAQUE and _calls_the_repo(event) for event in self.work)

    @cached_property
    def backward_passes(self) -> list[Event]:
        return [event for event in self.work if event.op in ("backward", "grad")]

    @cached_property
    def trains(self) -> bool:
        """It drives an optimiser, as a training loop does."""
        calls = [event for event in self.inside if event.op in ("step", "zero_grad") and event.receiver]
        return len({event.op for event in calls}) == 2 or any(_comes_from(event, "torch.optim.") for event in calls)

    @cached_property
    def runs_a_model(self) -> bool:
        """A whole network, whose layers push each other out of the cache."""
        unseen = (event for event in self.work if event.action is Action.OPAQUE)
        return self.trains or any(
            event.op == vocabulary.GENERATE or _comes_from(event, ".from_pretrained") for event in unseen
        )

    def timer_argument(self, name: str) -> Value:
        """Of `torch.utils.benchmark.Timer`."""
        made = self.clock is Clock.TORCH_TIMER and self.start.receiver and self.start.receiver.event
        return made.argument(-1, name) if made else NONE

    @property
    def is_manual(self) -> bool:
        return self.clock in (Clock.HOST, Clock.EVENTS)

    @property
    def calls(self) -> int | None:
        """How often the work runs between the two readings."""
        if self.clock not in (Clock.HOST, Clock.EVENTS, Clock.TIMEIT):
            return 1
        counts = [loop.count for loop in self.timed_call.loops if loop not in self.start.loops]
        return None if None in counts else math.prod(filter(None, counts))

    @property
    def repeats(self) -> bool:
        return bool(self.start.loops) or self.calls != 1 or not self.is_manual

    @property
    def flush_size(self) -> int | None:
        """The bytes flushed before each call: 0 for none, None if unknown."""
        if self.clock is Clock.DO_BENCH:
            return _DO_BENCH_FLUSH
        sizes = [flush.size for flush in self.timed_flushes or (self.flushes if self.calls == 1 else ())]
        return None if None in sizes or self.clock is Clock.UNSEEN else sum(filter(None, sizes))

    @property
    def uses_graph(self) -> bool:
        is_asked_for = any("graph" in name and value.constant is True for name, value in self.start.kwargs.items())
        if self.clock is Clock.DO_BENCH_GRAPH or is_asked_for or self.replays_graph:
            return True
        wrappers = (event.under("torch.compile", "make_graphed_callables") for event in self.work)
        return any(
            wrapper.name != "torch.compile" or wrapper.event.argument(-1, "mode").text in _GRAPH_MODES
            for wrapper in wrappers
            if wrapper and wrapper.event
        )

    @property
    def unit(self) -> float | None:
        """Seconds in one unit of its time."""
        if self.clock is Clock.UNSEEN:
            return None
        if self.clock in _GPU_CLOCKS:
            return 1e-3
        return 1e-9 if self.start.name.endswith("_ns") else 1.0


def _source(value: Value) -> Event:
    """The event that made an input, seen through casts and copies."""
    event = value.event
    while event and event.op in _COPIES and event.operands and event.operands[0].root.event:
        event = event.operands[0].root.event
    assert event is not None
    return event


def _calls_the_repo(call: Event) -> bool:
    return call.receiver is not None and call.receiver.kind == Kind.FUNCTION


def _comes_from(call: Event, maker: str) -> bool:
    return call.receiver is not None and any(maker in value.name for value in ancestors(call.receiver, limit=30))


def _is_given_code(call: Event) -> bool:
    callables = (Kind.FUNCTION, Kind.PARTIAL, Kind.OBJECT, Kind.EXTERNAL, Kind.ATTRIBUTE)
    return any(value.kind in callables for value in (*call.args, *call.kwargs.values()))


def find_regions(events: Sequence[Event]) -> Iterator[Region]:
    records: list[Event] = []
    for event in events:
        ends: tuple[Event | None, Event | None] = (None, None)
        clock = Clock.HOST
        if event.action is Action.ARITHMETIC and event.op == "sub":
            ends = _reading(event.args[1]), _reading(event.args[0])
        elif event.op == "record" and event.receiver is not None:
            records.append(event)
        elif event.op in ("elapsed_time", "get_elapsed_time", "time_till") and event.args:
            clock, ends = Clock.EVENTS, _recorded(records, event.operands[-2:])
        elif event.name == TIMER_END and event.receiver and event.receiver.event:
            clock, ends = _helper_clock(event.receiver.event), (event.receiver.event, event)
        start, end = ends
        if start and end and start.index < end.index and start.run == end.run:
            between = events[start.index + 1 : end.index]
            inside = [other for other in between if not (other.conflicts_with(start) or other.conflicts_with(end))]
            yield Region(clock, start, end, event.result, inside)


def innermost(regions: list[Region]) -> list[Region]:
    """A clock around other timers measures the whole session, not a kernel."""
    ordered = sorted(regions, key=lambda region: (region.start.index, -region.end.index))
    return [region for region, after in pairwise(ordered) if after.end.index > region.end.index] + ordered[-1:]


def _reading(value: Value) -> Event | None:
    for option in reversed(value.options):
        if option.event and option.event.name in vocabulary.CLOCKS:
            return option.event
        if option.name in ("operator.mul", "operator.truediv") and option.parts[1].number:
            return _reading(option.parts[0])
    return None


def _recorded(records: list[Event], markers: Sequence[Value]) -> tuple[Event | None, Event | None]:
    def latest(marker: Value, before: float) -> Event | None:
        found = (each for each in reversed(records) if identities(each.receiver) & identities(marker))
        return next((each for each in found if each.index < before), None)

    end = latest(markers[-1], math.inf)
    return (latest(markers[0], end.index) if end else None), end


def _helper_clock(start: Event) -> Clock:
    if start.name.startswith("timeit."):
        return Clock.TIMEIT
    if start.name.startswith("torch.utils.benchmark."):
        return Clock.TORCH_TIMER
    if start.name.startswith("triton.") and start.op.startswith("do_bench"):
        return Clock.DO_BENCH_GRAPH if "cudagraph" in start.op else Clock.DO_BENCH
    return Clock.UNSEEN
