"""Runs the bias rules on how a traced pair was timed, and chooses a remedy for each bias that they report."""

import math
from dataclasses import dataclass, field
from typing import Literal

from kaudit.auditor.ipc.traces import EVENTS, PROFILER, Arm, Extra, Geometry, Remedies
from kaudit.auditor.model import Severity
from kaudit.auditor.scripts.pairing import Pair, describe_inputs, is_library, own_place, title
from kaudit.auditor.scripts.protocol import warm_ups
from kaudit.auditor.source.protocol import Difference, Operand, Protocol, Step, TimedArm
from kaudit.rules.base import Hit, Rule
from kaudit.rules.bias.flush_inside_timer import FlushInsideTimer
from kaudit.rules.bias.state_drift import StateDrift
from kaudit.rules.options import ScanOptions
from kaudit.rules.registry import all_rules

_REMOVAL_ORDER = (
    *("waits for the device", "clock", "also on the clock", "warm-up calls", "threads", "backend flags"),
    *("inputs", "input values", "cache", "units", "statistic"),
)
"""The clock comes first, since the later remedies rely on it."""


@dataclass(frozen=True)
class Remedy:
    label: str
    in_run: Remedies = field(default_factory=Remedies)
    in_arithmetic: Literal["statistic", "units"] | None = None


@dataclass(frozen=True)
class Bias:
    rule: Rule
    hit: Hit
    """Its severity holds only where the effect of the remedy cannot be measured."""
    remedy: Remedy | None = None


def find_biases(pair: Pair, cache_bytes: int) -> list[Bias]:
    """In the order in which they are removed."""
    protocols = _protocols(pair, cache_bytes)
    biases = [
        Bias(rule, hit, _remedy(rule, hit, pair, cache_bytes))
        for rule in all_rules()
        for hit in rule.gravest_hits(protocols, ScanOptions())
    ]
    return sorted(biases, key=lambda bias: (*_REMOVAL_ORDER, bias.hit.aspect).index(bias.hit.aspect))


def evicted(arm: Arm) -> int:
    flushed = max(each.bytes if each else 0 for each in (arm.flush, arm.flush_inside))
    return 0 if arm.rewarm else flushed + arm.rotation_bytes


def _protocols(pair: Pair, cache_bytes: int) -> list[Protocol]:
    theirs, ours = pair.arms
    baseline, candidate = (_timed_arm(pair, arm, cache_bytes) for arm in pair.arms)
    changed = [name for name, value in theirs.settings.items() if ours.settings.get(name, value) != value]
    return [
        Protocol(
            arm=arm,
            other=other,
            is_candidate=arm is candidate,
            cache_bytes=cache_bytes,
            is_traced=True,
            ratio=pair.ratio.place if pair.ratio else None,
            factor=Step(pair.ratio.place) if pair.ratio and pair.shape == describe_inputs(ours) else None,
            reading=pair.ratio.factor if pair.ratio else 1.0,
            settings=[Difference(name, theirs.settings[name], ours.settings[name], baseline.place) for name in changed],
        )
        for arm, other in ((candidate, baseline), (baseline, candidate))
    ]


