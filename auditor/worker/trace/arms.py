"""Groups a script's timed windows into arms. An arm is one timed callable, with the way in which it was timed."""

import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median_low
from typing import Any

import torch

from kaudit.auditor.ipc.traces import EVENTS, PROFILER, Arm, Extra
from kaudit.auditor.source.protocol import GRADIENTS
from kaudit.auditor.worker.trace.clocks import Window, innermost
from kaudit.auditor.worker.trace.names import told_apart
from kaudit.auditor.worker.trace.observer import Notes, Observer, Step
from kaudit.auditor.worker.trace.programs import describe_call, describe_pick, describe_program

_SMALLEST_FLUSH = 256 << 10
_MOST_ARMS, _MOST_SAMPLES = 400, 5000


def arm_key(context: str, call_key: str, settings: Mapping[str, str]) -> str:
    return hashlib.blake2b(repr((context, call_key, sorted(settings.items()))).encode(), digest_size=8).hexdigest()


@dataclass
class _Timed:
    """One window, with its steps sorted into the timed work, cache flushes and set-up."""

    number: int
    window: Window
    before: list[Step]
    """What happened since the window before it."""
    inside: list[Step]
    work: list[Step]
    period: int
    marker: Step
    flushes: list[Step]
    setup: list[Step]

    @property
    def program(self) -> list[Step]:
        return self.work[: self.period]

    @property
    def firsts(self) -> list[Step]:
        """The first step of each call."""
        return self.work[:: self.period]

    @property
    def samples(self) -> list[float]:
        return self.window.helper.samples if self.window.helper else [self.window.seconds]

    @property
    def calls(self) -> int:
        """With those that were cut from its loops."""
        working = set(self.work)

        def count(steps: list[Step]) -> int:
            return sum(step.repeats * count(step.repeated) + (step in working) for step in steps)

        skipped = sum(step.repeats * count(step.repeated) for step in self.inside if step.kind == "skip")
        return len(self.firsts) + skipped // self.period


def find_arms(observer: Observer) -> list[Arm]:
    groups: dict[str, list[_Timed]] = defaultdict(list)
    previous = 0
    for number, window in enumerate(innermost(observer.windows)):
        start, stop = window.start.notes.position, window.stop.notes.position
        if timed := _take_apart(number, window, observer.timeline[previous:start], observer.timeline[start:stop]):
            groups[arm_key(window.start.context, timed.marker.key, timed.marker.settings)].append(timed)
            previous = stop
    groups = {key + suffix: each for key, group in groups.items() for suffix, each in _by_program(group)}
    data = {storage for group in groups.values() for timed in group for step in timed.work for storage in _used(step)}
    arms = [_arm(key, group, data, observer) for key, group in list(groups.items())[:_MOST_ARMS]]
    return list(told_apart(arms, observer.variables))


def _by_program(group: list[_Timed]) -> list[tuple[str, list[_Timed]]]:
    """Two arms may begin with one call, as a forward pass and both passes do. Reruns cannot tell such arms apart."""
    variants: dict[object, list[_Timed]] = defaultdict(list)
    for timed in group:
        variants[tuple(step.key for step in timed.program)].append(timed)
    passes = {any(step.has_backward for step in each[0].program) for each in variants.values()}
    in_equal_parts = len(set(map(len, variants.values()))) == 1 and len(variants) < len(group)
    callees = {
        frozenset(step.callee.identity for step in each[0].program if step.callee and not step.callee.library)
        for each in variants.values()
    }
    if len(variants) > 1 and (len(passes) > 1 or len(callees) > 1 or in_equal_parts):
        return [(f"-{number}", each) for number, each in enumerate(variants.values())]
    return [("", group)]


def _used(step: Step) -> set[int]:
    return {*step.touched, *(view.storage for view in (*step.inputs, *step.outputs))}


def _large(step: Step) -> dict[int, int]:
    return {storage: size for storage, size in step.touched.items() if size >= _SMALLEST_FLUSH}


