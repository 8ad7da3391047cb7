"""Where each mark of a plot goes; `templates/plots.html` draws them.

Positions are percentages, so that a plot fills any width while its text and marks keep their size.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

from kaudit.auditor.model import Comparison, Interval, Sample, Telemetry
from kaudit.reports.figures import duration
from kaudit.reports.html.axes import Axis

_READINGS: tuple[tuple[str, str, Callable[[Telemetry], float | None]], ...] = (
    ("Clock", "MHz", lambda telemetry: telemetry.clock_mhz),
    ("Memory clock", "MHz", lambda telemetry: telemetry.memory_clock_mhz),
    ("Temperature", "°C", lambda telemetry: telemetry.temperature_c),
    ("Power", "W", lambda telemetry: telemetry.power_w),
    ("Other processes", "", lambda telemetry: telemetry.other_processes),
)


class Tick(NamedTuple):
    y: float
    label: str


class Column(NamedTuple):
    """One sample: the height of each arm's time for a call."""

    x: float
    baseline: float
    candidate: float
    excluded: bool


class Band(NamedTuple):
    """Consecutive samples from one pair of workers."""

    x: float
    width: float
    number: int
    """From 1, in the order in which the pairs first ran."""


class SamplePlot(NamedTuple):
    ticks: list[Tick]
    bands: list[Band]
    columns: list[Column]


class Trace(NamedTuple):
    """One telemetry reading, on the same horizontal scale as the samples."""

    name: str
    extent: str
    points: str
    """For an SVG polyline in a 100 by 100 box; empty when the reading never changed."""


def speedup_axis(intervals: Iterable[Interval]) -> Axis:
    return Axis.around([1.0, *_ends(intervals)])


def overview_axis(comparisons: Sequence[Comparison]) -> Axis:
    """One scale for every row. A far-off roofline is left out, since it would squeeze the intervals to nothing."""
    drawn = filter(None, (comparison.speedup or comparison.measured for comparison in comparisons))
    claims = filter(None, (comparison.claimed for comparison in comparisons))
    return Axis.around([1.0, *_ends(drawn), *claims])


def sample_plot(samples: Sequence[Sample]) -> SamplePlot:
    times = [
        (each.baseline_seconds / max(each.calls, 1), each.candidate_seconds / max(each.calls, 1)) for each in samples
    ]
    axis = Axis.around(seconds for pair in times for seconds in pair)
    height = axis.from_top
    columns = [
        Column(_centre(index, len(samples)), height(baseline), height(candidate), sample.excluded is not None)
        for index, (sample, (baseline, candidate)) in enumerate(zip(samples, times, strict=True))
    ]
    return SamplePlot([Tick(height(tick), duration(tick)) for tick in axis.ticks()], _bands(samples), columns)


def telemetry_traces(samples: Sequence[Sample]) -> list[Trace]:
    traces = []
    for name, unit, read in _READINGS:
        readings = {
            _centre(index, len(samples)): value
            for index, sample in enumerate(samples)
            if (value := read(sample.telemetry)) is not None
        }
        if readings:
            traces.append(_trace(name, unit, readings))
    return traces


def _trace(name: str, unit: str, readings: dict[float, float]) -> Trace:
    low, high = min(readings.values()), max(readings.values())
    if round(low) == round(high):
        return Trace(name, f"{low:,.0f} {unit}".rstrip(), "")
    points = " ".join(f"{x},{100 * (high - value) / (high - low):.0f}" for x, value in readings.items())
    return Trace(name, f"{low:,.0f} to {high:,.0f} {unit}".rstrip(), points)


def _bands(samples: Sequence[Sample]) -> list[Band]:
    bands = []
    numbers: dict[int, int] = {}
    start = 0.0
    for worker_pair, run in groupby(samples, key=lambda sample: sample.worker_pair):
        width = 100 * len(list(run)) / len(samples)
        bands.append(Band(round(start, 2), round(width, 2), numbers.setdefault(worker_pair, len(numbers) + 1)))
        start += width
    return bands


def _centre(index: int, total: int) -> float:
    return round(100 * (index + 0.5) / total, 2)


def _ends(intervals: Iterable[Interval]) -> list[float]:
    return [end for interval in intervals for end in (interval.low, interval.high)]
