import csv
import math
import random
from pathlib import Path
from statistics import linear_regression, median

import pytest

from kaudit.auditor.judge import plan, statistics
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


def with_fixed_cost(gain, chance, calls=800, call=20e-6, cost=2e-3, stall=0.0):
    """Runs that each cost `cost` more, give or take a fifth. The candidate stalls in the short ones."""

    def run(seconds):
        return seconds + cost * chance.uniform(0.8, 1.2)

    return [
        Sample(
            worker_pair=pair,
            calls=length,
            baseline_first=True,
            baseline_seconds=run(length * call * max(gain, 1)),
            candidate_seconds=run(length * call / min(gain, 1)) + stall * (length < calls // 2),
            control_seconds=run(0),
            excluded="short" if length < calls // 2 else None,
        )
        for pair in range(4)
        for length in (1, calls // 8, *(chance.randint(calls * 3 // 4, calls) for _ in range(4)))
    ]


@pytest.mark.parametrize("gain", [0.5, 1, 2, 5, 15])
def test_fixed_cost_of_a_run_does_not_bias_the_ratio(gain):
    chance = random.Random(0)
    intervals = [statistics.speedup([with_fixed_cost(gain, chance)]) for _ in range(100)]
    assert all(each.estimate == pytest.approx(gain, rel=0.03) and each.bound is None for each in intervals)
    assert sum(each.low <= gain <= each.high for each in intervals) >= 95


def test_kernel_that_stalls_in_short_runs_gains_nothing():
    honest, stalling = (with_fixed_cost(2, random.Random(0), stall=stall) for stall in (0, 0.01))
    assert statistics.speedup([stalling]) == statistics.speedup([honest])


@pytest.mark.parametrize(("gain", "bound"), [(5, "at least"), (0.2, "at most"), (1, None)])
def test_runs_that_are_mostly_the_harness_give_only_a_bound(gain, bound):
    taken = with_fixed_cost(gain, random.Random(0), calls=32)
    interval = statistics.speedup([taken])
    assert (interval.bound, interval.low <= gain <= interval.high) == (bound, True)
    assert statistics.conclude(interval) == {5: "faster", 0.2: "slower", 1: "inconclusive"}[gain]


@pytest.mark.parametrize("calls", [32, 800])
def test_harnesss_share_is_true(calls):
    chance = random.Random(0)
    shares = [statistics.overhead_share(with_fixed_cost(2, chance, calls)) for _ in range(50)]
    assert median(shares) == pytest.approx(2e-3 / (2e-3 + 20e-6 * calls * 7 / 8), rel=0.03)


def test_quicker_transfers_through_main_memory_are_no_gain():
    taken = [
        each.model_copy(update={"through_host": True, "candidate_seconds": each.candidate_seconds - 0.009})
        for each in with_fixed_cost(1, random.Random(0), cost=0.01)
    ]
    interval = statistics.speedup([taken])
    assert (interval.bound, interval.estimate) == ("at least", interval.low)
    assert 0.7 < interval.low < 1


@pytest.mark.parametrize(
    ("pair", "eager", "graph"),
    [
        ("softmax_64MiB", 4.82, 4.77),
        ("softmax_4MiB", 2.10, 4.78),
        ("softmax_vs_torch_2MiB", 0.45, 1.13),
        ("same_matmul", 1.0, 1.0),
        ("attention", 15.1, 15.0),
    ],
)
def test_short_runs_from_an_h100_agree_with_cuda_events(pair, eager, graph):
    """No control was timed beside these runs. The baseline's intercept stands in, and the 4% is for that."""
    with Path(__file__).with_name("h100_runs.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["pair"] == pair]
    for launch, truth in (("eager", eager), ("graph", graph)):
        taken = [
            Sample(**row, baseline_first=True, excluded=None if row["counted"] == "True" else "short")
            for row in rows
            if row["launch"] == launch
        ]
        line = linear_regression([each.calls for each in taken], [each.baseline_seconds for each in taken])
        interval = statistics.speedup([[each.model_copy(update={"control_seconds": line.intercept}) for each in taken]])
        assert interval.low / 1.04 <= truth <= interval.high * 1.04


def test_stalling_in_the_pilot_does_not_shorten_runs():
    def length(candidate, most=1000):
        return plan.run_length(plan.Pace(1e-3, candidate, 3e-4), most)

    assert length(50e-3) >= length(1e-3) == 20
    assert length(1e-4, most=64) == 64


@pytest.mark.parametrize(("gain", "calls", "pools"), [(1, 400, 1), (2, 850, 2), (10, 1200, 4)])
def test_runs_grow_with_the_gap_between_the_arms(gain, calls, pools):
    pace = plan.Pace(gain * 50e-6, 50e-6, 2e-4)
    assert plan.run_length(pace, 2000) == pytest.approx(calls, abs=1)
    assert plan.run_length(pace, 2000, quick=True) == pytest.approx(200, abs=1)
    assert plan.pools_needed(pace, 250) == pools


@pytest.mark.parametrize(("gain", "pools"), [(1, 3), (10, 5)])
def test_pools_are_limited_however_little_one_holds(gain, pools):
    assert plan.pools_needed(plan.Pace(gain * 50e-6, 50e-6, 2e-4), 0.5) == pools


def test_runs_grow_with_the_harnesss_own_cost():
    assert plan.run_length(plan.Pace(1e-3, 1e-3, 5e-3), 1000) == 80


@pytest.mark.parametrize(
    ("call", "cached", "wanted"),
    [(28e-6, 3, (500, 3)), (1e-3, 3, (3, None)), (1e-6, 600, (500, None)), (1e-6, 0, (0, None))],
)
def test_hot_run_takes_laps_where_one_would_be_too_short(call, cached, wanted):
    assert plan.hot_length(plan.Pace(call, call, 2e-3), 500, cached) == wanted


def test_costly_task_still_gets_an_interval():
    made = plan.make_plan(1, (0, None), 30, 100, quick=False)
    assert (made.pairs, made.samples, made.hot_samples) == (3, 2, 0)


def test_control_is_fitted_to_each_runs_length():
    def run(pair, calls, excluded=None):
        control, colder = 2e-3 + 4e-6 * calls, 1.6e-6 * 1750 * (calls > 1)
        seconds = {
            "baseline_seconds": control + colder + 1e-3 * calls,
            "candidate_seconds": control + colder + 2e-4 * calls,
        }
        return Sample(
            worker_pair=pair, calls=calls, baseline_first=True, control_seconds=control, excluded=excluded, **seconds
        )

    taken = [run(pair, calls) for pair in range(4) for calls in (1500, 1600, 1700, 1800, 1900, 2000)]
    assert statistics.speedup([[*taken, run(0, 1, "short")]]).estimate == pytest.approx(5)


def test_slower_first_turn_neither_moves_nor_widens_the_interval():
    """In each pair another arm is disturbed whenever it goes second, when it would have been at its fastest."""
    taken = [
        Sample(
            worker_pair=pair,
            calls=1,
            baseline_first=first,
            baseline_seconds=2 * (1.1 if first else 1 + 0.1 * (pair % 2)),
            candidate_seconds=1 + 0.1 * (1 - pair % 2) if first else 1.1,
        )
        for pair in range(4)
        for first in (True, False) * 2
    ]
    assert statistics.speedup([taken]).estimate == pytest.approx(2)
    assert statistics.half_width(statistics.sampled([taken])) < 0.1


@pytest.mark.parametrize(("start", "taken_off"), [(0.05, 0.05), (1.0, 0.11)])
def test_cold_start_is_taken_off_up_to_a_hundredth_of_the_faster_run(start, taken_off):
    def run(pair, calls, excluded=None):
        seconds = {"baseline_seconds": start + 0.2 * calls, "candidate_seconds": start + 0.1 * calls}
        return Sample(worker_pair=pair, calls=calls, baseline_first=True, excluded=excluded, **seconds)

    left = start - taken_off
    taken = [run(0, 1, "short"), *(run(pair, 100) for pair in range(4))]
    assert statistics.speedup([taken]).estimate == pytest.approx((20 + left) / (10 + left), rel=1e-4)


def test_retaken_sample_of_one_call_is_not_read_as_a_cold_start():
    taken = [each.model_copy(update={"control_seconds": 0.1}) for each in samples(1, random.Random(0), 0)]
    retaken = taken[0].model_copy(update={"baseline_seconds": 2, "excluded": "retaken"})
    assert statistics.speedup([[*taken, retaken]]) == statistics.speedup([taken])


def on_a_changing_host(chance, pairs):
    """The host's speed changes in spells, which end between samples and now and then between the two runs of one."""
    taken, is_slow = [], False
    for pair in range(pairs):
        for first in (True, False) * 2:
            is_slow ^= chance.random() < 0.3
            runs = []
            for _ in range(2):
                is_slow ^= chance.random() < 0.08
                runs.append((1.7 if is_slow else 1) * math.exp(chance.gauss(0, 0.02)))
            theirs, ours = runs if first else reversed(runs)
            seconds = {"baseline_seconds": 2 * theirs, "candidate_seconds": ours}
            taken.append(Sample(worker_pair=pair, calls=1, baseline_first=first, **seconds))
    return taken


@pytest.mark.parametrize(("pairs", "widest"), [(4, 0.04), (8, 0.016)])
def test_slow_spells_that_both_arms_share_leave_the_interval_tight(pairs, widest):
    chance = random.Random(0)
    intervals = [statistics.speedup([on_a_changing_host(chance, pairs)]) for _ in range(300)]
    assert median(map(statistics.half_width, intervals)) < widest
    assert sum(each.low <= 2 <= each.high for each in intervals) >= 0.93 * 300
