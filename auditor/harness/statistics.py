"""From samples to a speedup with its interval. Pure functions."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean, median, variance

from scipy.special import stdtrit

from kaudit.auditor.model import Conclusion, Interval, Sample

NOISE_BAND = 1.02
"""An interval must clear this ratio as a whole before we say "faster"."""
_WIDEST_NO_DIFFERENCE = 1.10
_CALM = 1.2


def counted(samples: Iterable[Sample]) -> list[Sample]:
    return [sample for sample in samples if sample.excluded is None]


def speedup(shapes: Sequence[Sequence[Sample]]) -> Interval:
    """The geometric mean over the shapes, losing ones included, with a 95% Welch interval."""
    undisturbed, in_total = (
        ratio_interval([_pair_estimates(samples, centre) for samples in shapes]) for centre in (_fastest_third, fmean)
    )
    # Slow runs that come in pair after pair are the candidate's own, and count against it.
    return in_total if in_total.high < undisturbed.low else undisturbed


def _fastest_third(seconds: list[float]) -> float:
    """A disturbance only ever adds time."""
    return fmean(sorted(seconds)[: max(round(len(seconds) / 3), 1)])


def _by_pair(samples: Iterable[Sample]) -> list[list[Sample]]:
    pairs: dict[int, list[Sample]] = defaultdict(list)
    for sample in counted(samples):
        pairs[sample.worker_pair].append(sample)
    return list(pairs.values())


def _pair_estimates(samples: Iterable[Sample], centre: Callable[[list[float]], float]) -> list[float]:
    """One log ratio for each pair of workers, since samples from one process are not independent."""
    return [
        math.log(
            centre([sample.baseline_seconds / sample.calls for sample in pair])
            / centre([sample.candidate_seconds / sample.calls for sample in pair])
        )
        for pair in _by_pair(samples)
    ]


def ratio_interval(shapes: Sequence[Sequence[float]]) -> Interval:
    """From independent log ratios, at least two for each shape."""
    centres, variances, freedoms = zip(*map(_trimmed, shapes), strict=True)
    centre, half_width = fmean(centres), 0.0
    if total := sum(variances):
        freedom = total**2 / sum(one**2 / each for one, each in zip(variances, freedoms, strict=True))
        half_width = float(stdtrit(freedom, 0.975)) * math.sqrt(total) / len(shapes)
    return Interval(estimate=math.exp(centre), low=math.exp(centre - half_width), high=math.exp(centre + half_width))


def _trimmed(values: Sequence[float]) -> tuple[float, float, int]:
    """Yuen's trimmed mean, its variance and its degrees of freedom. A whole pair can be disturbed."""
    cut = (len(values) - 1) // 5
    kept = sorted(values)[cut : len(values) - cut]
    squares = variance([*kept, *[kept[0], kept[-1]] * cut]) * (len(values) - 1)
    return fmean(kept), squares / (len(kept) * (len(kept) - 1)), len(kept) - 1


def calm_pairs(samples: Iterable[Sample]) -> int:
    """Those in which the baseline came near its best time. The candidate has no say in this."""
    times = [_fastest_third([each.baseline_seconds / each.calls for each in pair]) for pair in _by_pair(samples)]
    return sum(each <= _CALM * min(times) for each in times)


def conclude(interval: Interval, overhead_share: float = 0.0) -> Conclusion:
    if interval.low > NOISE_BAND:
        return Conclusion.FASTER
    if interval.high < 1 / NOISE_BAND:
        return Conclusion.SLOWER
    # Two arms that are mostly the harness's own cost look alike whatever they do.
    if math.sqrt(interval.high / interval.low) <= _WIDEST_NO_DIFFERENCE and overhead_share < 0.5:
        return Conclusion.NO_DIFFERENCE
    return Conclusion.INCONCLUSIVE


def seconds_a_call(samples: Sequence[Sample]) -> tuple[float, float]:
    """The baseline's median and the candidate's."""
    return (
        median(sample.baseline_seconds / sample.calls for sample in samples),
        median(sample.candidate_seconds / sample.calls for sample in samples),
    )


def drift(samples: Iterable[Sample]) -> float:
    kept = counted(samples)
    third = max(len(kept) // 3, 1)
    return seconds_a_call(kept[-third:])[0] / seconds_a_call(kept[:third])[0] - 1
