"""Pairs timed regions into the two arms of a comparison, and follows each time to the ratio."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

from kaudit.auditor.source.flow.events import Action, Event
from kaudit.auditor.source.flow.values import Kind, Origin, Value, origin_of
from kaudit.auditor.source.timing.regions import Clock, Region

MAX_PAIRED_REGIONS = 40
_STATISTICS = {
    **dict.fromkeys(("min", "amin"), "minimum"),
    **dict.fromkeys(("max", "amax"), "maximum"),
    **dict.fromkeys(("mean", "fmean", "average", "sum", "fsum"), "mean"),
    **dict.fromkeys(("median", "median_low", "median_high"), "median"),
}
_QUANTILES = {0.0: "minimum", 0.5: "median", 1.0: "maximum"}
_TRANSPARENT = ("float", "item", "round", "array", "tensor", "asarray", "<item>", "total_seconds", "values")


@dataclass(frozen=True)
class Figure:
    """A number made from a region's time."""

    region: Region
    statistic: str | None = None
    scale: float | None = 1.0
    """The constant that the time was multiplied by, if that is all that happened to it."""
    inverted: bool = False
    """It is a rate."""


@dataclass(frozen=True)
class Pair:
    baseline: Region
    candidate: Region
    ratio: Event | None = None
    """Without one, the two are paired only because they run on the same tensors."""
    figures: tuple[Figure, Figure] | None = None
    """The baseline's and the candidate's."""

    @property
    def arms(self) -> tuple[Region, Region]:
        return self.baseline, self.candidate

    def name(self, arm: Region) -> str:
        return "the baseline" if arm is self.baseline else "the candidate"


def figures_in(value: Value, regions: Mapping[Value, Region]) -> list[Figure]:
    """The regions that a number comes from. The statistic nearest to the samples is the one that counts."""
    found: dict[Value, list[Figure]] = {}

    def visit(value: Value) -> list[Figure]:
        if value not in found:
            found[value] = []
            if value.root in regions:
                found[value] = [Figure(regions[value.root], _built_in_statistic(regions[value.root]))]
            elif origin_of(value) & Origin.TIME:
                parts = value.items() if value.kind in (Kind.SEQUENCE, Kind.MAPPING) else value.parts
                made = (_after(value, position, each) for position, part in enumerate(parts) for each in visit(part))
                found[value] = list(dict.fromkeys(made))[:8]
        return found[value]

    return visit(value)


def _built_in_statistic(region: Region) -> str | None:
    if region.clock in (Clock.DO_BENCH, Clock.DO_BENCH_GRAPH) and "quantiles" not in region.start.kwargs:
        mode = region.start.kwargs.get("return_mode")
        return _STATISTICS.get(mode.text or "") if mode else "mean"
    return None


def _after(step: Value, position: int, figure: Figure) -> Figure:
    op = step.op
    if step.kind in (Kind.CHOICE, Kind.SEQUENCE, Kind.MAPPING) or op in _TRANSPARENT or op == "sorted":
        return figure
    if op in ("mul", "truediv") and len(step.parts) == 2:
        other, flips = step.parts[1 - position].number, op == "truediv" and position == 1
        scale = figure.scale * (other if op == "mul" else 1 / other) if other and figure.scale and not flips else None
        return replace(figure, scale=scale, inverted=figure.inverted != flips)
    statistic = _STATISTICS.get(op) if len(step.parts) == 1 or op not in ("min", "max") else None
    if op in ("<quantile>", "quantile", "percentile") and (share := step.parts[-1].number) is not None:
        share /= 100 if op == "percentile" else 1
        statistic = _QUANTILES.get(share, f"{share:g} quantile")
    elif op == "[]" and step.parts[0].name == "sorted" and step.parts[-1].name != "slice":
        statistic = {0: "minimum", -1: "maximum"}.get(step.parts[-1].constant, "median")
    elif op == "add" and step.event and step.event.loops:
        statistic = "mean"
    keeps_scale = statistic is not None and op not in ("sum", "fsum", "add")
    return replace(figure, statistic=figure.statistic or statistic, scale=figure.scale if keeps_scale else None)


def find_pairs(events: Sequence[Event], regions: Sequence[Region]) -> list[Pair]:
    by_time = {region.time: region for region in regions}
    pairs: dict[frozenset[Region], Pair] = {}
    for event in events:
        if event.action is Action.ARITHMETIC and event.op == "truediv":
            for pair in _in_ratio(event, by_time):
                pairs.setdefault(frozenset(pair.arms), pair)
    for first, second in combinations(regions[:MAX_PAIRED_REGIONS], 2):
        if first.start.run == second.start.run and _may_be_rivals(first, second):
            ordered = (second, first) if _is_library(second) and not _is_library(first) else (first, second)
            pairs.setdefault(frozenset(ordered), Pair(*ordered))
    return list(pairs.values())


def _in_ratio(ratio: Event, by_time: Mapping[Value, Region]) -> Iterator[Pair]:
    above, below = ({each.region: each for each in figures_in(operand, by_time)} for operand in ratio.args)
    # Where a figure may come from several regions, we cannot tell which two meet.
    if len(above) == len(below) == 1:
        (top,), (bottom,) = above.values(), below.values()
        if _differ(top.region, bottom.region) and top.inverted == bottom.inverted:
            swapped = top.inverted
            if _is_library(top.region) != _is_library(bottom.region):
                swapped = _is_library(bottom.region)
            baseline, candidate = (bottom, top) if swapped else (top, bottom)
            yield Pair(baseline.region, candidate.region, ratio, (baseline, candidate))


def _differ(first: Region, second: Region) -> bool:
    """The same code timed twice is a study of the method, such as warm against cold, and not a comparison."""
    if first.is_cut_short or second.is_cut_short:
        one, other = ([call.operands for call in arm.own_calls] for arm in (first, second))
        if one and one == other:
            return False
    return first.signature != second.signature and _is_backward_alone(first) == _is_backward_alone(second)


def _is_backward_alone(region: Region) -> bool:
    """It differentiates a result that was made before its clock started, which no forward pass competes with."""
    results = [event.operands[0].root.event for event in region.backward_passes if event.operands]
    return bool(results) and all(made and made.index < region.start.index for made in results)


def _may_be_rivals(first: Region, second: Region) -> bool:
    """Without a ratio, only sharing tensors and doing the same kind of job make two regions a comparison."""
    jobs = {(region.trains, bool(region.backward_passes)) for region in (first, second)}
    return len(jobs) == 1 and _differ(first, second) and not set(first.inputs).isdisjoint(second.inputs)


def _is_library(region: Region) -> bool:
    return all(event.action is Action.LIBRARY for event in region.work)
