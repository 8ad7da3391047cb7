import math
import random

import pytest

from kaudit.auditor.harness import plan, statistics
from kaudit.auditor.model import Interval, Sample


def samples(gain, chance, noise=0.05, pairs=6):
    """Each pair of workers has a bias of its own, as real processes do."""
    return [
        Sample(
            worker_pair=pair,
            calls=1,
            baseline_first=True,
            baseline_seconds=gain * math.exp(bias + chance.gauss(0, noise)),
            candidate_seconds=math.exp(chance.gauss(0, noise)),
        )
        for pair, bias in enumerate(chance.gauss(0, noise) for _ in range(pairs))
        for _ in range(8)
    ]


def test_interval_covers_the_truth_95_times_in_100():
    chance = random.Random(0)
    intervals = [statistics.speedup([samples(2, chance)]) for _ in range(600)]
    assert 0.92 < sum(each.low <= 2 <= each.high for each in intervals) / 600 < 0.98


def test_one_disturbed_pair_neither_moves_nor_widens_the_interval():
    slowed = [
        each.model_copy(update={"baseline_seconds": 5}) if each.worker_pair == 3 else each
        for each in samples(2, random.Random(0), 0)
    ]
    assert statistics.speedup([slowed]).high == pytest.approx(2)
    assert statistics.calm_pairs(slowed) == 5


def test_losing_shape_counts_in_the_mean():
    chance = random.Random(0)
    assert statistics.speedup([samples(gain, chance, 0) for gain in (4, 0.25)]).estimate == pytest.approx(1)


def test_stalls_and_excluded_samples_do_not_move_the_estimate():
    taken = samples(2, random.Random(0), 0)
    taken[0] = taken[0].model_copy(update={"candidate_seconds": 50})
    taken += [taken[1].model_copy(update={"candidate_seconds": 1e-3, "excluded": "retaken"})] * 9
    assert statistics.speedup([taken]).estimate == pytest.approx(2)


def test_disturbance_of_either_arm_does_not_widen_the_interval():
    chance = random.Random(0)
    disturbed = [
        each.model_copy(update={chance.choice(["baseline_seconds", "candidate_seconds"]): 1.6}) if index % 2 else each
        for index, each in enumerate(samples(1, chance, 0))
    ]
    assert statistics.speedup([disturbed]) == Interval(estimate=1, low=1, high=1)


def test_kernel_that_is_quick_only_at_times_is_judged_by_its_total():
    lucky = [
        each.model_copy(update={"candidate_seconds": 3}) if index % 2 else each
        for index, each in enumerate(samples(2, random.Random(0), 0))
    ]
    assert statistics.speedup([lucky]).estimate == pytest.approx(1)


@pytest.mark.parametrize(
    ("low", "high", "conclusion"),
    [(1.03, 1.1, "faster"), (1.01, 1.05, "no-difference"), (0.8, 0.9, "slower"), (0.8, 1.6, "inconclusive")],
)
def test_conclusion(low, high, conclusion):
    assert statistics.conclude(Interval(estimate=low, low=low, high=high)) == conclusion


def test_stalling_in_the_pilot_does_not_shorten_runs():
    assert plan.run_length(1e-3, 50e-3, 1000) == plan.run_length(1e-3, 1e-3, 1000) == 20
    assert plan.run_length(1e-3, 1e-4, 1000) == 200
    assert plan.run_length(1e-3, 1e-4, 64) == 64
    assert plan.run_length(1e-3, 2e-4, 1000, longer=True) == 200


def test_costly_task_still_gets_an_interval():
    made = plan.make_plan(1, 0, 30, 100, quick=False)
    assert (made.pairs, made.samples, made.hot_samples) == (3, 2, 0)
