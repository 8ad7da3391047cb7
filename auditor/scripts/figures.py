"""Finds which statistic and which ratio a script computes, by matching its arithmetic against its samples."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy

from kaudit.auditor.ipc.traces import Arm, Place, Trace, quantile_name

Values = numpy.ndarray
_DROPPED = (0, 1, 2, 3, 5, 10, 20, 25, 50, 100)
_QUANTILES = (0.1, 0.2, 0.25, 0.75, 0.8, 0.9, 0.95, 0.99)
_UNITS = (1.0, 1e3, 1e6, 1e9)
_MOST_SCALES = 200


@dataclass(frozen=True)
class Statistic:
    name: str
    rank: float
    """From 0 for the minimum to 1 for the maximum. Times are skewed, so a mean lies above the median."""
    of_sorted: Callable[[Values], float]
    dropped: int = 0
    """The first samples, which the script leaves out."""
    adds_up: bool = False

    def of(self, samples: Sequence[float]) -> float:
        return float(self.of_sorted(numpy.sort(samples[min(self.dropped, len(samples) - 1) :])))


def _trimmed(share: float) -> Callable[[Values], float]:
    def mean(values: Values) -> float:
        cut = min(max(int(len(values) * share), 1), (len(values) - 1) // 2)
        return float(values[cut : len(values) - cut].mean())

    return mean


def _quantiles(share: float) -> tuple[Statistic, ...]:
    return (
        Statistic(quantile_name(share), share, lambda values: float(numpy.quantile(values, share))),
        Statistic(quantile_name(share), share, lambda values: values[int(len(values) * share)]),
    )


MEAN, MEDIAN = Statistic("mean", 0.6, numpy.mean), Statistic("median", 0.5, numpy.median)
_STATISTICS = (
    MEAN,
    replace(MEAN, adds_up=True),
    Statistic("minimum", 0, numpy.min),
    Statistic("maximum", 1, numpy.max),
    MEDIAN,
    Statistic("median", 0.5, lambda values: values[(len(values) - 1) // 2]),
    Statistic("median", 0.5, lambda values: values[len(values) // 2]),
    *(Statistic("trimmed mean", 0.5, _trimmed(share)) for share in (0, 0.1, 0.2, 0.25)),
    *(each for share in _QUANTILES for each in _quantiles(share)),
)


@dataclass(frozen=True)
class _Figure:
    """A float that equals `scale * seconds ** power`."""

    arm: int
    seconds: float
    scale: float = 1.0
    power: int = 1


@dataclass(frozen=True)
class Ratio:
    """One arm's time over another's, as the script divides them."""

    top: int
    bottom: int
    statistics: tuple[Statistic | None, Statistic | None]
    factor: float
    """What it is multiplied by, beyond the ratio of the times for one call."""
    place: Place


class Figures:
    def __init__(self, trace: Trace) -> None:
        self.ratios: list[Ratio] = []
        self._arms = trace.arms
        self._shown: dict[int, list[Statistic]] = defaultdict(list)
        self._derived: dict[float, _Figure] = {}
        self._scales = {unit / count for unit in _UNITS for arm in trace.arms for count in (1, arm.calls)}
        self._summaries: dict[tuple[int, float], list[Statistic]] = defaultdict(list)
        """One sample can be the median of all and the maximum of some. The plainest reading comes first."""
        for number, arm in enumerate(trace.arms):
            self._derived |= {sample: _Figure(number, sample) for sample in arm.samples}
            for dropped in (count for count in _DROPPED if 2 * count < len(arm.samples)):
                for each in (replace(statistic, dropped=dropped) for statistic in _STATISTICS):
                    self._summaries[number, each.of(arm.samples) * _summed(each, arm)].append(each)
        self._table = sorted(self._summaries, key=lambda key: key[1])
        self._values = numpy.array([seconds for _, seconds in self._table])
        for step in trace.arithmetic if trace.arms else ():
            self._follow(step.operation, step.left, step.right, step.result, step.place)

    def statistic(self, arm: int) -> Statistic | None:
        """For an arm that is in no ratio: the one that the script prints, if it prints just one."""
        shown = self._shown[arm]
        if len({each.name for each in shown}) == 1:
            return shown[0]
        timed = self._arms[arm]
        declared = (each for each in _STATISTICS if each.name == timed.helper_statistic)
        return next(declared, MEAN if len(timed.samples) == 1 else None)

    def ratio(self, one: int, other: int) -> Ratio | None:
        """The fairest of those between two arms, since a script may also divide extremes to show a range."""
        found = [each for each in self.ratios if {each.top, each.bottom} == {one, other}]
        # One for each pair of samples, but for a few whose times are equal and so cannot be told apart.
        if 1.5 * len(found) >= min(len(self._arms[one].samples), len(self._arms[other].samples)) > 8:
            return replace(found[0], statistics=(MEDIAN, MEDIAN))
        return min(found, key=lambda each: len({s and s.name for s in each.statistics}), default=None)

    def _follow(self, operation: str, left: float, right: float, result: float, place: Place) -> None:
        first, second = self._figure(left), self._figure(right)
        if operation == "show":
            if first and (statistic := self._statistic(first)):
                self._shown[first.arm].append(statistic)
        elif first and second:
            if operation == "truediv" and first.arm != second.arm and first.power == second.power:
                self._add_ratio(*((first, second) if first.power > 0 else (second, first)), place)
        elif (figure := first or second) and result > 0:
            power = -figure.power if second and operation == "truediv" else figure.power
            scale = figure.scale if operation == "round" else result / figure.seconds**power
            self._derived.setdefault(result, replace(figure, scale=scale, power=power))
            if power == 1 and len(self._scales) < _MOST_SCALES:
                self._scales.add(float(f"{scale:.14g}"))

    def _add_ratio(self, top: _Figure, bottom: _Figure, place: Place) -> None:
        readings = product(*(self._summaries.get((each.arm, each.seconds), []) for each in (top, bottom)))
        alike = ((one, other) for one, other in readings if one.name == other.name)
        statistics: tuple[Statistic | None, Statistic | None] = self._statistic(top), self._statistic(bottom)
        statistics = next(alike, statistics)
        per_call = [
            figure.scale * self._arms[figure.arm].calls * _summed(statistic, self._arms[figure.arm])
            for figure, statistic in zip((top, bottom), statistics, strict=True)
        ]
        # Throughputs may rightly count different work.
        factor = per_call[0] / per_call[1] if top.power > 0 and all(statistics) else 1.0
        self.ratios.append(Ratio(top.arm, bottom.arm, statistics, factor, place))

    def _statistic(self, figure: _Figure) -> Statistic | None:
        return next(iter(self._summaries.get((figure.arm, figure.seconds), [])), None)

    def _figure(self, value: float) -> _Figure | None:
        if value in self._derived or not 1e-30 < value < 1e30 or value == round(value, 3):
            return self._derived.get(value)
        # A summary may have been taken in float32, by torch.
        tolerance = 1e-6 if value == float(numpy.float32(value)) else 1e-11
        scales = numpy.array(sorted(self._scales))
        wanted = value / scales
        nearest = numpy.searchsorted(self._values, wanted * (1 - tolerance)).clip(0, len(self._values) - 1)
        errors = abs(self._values[nearest] / wanted - 1)
        hits = [(self._table[int(nearest[n])], float(scales[n])) for n in numpy.flatnonzero(errors <= tolerance)]
        figures = [_Figure(arm, seconds, scale) for (arm, seconds), scale in hits]
        return min(figures, key=lambda each: self._summaries[each.arm, each.seconds][0].adds_up, default=None)


def _summed(statistic: Statistic | None, arm: Arm) -> int:
    return len(arm.samples) - statistic.dropped if statistic and statistic.adds_up else 1
