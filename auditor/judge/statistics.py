"""From samples to a speedup with its interval. Pure functions."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from statistics import covariance, fmean, median

from kaudit.auditor.judge.intervals import blended, grouped_interval, ratio_interval
from kaudit.auditor.model import NOISE_BAND, Conclusion, Interval, Sample

_WIDEST_NO_DIFFERENCE = 0.10
_CALM = 1.2
MOST_SUBTRACTED = 0.5
"""Of a run. What is left of a run that is mostly the harness's own cost is mostly noise."""
_LEAST_LEFT = 0.02
"""Of a run, since the open end of a bound must still be a number."""
_MOST_BEYOND_CONTROL = 0.01
"""Of the faster arm's run, for cold code and again for cold objects. They may cost the candidate less."""
_LEAST_MISMATCH = 0.2
"""Of the control's time."""
_MORE_IN_CALLS = 0.4
"""Of the part of that time which grows with the calls. Real calls touch more cold objects than the control's."""

Centre = Callable[[list[float]], float]


def counted(samples: Iterable[Sample]) -> list[Sample]:
    return [sample for sample in samples if sample.excluded is None]


def speedup(shapes: Sequence[Sequence[Sample]]) -> Interval:
    """The geometric mean over the shapes, losing ones included. The interval covers noise and the harness's bias."""
    noise = sampled(shapes)
    mismatch, downward, upward = map(fmean, zip(*map(_bias, shapes), strict=True))
    low = noise.estimate / math.exp(math.hypot(math.log(noise.estimate / noise.low), mismatch) + downward)
    high = noise.estimate * math.exp(math.hypot(math.log(noise.high / noise.estimate), mismatch) + upward)
    if upward and (not downward or shapes[0][0].through_host):
        return Interval(estimate=low, low=low, high=high, bound="at least")
    return Interval(estimate=noise.estimate, low=low, high=high, bound="at most" if downward and not upward else None)


def sampled(shapes: Sequence[Sequence[Sample]]) -> Interval:
    """The speedup without the harness's bias, which more samples do not shrink."""
    undisturbed, in_total = (
        ratio_interval([_pair_estimates(samples, *centres) for samples in shapes])
        for centres in ((_fastest_third, _fastest_third), (fmean, median))
    )
    # A spike spares the fastest runs. A slow spell may not, but it hits both runs of a sample and spares their ratio.
    if sum(map(_shared_variance, shapes)) > 0:
        undisturbed = blended(undisturbed, grouped_interval([_sample_ratios(samples) for samples in shapes]))
    # Slow runs that come in pair after pair are the candidate's own, and count against it.
    return in_total if in_total.high < undisturbed.low else undisturbed


def _bias(samples: Sequence[Sample]) -> tuple[float, float, float]:
    """As log ratios: what subtracting the control may have got wrong, and how much lower or higher the ratio can be
    for what was not subtracted."""
    kept = counted(samples)
    runs, control = _median_runs(kept)
    mismatch = _mismatch(samples, control)
    left = _net(*runs, control, through_host=kept[0].through_host)
    downward, upward = (
        math.log(net / least_left(run, control + mismatch)) if net > run - control else 0.0
        for run, net in zip(runs, left, strict=True)
    )
    if not kept[0].through_host:
        # A cost that both arms share pulls their ratio toward 1, and never past it.
        own = sampled([samples])
        downward, upward = downward * (own.low < 1), upward * (own.high > 1)
    return math.log1p(mismatch / min(left)), downward, upward


def least_left(run: float, control: float) -> float:
    """A run's seconds with all of the control's taken off, as long as some are left."""
    return max(run - control, _LEAST_LEFT * run)


def _mismatch(samples: Sequence[Sample], control: float) -> float:
    """The seconds by which a real run's fixed cost may differ from the control's. The candidate has no say in this."""
    return min(max(abs(_cold_start(samples)), _LEAST_MISMATCH * control + _more_in_calls(samples)), control)


def _beyond_control(samples: Sequence[Sample]) -> float:
    """The seconds that are taken off each run besides the control's."""
    most = _MOST_BEYOND_CONTROL * min(_median_runs(counted(samples))[0])
    return min(max(_cold_start(samples), 0.0), most) + min(_more_in_calls(samples), most)


def _more_in_calls(samples: Sequence[Sample]) -> float:
    return _MORE_IN_CALLS * _control_a_call(samples) * median(each.calls for each in counted(samples))


def _cold_start(samples: Sequence[Sample]) -> float:
    """What the first call of a run costs the baseline more than a later one."""
    call = seconds_a_call(counted(samples))[0]
    # Where every run is one call, the excluded ones are those that were disturbed.
    shortest = min(each.calls for each in counted(samples))
    lone = [each for each in samples if each.calls == 1 < shortest]
    return median(each.baseline_seconds - each.control_seconds - call for each in lone) if lone else 0.0


def _net(baseline: float, candidate: float, control: float, *, through_host: bool) -> tuple[float, float]:
    """Both runs without the harness's cost. A candidate can speed up its own transfers, so it pays for those."""
    theirs, ours = (run - min(control, MOST_SUBTRACTED * run) for run in (baseline, candidate))
    return theirs, candidate if through_host else ours


def _control_a_call(samples: Sequence[Sample]) -> float:
    """What each call adds to the control. Runs differ in length, and the fastest controls are the shortest ones."""
    kept = counted(samples)
    calls, control = median(each.calls for each in kept), median(each.control_seconds for each in kept)
    if not (short := [each for each in samples if each.calls < calls / 2]):
        return 0.0
    added = control - median(each.control_seconds for each in short)
    return min(max(added, 0.0) / (calls - median(each.calls for each in short)), control / calls)


