"""Where the marks of the roofline go, in percentages as in `plots.py`."""

from typing import NamedTuple

from kaudit.auditor.model import Comparison
from kaudit.reports.html.axes import Axis
from kaudit.reports.html.derived import headline_timing

# The plot reaches this factor past the ridge on both sides, so that both slopes of the roof show.
_AROUND_RIDGE = 3


class Shape(NamedTuple):
    """Both arms do the same counted work, so they differ only in height."""

    name: str
    x: float
    baseline: float
    candidate: float


class RooflinePlot(NamedTuple):
    intensities: Axis
    rates: Axis
    roofs: list[str]
    """For SVG polylines in a 100 by 100 box."""
    shapes: list[Shape]


def layout(comparison: Comparison) -> RooflinePlot | None:
    """None if no timed shape has counted arithmetic, without which it has no place on either axis."""
    points: list[tuple[str, float, float, float]] = []
    peaks: set[tuple[float, float]] = set()
    for each in comparison.rooflines:
        timing = headline_timing(comparison, each.shape)
        peak = each.peak_flops_per_second, each.peak_bytes_per_second
        if timing and min(each.flops, each.least_bytes, timing.baseline_seconds, timing.candidate_seconds, *peak) > 0:
            reached = each.flops / timing.baseline_seconds, each.flops / timing.candidate_seconds
            points.append((each.shape, each.flops / each.least_bytes, *reached))
            peaks.add(peak)
    if not points:
        return None

    ridges = [compute / memory * factor for compute, memory in peaks for factor in (1 / _AROUND_RIDGE, _AROUND_RIDGE)]
    intensities = Axis.around([*ridges, *(point[1] for point in points)])
    corners = [
        [(intensities.low, intensities.low * memory), (compute / memory, compute), (intensities.high, compute)]
        for compute, memory in sorted(peaks)
    ]
    rates = Axis.around([*(y for roof in corners for _, y in roof), *(y for point in points for y in point[2:])])
    roofs = [" ".join(f"{intensities.percent(x)},{rates.from_top(y)}" for x, y in roof) for roof in corners]
    shapes = [Shape(name, intensities.percent(x), *map(rates.from_top, heights)) for name, x, *heights in points]
    return RooflinePlot(intensities, rates, roofs, shapes)