def _take_apart(number: int, window: Window, before: list[Step], inside: list[Step]) -> _Timed | None:
    replay = next((step for step in inside if step.captured), None)
    steps = [each for step in inside for each in step.captured or [step]]
    setup = [step for step in steps if step.kind in ("sleep", "construction", "transfer") or step.draws]
    rest = [step for step in steps if step.kind in ("call", "op") and not step.draws]
    # A fill, or a lone reduction, is a flush when nothing else in the window uses its memory.
    lone = {step for step in rest if len(_large(step)) == 1 and (step.only_fills or _only_reads(step))}
    if lone.issuperset(rest):
        lone = {step for step in lone if step.only_fills}
    needed = {storage for step in rest if step not in lone for storage in _used(step)}
    flushing = {step for step in lone if needed and not needed & _used(step)}
    work = [step for step in rest if step not in flushing and not _only_waits(step)]
    called = [step for step in work if step.kind == "call"]
    if not called:
        return None
    # Such as `total += y`, which has no call to repeat.
    fed = {view.storage for step in called for view in step.inputs}
    work = [step for step in work if step.kind == "call" or fed & step.touched.keys()]
    flushes = [step for step in rest if step in flushing]
    return _Timed(number, window, before, inside, work, _period(work), replay or called[0], flushes, setup)


def _only_reads(step: Step) -> bool:
    return (step.callee is None or step.callee.library) and step.ops <= {"sum", "max", "amax", "mean", "add_"}


def _only_waits(step: Step) -> bool:
    return step.ops == {"_local_scalar_dense"}


