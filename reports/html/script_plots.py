"""Where the marks of a script's plots go, in percentages as in `plots.py`."""

from collections.abc import Sequence
from typing import NamedTuple

from kaudit.auditor.model import Interval, WorkingSetPoint
from kaudit.reports.html.axes import Axis
from kaudit.reports.html.plots import speedup_axis
from kaudit.reports.scripts import Stage


class Mark(NamedTuple):
    x: float
    y: float
    y_low: float
    y_high: float


class WorkingSetPlot(NamedTuple):
    sizes: Axis
    speedups: Axis
    series: dict[str, list[Mark]]


def waterfall_axis(stages: Sequence[Stage]) -> Axis:
    ends = (end for stage in stages if stage.measured for end in (stage.measured.low, stage.measured.high))
    return Axis.around([1.0, *ends, *(stage.end for stage in stages)])


def working_set_plot(points: Sequence[WorkingSetPoint], cache_bytes: int | None) -> WorkingSetPlot:
    points = sorted(points, key=lambda point: point.bytes)
    sizes = Axis.around([*(point.bytes for point in points), cache_bytes or 0])
    speedups = speedup_axis(each for point in points for each in (point.as_scripted, point.fully_flushed))

    def mark(size: int, speedup: Interval) -> Mark:
        return Mark(sizes.percent(size), *map(speedups.from_top, (speedup.estimate, speedup.low, speedup.high)))

    series = {
        "flushed": [mark(point.bytes, point.fully_flushed) for point in points],
        "scripted": [mark(point.bytes, point.as_scripted) for point in points],
    }
    return WorkingSetPlot(sizes, speedups, series)