def _each_call(
    samples: Sequence[Sample], of_controls: Centre, a_call: float = 0.0, beyond: float = 0.0
) -> tuple[list[float], list[float]]:
    """The baseline's seconds for one call in each sample, and the candidate's."""
    baseline, candidate = [], []
    fixed = beyond + of_controls([each.control_seconds - a_call * each.calls for each in samples])
    for each in samples:
        control = fixed + a_call * each.calls
        theirs, ours = _net(each.baseline_seconds, each.candidate_seconds, control, through_host=each.through_host)
        baseline.append(theirs / each.calls)
        candidate.append(ours / each.calls)
    return baseline, candidate


def _fastest_third(seconds: list[float]) -> float:
    """A disturbance only ever adds time."""
    return fmean(sorted(seconds)[: max(round(len(seconds) / 3), 1)])


def _by_pair(samples: Iterable[Sample]) -> list[list[Sample]]:
    pairs: dict[int, list[Sample]] = defaultdict(list)
    for sample in counted(samples):
        pairs[sample.worker_pair].append(sample)
    return list(pairs.values())


def _each_pair(samples: Sequence[Sample], of_controls: Centre) -> list[tuple[list[Sample], list[float], list[float]]]:
    """For each pair of workers: its samples, and each arm's seconds for one call in them."""
    a_call, beyond = _control_a_call(samples), _beyond_control(samples)
    return [(pair, *_each_call(pair, of_controls, a_call, beyond)) for pair in _by_pair(samples)]


def _pair_estimates(samples: Sequence[Sample], of_runs: Centre, of_controls: Centre) -> list[float]:
    """One log ratio for each pair of workers, since samples from one process are not independent."""
    estimates = []
    for pair, baseline, candidate in _each_pair(samples, of_controls):
        # The arm that goes second finds the machine awake, and can be a tenth faster. So like turns are compared.
        turns = zip(_by_order(pair, baseline), reversed(_by_order(pair, candidate)), strict=True)
        estimates.append(fmean(math.log(of_runs(theirs) / of_runs(ours)) for theirs, ours in turns))
    return estimates


def _shared_variance(samples: Sequence[Sample]) -> float:
    """Positive if the arms' runs are slow together."""
    return covariance(*([math.log(each) for each in arm] for arm in _each_call(counted(samples), median)))


def _sample_ratios(samples: Sequence[Sample]) -> list[list[float]]:
    """The log ratio of each sample's two runs, grouped by pair of workers."""
    return [
        [math.log(theirs / ours) for theirs, ours in zip(baseline, candidate, strict=True)]
        for _, baseline, candidate in _each_pair(samples, median)
    ]


def _by_order(pair: Sequence[Sample], seconds: list[float]) -> list[list[float]]:
    """The seconds of the samples in which the baseline went first, and of the others. A lone order is one list."""
    orders = sorted({each.baseline_first for each in pair}, reverse=True)
    return [
        [time for each, time in zip(pair, seconds, strict=True) if each.baseline_first is order] for order in orders
    ]


def noise(samples: Iterable[Sample]) -> float | None:
    """The baseline against itself: in each pair of workers, every other run against the rest."""
    times = [[each.baseline_seconds / each.calls for each in pair] for pair in _by_pair(samples) if len(pair) > 1]
    if len(times) < 2:
        return None
    itself = ratio_interval([[math.log(_fastest_third(each[::2]) / _fastest_third(each[1::2])) for each in times]])
    return max(itself.high, 1 / itself.low) - 1


def half_width(interval: Interval) -> float:
    """As a share of its centre."""
    return math.sqrt(interval.high / interval.low) - 1


def calm_pairs(samples: Iterable[Sample]) -> int:
    """Those in which the baseline came near its best time. The candidate has no say in this."""
    times = [_fastest_third([each.baseline_seconds / each.calls for each in pair]) for pair in _by_pair(samples)]
    return sum(each <= _CALM * min(times) for each in times)


def conclude(interval: Interval) -> Conclusion:
    if interval.low > NOISE_BAND:
        return Conclusion.FASTER
    if interval.high < 1 / NOISE_BAND:
        return Conclusion.SLOWER
    if half_width(interval) <= _WIDEST_NO_DIFFERENCE:
        return Conclusion.NO_DIFFERENCE
    return Conclusion.INCONCLUSIVE


def seconds_a_call(samples: Sequence[Sample]) -> tuple[float, float]:
    """The baseline's median and the candidate's."""
    baseline, candidate = _each_call(samples, median)
    return median(baseline), median(candidate)


def overhead_share(samples: Iterable[Sample]) -> float:
    """The harness's own part of the faster arm's runs."""
    runs, control = _median_runs(counted(samples))
    return min(control / min(runs), 1.0)


def _median_runs(samples: Sequence[Sample]) -> tuple[tuple[float, float], float]:
    """The two arms', and the control's."""
    runs = median(each.baseline_seconds for each in samples), median(each.candidate_seconds for each in samples)
    return runs, median(each.control_seconds for each in samples)


def drift(samples: Iterable[Sample]) -> float:
    kept = counted(samples)
    third = max(len(kept) // 3, 1)
    return seconds_a_call(kept[-third:])[0] / seconds_a_call(kept[:third])[0] - 1