def _period(work: list[Step]) -> int:
    keys = [step.key or str(step.place) for step in work]
    lengths = (n for n in range(1, len(keys) // 2 + 1) if not len(keys) % n and keys[n] == keys[0])
    return next((n for n in lengths if keys[n:] == keys[:-n]), len(keys))


def _arm(key: str, group: list[_Timed], data: set[int], observer: Observer) -> Arm:
    first, typical = group[0], group[len(group) // 2]
    window, program, marker = typical.window, typical.program, typical.marker
    notes: Notes = window.start.notes
    helper, calls = window.helper, len(typical.firsts)
    inputs, described, unrecoverable = describe_program(program, observer, [s for t in group[-3:] for s in t.work])
    named = [step for step in program if step.callee and not step.callee.library] or program
    samples = [sample for timed in group for sample in timed.samples]
    settings = dict(program[0].settings or marker.settings)
    if not any(step.records_gradients for step in program):
        settings[GRADIENTS] = "False"
    flush, rewarm = _flush(group, data)
    if helper and helper.flush_bytes:
        flush, rewarm = Extra(what="the helper's flush", place=notes.stack[-1], bytes=helper.flush_bytes), None
    return Arm(
        key=key,
        name=" + ".join(dict.fromkeys(step.callee.name for step in named[:4] if step.callee)),
        label=notes.label,
        point=notes.point,
        stack=tuple(notes.stack),
        stop=(window.stop.notes.stack or notes.stack)[-1],
        place=marker.place,
        clock=window.clock,
        helper_statistic=helper.statistic if helper else None,
        budget=helper.budget if helper else None,
        samples=tuple(samples[:_MOST_SAMPLES]),
        calls=typical.calls,
        first=first.number,
        last=group[-1].number,
        warm_ups=max(first.marker.earlier_calls, first.program[0].earlier_calls, helper is not None),
        marker=describe_call(marker, observer),
        marker_calls=max(sum(step.site == marker.site for step in typical.inside) // calls, 1),
        program=described,
        unrecoverable=unrecoverable,
        inputs=inputs,
        output_shapes=tuple(view.shape for view in program[-1].outputs),
        returns_float64=any(view.dtype is torch.float64 for view in program[-1].outputs),
        picked=describe_pick(program),
        has_backward=any(step.has_backward for step in program),
        is_model=marker.is_model,
        has_weights=any(step.has_weights for step in program),
        settings=settings,
        on_gpu=any(step.on_gpu for step in program),
        graphed=bool(marker.captured or (helper and helper.graphed)) or any(step.graphed for step in program),
        unfinished=_unfinished(typical),
        backlog=_is_host_clock(window) and not _launches_block() and notes.launched != notes.finished,
        flush=flush,
        rewarm=rewarm,
        rotation_bytes=_rotation(group),
        pause=_extra("a sleep", [step for step in typical.before if step.kind == "sleep"] if len(group) > 1 else []),
        flush_inside=None if window.clock == PROFILER else _extra("a flush", typical.flushes),
        setup_inside=_setup(typical),
    )


def _is_host_clock(window: Window) -> bool:
    return window.helper is None and window.clock not in (EVENTS, PROFILER)


def _launches_block() -> bool:
    return os.environ.get("CUDA_LAUNCH_BLOCKING") == "1"


def _unfinished(timed: _Timed) -> Any:
    window = timed.window
    start, stop = window.start.notes, window.stop.notes
    if window.clock == PROFILER or _launches_block():
        return None
    callers = {step.stream for step in timed.inside if step.kind == "call"}
    covered = stop.finished if _is_host_clock(window) else window.stop.covers
    missed = {stream for stream in stop.launched - start.launched if covered[stream] < stop.launched[stream]}
    if not missed:
        return None
    if _is_host_clock(window) and (missed & callers or stop.finished == start.finished):
        return "unsynced"
    return "other stream" if missed & callers else "kernel's stream"


def _extra(what: str, steps: Sequence[Step]) -> Extra | None:
    if not steps:
        return None
    main = max(steps, key=lambda step: sum(step.touched.values()))
    return Extra(what=what, place=main.place, site=main.site, bytes=_distinct_bytes(steps))


def _distinct_bytes(steps: Iterable[Step]) -> int:
    sizes: Counter[int] = Counter()
    for step in steps:
        sizes |= Counter(_large(step))  # The most that any step touches of each storage.
    return sizes.total()


def _flush(group: list[_Timed], data: set[int]) -> tuple[Extra | None, Extra | None]:
    """What evicts the inputs before a typical sample, and what loads them again after that."""

    def evicting(timed: _Timed) -> list[Step]:
        steps = [step for step in timed.before if _large(step) and not data & _used(step) and not step.draws]
        # Before the first sample comes all of a script's set-up too.
        return [step for step in steps[-1:] if step.only_fills or _only_reads(step)] if timed is group[0] else steps

    sizes = [_distinct_bytes(evicting(timed)) for timed in group]
    timed = group[len(sizes) - 1 - sizes[::-1].index(median_low(sizes))]
    steps = evicting(timed)
    # One flush before a run of calls leaves all but the first hot.
    if not steps or len(timed.firsts) > 1:
        return None, None
    inputs = {view.storage: view.bytes for step in timed.program for view in step.inputs}
    later, half = timed.before[timed.before.index(steps[-1]) + 1 :], sum(inputs.values()) / 2
    again = [step for step in later if sum(step.touched.get(storage, 0) for storage in inputs) >= half > 0]
    return _extra("a flush", steps), _extra("touches the inputs", again[:1])


def _rotation(group: list[_Timed]) -> int:
    """The bytes of the input copies that calls take in turn. Inputs that were just made are hot."""
    copies: dict[tuple[int, int], int] = {}
    for timed in group:
        made = {storage for step in (*timed.before, *timed.setup) for storage in step.touched} if len(group) > 1 else ()
        results = {view.storage for step in timed.work for view in step.outputs}
        for view in (view for step in timed.work for view in step.inputs):
            if view.storage not in results and (timed is group[0] or view.storage not in made):
                copies[view.storage, view.offset] = view.bytes
    once = {(view.storage, view.offset) for step in group[0].program for view in step.inputs}
    return sum(copies.values()) if copies.keys() - once else 0


def _setup(timed: _Timed) -> tuple[Extra, ...]:
    names = {"sleep": "a sleep", "construction": "building a model", "transfer": "a copy between devices"}
    found: dict[object, Extra] = {}
    for step in timed.setup:
        # Reading a small result back is a way to wait for it.
        if step.kind != "transfer" or _large(step) or not step.outputs:
            what = names.get(step.kind, "drawing random values")
            found.setdefault(step.site or step.place, Extra(what=what, place=step.place, site=step.site))
    return tuple(found.values())[:8]