def _timed_arm(pair: Pair, arm: Arm, cache_bytes: int) -> TimedArm:
    is_candidate = arm is pair.candidate
    other, statistic = pair.arms[not is_candidate], pair.statistics[is_candidate]
    place, flush = own_place(arm, other), _step(arm.flush)
    if flush and is_candidate and other.flush and other.flush.place == flush.place and other.flush.bytes != flush.bytes:
        flush = flush._replace(place=place)  # Both go through one helper, and the call sets the size.
    read = [each for each in arm.inputs if not each.written or each.accumulates] or arm.inputs
    values = sorted({each.values for each in read} - {"not floating"})
    has_many = len(arm.samples) > 2
    # Among many samples, a median or a minimum leaves out a cold first one.
    drops_cold_sample = has_many and statistic is not None and statistic.rank <= 0.5
    unsynced = f"The clock of {title(arm)} stops while the device still has work queued, so only the launch is timed."
    graphed_at = arm.stack[-1] if arm.budget else arm.place if arm.place != other.place else place
    return TimedArm(
        name="the candidate" if is_candidate else "the baseline",
        label=arm.label,
        is_library=is_library(arm),
        place=place,
        call=arm.place,
        start=arm.stack[-1],
        clock=Step(arm.stack[-1], arm.clock),
        host_time=_host_time(arm),
        on_gpu=arm.on_gpu,
        unsynced=Step(arm.stop, unsynced) if arm.unfinished == "unsynced" else None,
        other_stream=Step(arm.stop, related=((arm.place, "the work"),)) if arm.unfinished == "other stream" else None,
        own_stream=Step(arm.program[0].callee.place or arm.place) if arm.unfinished == "kernel's stream" else None,
        backlog=Step(arm.stack[-1], certain=bool(arm.flush)) if arm.backlog else None,
        graph=Step(graphed_at) if arm.graphed else None,
        is_eager=not arm.graphed,
        flush=flush,
        evicted=evicted(arm),
        rewarm=Step(arm.rewarm.place, "this line") if arm.rewarm else None,
        reuses_inputs=arm.on_gpu and arm.input_bytes < cache_bytes and not (arm.rewarm or evicted(other)),
        flush_inside=_step(arm.flush_inside),
        setup_inside=[Step(each.place, each.what) for each in arm.setup_inside],
        is_warm=bool(warm_ups(arm, statistic) or (drops_cold_sample and not is_candidate)),
        pause=_step(arm.pause),
        single_call=Step(arm.stop) if len(arm.samples) * arm.calls == 1 and arm.clock != PROFILER else None,
        statistic=(statistic.name, statistic.rank) if statistic and has_many else None,
        operands=[Operand(each.dtype, math.prod(each.shape)) for each in read],
        input_bytes=arm.input_bytes,
        constant_inputs=Step(arm.place, f"are {' or '.join(values)}") if values and "varied" not in values else None,
        drift=[Step(arm.place, f"each call of {title(arm)}")] * any(each.accumulates for each in arm.inputs),
        has_weights=arm.has_weights,
        has_backward=arm.has_backward,
    )


def _host_time(arm: Arm) -> int:
    if arm.clock == PROFILER or "proton" in arm.clock:
        return 0
    return 1 if arm.clock == EVENTS or arm.budget else 2


def _step(extra: Extra | None) -> Step | None:
    return Step(extra.place, extra.what, extra.bytes) if extra else None


def _remedy(rule: Rule, hit: Hit, pair: Pair, cache_bytes: int) -> Remedy | None:
    baseline, candidate = pair.arms
    match hit.aspect:
        case "waits for the device" | "clock" if candidate.unfinished or not baseline.unfinished:
            return Remedy("waiting for the device", Remedies(synchronize=True))
        case "also on the clock":
            shared = {each.what for each in candidate.setup_inside}
            what, extras = "set-up", [each for each in baseline.setup_inside if each.what not in shared]
            if isinstance(rule, FlushInsideTimer):
                what, extras = "flush", [arm.flush_inside for arm in pair.arms if arm.flush_inside]
            sites = tuple(each.site for each in extras if each.site)
            return Remedy(f"{what} off the clock", Remedies(unclocked_sites=sites)) if sites else None
        case "warm-up calls":
            return Remedy("same warm-up", Remedies(warm_up=True))
        case "threads" | "backend flags":
            return Remedy("same settings", Remedies(settings={baseline.key: candidate.settings}))
        case "inputs" | "input values" if len(baseline.inputs) == len(candidate.inputs):
            # Inputs of a quantised format cannot be replaced by the baseline's.
            if not isinstance(rule, StateDrift) and (hit.aspect != "inputs" or hit.severity is Severity.ERROR):
                shapes = tuple(Geometry(**each.model_dump()) for each in baseline.inputs)
                return Remedy("same inputs", Remedies(inputs={baseline.key: shapes, candidate.key: shapes}))
        case "cache":
            return Remedy("same flush", Remedies(flush_bytes=2 * cache_bytes))
        case "units":
            return Remedy("same units", in_arithmetic="units")
        case "statistic":
            return Remedy("same statistic", in_arithmetic="statistic")
    return None
