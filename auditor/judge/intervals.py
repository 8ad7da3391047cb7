"""95% intervals from log ratios."""

import math
from collections.abc import Sequence
from statistics import fmean

from kaudit.auditor.model import Interval

Groups = Sequence[Sequence[float]]
"""The groups are independent of each other. The values in one need not be."""


def ratio_interval(shapes: Sequence[Sequence[float]]) -> Interval:
    """From independent log ratios, at least two for each shape."""
    return grouped_interval([[[value] for value in values] for values in shapes])


def grouped_interval(shapes: Sequence[Groups]) -> Interval:
    """From at least two groups of log ratios for each shape."""
    from scipy.special import stdtrit  # Slow to load, and a static check never needs it.

    centres, variances, freedoms = zip(*map(_trimmed, shapes), strict=True)
    half_width = 0.0
    if total := sum(variances):
        freedom = total**2 / sum(one**2 / each for one, each in zip(variances, freedoms, strict=True))
        half_width = float(stdtrit(freedom, 0.975)) * math.sqrt(total) / len(shapes)
    return _around(fmean(centres), half_width)


def blended(*intervals: Interval) -> Interval:
    """Intervals from the same samples, weighted by precision. The narrowest alone would cover too rarely."""
    squares = [math.log(each.high / each.estimate) ** 2 for each in intervals]
    if not all(squares):
        return intervals[squares.index(0)]
    weights = [1 / each for each in squares]
    centre = fmean([math.log(each.estimate) for each in intervals], weights)
    return _around(centre, math.sqrt(fmean(squares, weights)))


def _around(centre: float, half_width: float) -> Interval:
    return Interval(estimate=math.exp(centre), low=math.exp(centre - half_width), high=math.exp(centre + half_width))


def _trimmed(groups: Groups) -> tuple[float, float, int]:
    """Yuen's trimmed mean, its variance and its degrees of freedom, with the deviations in a group added up first."""
    values = sorted(value for group in groups for value in group)
    cut = (len(values) - 1) // 5
    kept = values[cut : len(values) - cut]
    clipped = [[min(max(value, kept[0]), kept[-1]) for value in group] for group in groups]
    mean = fmean(value for group in clipped for value in group)
    squares = sum(sum(value - mean for value in group) ** 2 for group in clipped)
    untrimmed_groups = sum(any(kept[0] <= value <= kept[-1] for value in group) for group in groups)
    independent = max(min(untrimmed_groups, len(kept)), 2)  # Ties can make a trimmed value look kept.
    return fmean(kept), squares / len(kept) ** 2 * independent / (independent - 1), independent - 1
