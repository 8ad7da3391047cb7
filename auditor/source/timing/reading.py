"""Describes how a script times each arm, as a `Protocol`, from its source alone."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice

from kaudit.auditor.source.benchmark import BenchmarkFacts
from kaudit.auditor.source.flow import vocabulary
from kaudit.auditor.source.flow.events import WORK, Action, Event
from kaudit.auditor.source.flow.tensors import dtype_of, size_in_bytes
from kaudit.auditor.source.flow.values import NONE, Kind, Origin, constant, origin_of
from kaudit.auditor.source.protocol import AUTOCAST, GRADIENTS, THREADS, Difference, Operand, Protocol, Step, TimedArm
from kaudit.auditor.source.settings import Setting
from kaudit.auditor.source.timing.arms import Figure, Pair
from kaudit.auditor.source.timing.regions import Clock, Region
from kaudit.auditor.source.timing.rotation import copies_of, picks_unseen_inputs, rotated_bytes
from kaudit.auditor.source.timing.waits import missing_waits, work_on_other_stream

_LAYERS = vocabulary.MATRIX_OPS | vocabulary.words(
    "LayerNorm RMSNorm GroupNorm BatchNorm1d BatchNorm2d BatchNorm3d Embedding"
)
_RANKS = {"minimum": 0.0, "median": 0.5, "mean": 0.6, "maximum": 1.0}
_HOST_CLOCKS = (Clock.HOST, Clock.TIMEIT, Clock.TORCH_TIMER)


def read_protocols(script: BenchmarkFacts, cache_size: Callable[[bool], int | None]) -> Iterator[Protocol]:
    arms = {region: _arm(script, region, cache_size(True) or 0) for region in script.regions}
    for pair in script.pairs:
        baseline, candidate = (_in_pair(script, pair, region, arms[region]) for region in pair.arms)
        reading, factor = _factor(pair)
        for arm, other in ((candidate, baseline), (baseline, candidate)):
            yield Protocol(
                arm=arm,
                other=other,
                is_candidate=arm is candidate,
                cache_bytes=cache_size(arm.on_gpu),
                ratio=pair.ratio,
                factor=factor,
                reading=reading,
                settings=list(_settings(script, pair)) if arm is candidate else (),
            )
    paired = {region for pair in script.pairs for region in pair.arms}
    for region, arm in arms.items():
        if region not in paired:
            yield Protocol(arm=arm, cache_bytes=cache_size(arm.on_gpu))


def _arm(script: BenchmarkFacts, region: Region, gpu_cache: int) -> TimedArm:
    unsynced, backlog = missing_waits(script, region)
    given, actions = [region.as_given(value) for value in region.data], {event.action for event in region.work}
    # Code that was not followed may use the buffer, and copies in rotation evict on top of the flush.
    is_plain = not region.is_cut_short and all(copies_of(value, region) == 1 for value in region.inputs)
    found = region.timed_flushes or region.flushes
    flushes = [Step(each.event, bytes=each.size, certain=is_plain and each.is_certain) for each in found]
    subtracts = any(event.op == "sub" and all(map(script.figures, event.args)) for event in script.arithmetic)
    warms_itself = region.clock not in (Clock.HOST, Clock.EVENTS, Clock.TIMEIT) or region.uses_graph
    pauses = (each for each in region.before if each.name == "time.sleep" and each.loops == region.start.loops)
    maybe_on_gpu = any(origin_of(value) & (Origin.GPU | Origin.UNKNOWN) for value in given)
    return TimedArm(
        name=region.label,
        label=_label(region),
        is_library=False if Action.CUSTOM in actions else actions == {Action.LIBRARY} or None,
        place=region.place,
        call=region.place,
        start=region.start,
        clock=Step(region.place, region.clock),
        host_time=None if region.clock is Clock.UNSEEN else 2 if region.clock in _HOST_CLOCKS else 1,
        on_gpu=region.on_gpu,
        unsynced=unsynced,
        other_stream=work_on_other_stream(region),
        backlog=backlog,
        graph=Step(region.place) if region.uses_graph else None,
        is_eager=not (region.uses_graph or _may_use_graph(region)),
        flush=next(iter(flushes), None),
        evicted=region.flush_size,
        rewarm=Step(warmer, f"`{warmer.op}`") if (warmer := _warmer(region)) else None,
        reuses_inputs=_reuses_inputs(region) and not picks_unseen_inputs(region) and rotated_bytes(region) < gpu_cache,
        flush_inside=flushes[0] if region.timed_flushes and not subtracts else None,
        setup_inside=list(islice(_setups(region), 1)),
        is_warm=warms_itself or script.ran_before(region),
        pause=next(map(Step, pauses), None),
        single_call=None,
        statistic=None,
        operands=[Operand(each.dtype, None if each.shape is None else math.prod(each.shape)) for each in given],
        input_bytes=region.footprint,
        constant_inputs=next((Step(made, f"come from `{made.op}`") for made in region.constant_data), None),
        drift=list(_drifts(region)),
        is_on_host=bool(given) and not maybe_on_gpu and not any(event.origin & Origin.GPU for event in region.work),
        has_backward=bool(region.backward_passes) or (None if region.is_cut_short else False),
    )


def _in_pair(script: BenchmarkFacts, pair: Pair, region: Region, arm: TimedArm) -> TimedArm:
    is_candidate, ratio = region is pair.candidate, pair.ratio
    name = pair.figures[is_candidate].statistic if pair.figures else None
    statistic = (name, _RANKS[name] if name in _RANKS else float(name.split()[0])) if name else None
    once = region.calls == 1 and (region.is_manual or (region.clock is Clock.TIMEIT and region.start.op == "timeit"))
    is_single = ratio and once and all(loop.count == 1 for loop in region.start.loops if loop not in ratio.loops)
    return replace(
        arm,
        name=pair.name(region),
        graph=arm.graph and Step(region.place, certain=not _is_same_code(region, pair.arms[not is_candidate], script)),
        pause=arm.pause if ratio and region.start.loops != ratio.loops else None,
        single_call=Step(region.place) if ratio and is_single and not _pooled(ratio, script) else None,
        statistic=statistic,
    )


def _factor(pair: Pair) -> tuple[float, Step | None]:
    baseline, candidate = map(_per_call, pair.figures) if pair.figures else (None, None)
    if not (pair.ratio and baseline and candidate):
        return 1.0, None
    factor, same_calls = baseline / candidate, pair.baseline.calls == pair.candidate.calls
    if same_calls and math.isclose(max(factor, 1 / factor), 100):  # A percentage, written as `100 * a / b`.
        return 1.0, None
    # A loop in only one arm may be that arm's algorithm.
    both_loop = all(arm.calls != 1 or not arm.is_manual for arm in pair.arms)
    return factor, Step(pair.ratio, certain=both_loop or same_calls)


def _settings(script: BenchmarkFacts, pair: Pair) -> Iterator[Difference]:
    baseline, candidate = (script.settings_at(arm.work[0]) for arm in pair.arms)
    for name in sorted(baseline.keys() | candidate.keys()):
        changes = baseline.get(name), candidate.get(name)
        theirs, ours = map(_shown, changes)
        # Setting a flag to an unknown value, or to off, after leaving it alone may change nothing.
        restates_default = None in changes and {theirs, ours} & {"False", "'highest'", "another value"}
        if theirs != ours and ("cudnn" in name or not restates_default):
            *earlier, changed = sorted((each.event for each in changes if each), key=lambda event: event.index)
            related = tuple((event, "also set here") for event in earlier)
            is_made = all(
                guard in arm.start.guards
                for change, arm in zip(changes, pair.arms, strict=True)
                for guard in (change.event.guards if change else ())
            )
            yield Difference(name, theirs, ours, changed, related, is_made and _affects(name, pair.baseline))
    modes = [(AUTOCAST, "off", "on", ["autocast"])]
    if any(event.origin & Origin.WEIGHT for event in pair.baseline.work):
        modes.append((GRADIENTS, "True", "False", ["no_grad", "inference_mode"]))
    for name, theirs, ours, managers in modes:
        others, own = ([found for event in arm.work if (found := event.under(*managers))] for arm in pair.arms)
        if own and not others and (entered := own[-1].event) and entered.path == pair.candidate.place.path:
            is_on = entered.kwargs.get("enabled", constant(True)).constant
            is_off_anyway = name == GRADIENTS and _freezes_weights(script, pair.baseline)
            if is_on is not False and not is_off_anyway:
                yield Difference(name, theirs, ours, entered, certain=bool(is_on) and _affects(name, pair.baseline))
    if all(arm.clock is Clock.TORCH_TIMER for arm in pair.arms):
        threads = (arm.timer_argument("num_threads") for arm in pair.arms)
        theirs, ours = ("1" if each is NONE else str(each.number or "another number") for each in threads)
        if theirs == "1" != ours:
            is_on_host = not any(event.origin & (Origin.GPU | Origin.UNKNOWN) for event in pair.baseline.work)
            yield Difference(THREADS, theirs, ours, pair.baseline.place, certain=is_on_host)


def _affects(setting: str, baseline: Region) -> bool:
    """The baseline is seen to run an op that the setting governs."""
    ops = [event for event in baseline.work if event.action is Action.LIBRARY]
    if "cudnn" in setting:
        ops = [event for event in ops if event.op.lower().startswith(("conv", "lstm", "gru", "batch"))]
    if setting == AUTOCAST or "tf32" in setting or "precision" in setting:
        products = (event for event in ops if event.op in vocabulary.MATRIX_OPS)
        return any("float32" in map(dtype_of, event.operands) for event in products)
    return bool(ops)


def _freezes_weights(script: BenchmarkFacts, baseline: Region) -> bool:
    switches = ("requires_grad", "requires_grad_", "set_grad_enabled")
    earlier = script.events[: baseline.start.index]
    return any(event.op in switches and event.argument(0).constant is False for event in earlier)


def _reuses_inputs(region: Region) -> bool:
    on_gpu = region.on_gpu or any(event.op == "synchronize" for event in region.inside)
    loop = region.start.loops[-1:]
    is_redrawn = region.calls == 1 and any(each.event and each.event.loops[-1:] == loop != () for each in region.inputs)
    repeats = region.repeats or any(event.loops for event in region.captured)
    return on_gpu and repeats and not (is_redrawn or region.runs_a_model)


def _setups(region: Region) -> Iterator[Step]:
    # What is done on a condition inside the timed code is usually done once.
    for event in (each for each in region.inside if len(each.guards) <= len(region.start.guards)):
        moved = event.receiver if event.op in ("cuda", "to") and event.result.origin & Origin.GPU else None
        if event.action is Action.HOST and event.name.startswith("torch.nn.") and event.op in _LAYERS:
            yield Step(event, f"building `{event.op}`")
        elif event in region.drawn_inside:
            yield Step(event, f"drawing inputs with `{event.op}`")
        elif moved in region.inputs and not moved.origin & (Origin.GPU | Origin.UNKNOWN) and len(region.work) > 1:
            yield Step(event, "copying an input to the device")


def _drifts(region: Region) -> Iterator[Step]:
    between = [event for event in region.before if event.loops == region.start.loops != () and region.calls == 1]
    renewed = {each.root for event in between for value in (*event.written, event.result) for each in value.options}
    for event in region.work if region.repeats else ():
        replaces = event.op in vocabulary.CONSTANT_FILLS | vocabulary.RANDOM_FILLS | {"copy_", "setitem"}
        for root in (target.root for target in event.written if target.root not in renewed):
            renewed.add(root)
            if root in region.inputs and root.origin & Origin.RANDOM and not (replaces or "out" in event.kwargs):
                yield Step(event, f"`{event.op}`")


def _warmer(region: Region) -> Event | None:
    if region.clock in (Clock.DO_BENCH, Clock.UNSEEN):
        return next(iter(region.drawn_inside), None)
    flushed_at = max((flush.event.index for flush in region.flushes), default=math.inf)
    inputs = {value for value in region.inputs if (size_in_bytes(value) or math.inf) >= 2**16}
    for event in (each for each in region.before if each.index > flushed_at):
        makes_data = event.action is Action.ALLOCATE and event.op not in vocabulary.UNINITIALISED
        is_constant = event.op in vocabulary.CONSTANT_FILLS | vocabulary.CONSTANT_FACTORIES
        touched = {each.root for value in (*event.operands, event.result) for each in value.options}
        if (makes_data or event.action in WORK) and not is_constant and touched & inputs:
            return event
    return None


def _may_use_graph(region: Region) -> bool:
    return any("graph" in name and value.constant is not False for name, value in region.start.kwargs.items())


def _is_same_code(graphed: Region, eager: Region, script: BenchmarkFacts) -> bool:
    """The graph holds the other arm's own work, so the comparison is openly about launch cost."""
    captured = {event.name for event in script.events if event.action in WORK and event.captured}
    return graphed.is_manual and captured == {event.name for event in eager.work}


def _per_call(figure: Figure) -> float | None:
    """What the figure reads when one call takes one second."""
    if figure.region.replays_graph:
        return None  # A graph may hold several calls.
    calls, unit = figure.region.calls, figure.region.unit
    return figure.scale * calls / unit if figure.scale and calls and unit and not figure.inverted else None


def _pooled(ratio: Event, script: BenchmarkFacts) -> bool:
    """The ratio is itself one sample of many."""
    return bool(ratio.loops) and any(event.op == "append" and ratio.result in event.args for event in script.events)


def _label(region: Region) -> str | None:
    tests = (guard.condition for guard in reversed(region.start.guards) if guard.holds)
    return next((test.parts[1].text for test in tests if test.name == "operator.eq"), None)


def _shown(setting: Setting | None) -> str:
    if setting is None:
        return "at its default"
    return repr(setting.value.data) if setting.value.kind == Kind.CONSTANT else "another value"
