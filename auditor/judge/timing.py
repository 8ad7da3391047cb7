"""Times one shape: a pilot, then fresh pairs of workers in balanced order."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import count
from typing import Any

from kaudit.auditor.ipc.failures import CannotCheck, WorkerFailure, without_frames
from kaudit.auditor.judge import statistics
from kaudit.auditor.judge.off_the_clock import IdleGuard
from kaudit.auditor.judge.ownership import Ownership
from kaudit.auditor.judge.pilot import calls_in, pace_of, run_pilot
from kaudit.auditor.judge.plan import Plan, run_length
from kaudit.auditor.judge.reference import Reference
from kaudit.auditor.judge.sampler import Arms, Sampler, Tally
from kaudit.auditor.model import CacheState, Interval, Sample, Timing
from kaudit.auditor.sandbox.process import BASELINE, CANDIDATE

Samples = dict[CacheState, list[Sample]]

SHORT_RUN = "a short run, to show whether calls are batched"
_RETAKES = 2
_USUAL_NOISE, _HALF_WIDTH_FOR_REWARDS = 0.15, 0.055
_SIDE_PAIRS = 3
_ONLY_TO_CHECK = Plan(pairs=2, samples=1, calls=2, hot_calls=0, costly=True)
"""On a modelled GPU, whose times are thrown away."""


class Timer:
    """The last pair of workers lives until `close`, so that a wrong call or a late change of ways can be probed."""

    plan: Plan
    arms: Arms
    peaks: tuple[int | None, int | None]
    """The memory of one call: the baseline's, and the candidate's."""

    def __init__(self, reference: Reference) -> None:
        self.tally = Tally(IdleGuard(reference.session), Ownership(reference))
        self.sampler = Sampler(reference, self.tally)
        self.samples: Samples = {"cold": [], "hot": []}
        self.graph_failure: WorkerFailure | CannotCheck | None = None
        self._reference = reference
        self._graph_sampler = Sampler(reference, self.tally, launch="graph")
        self._graph_plan: Plan | None = None
        self._graph_samples: Samples = {"cold": []}
        self._workers = ExitStack()

    def measure(self, allowed_seconds: float) -> list[Timing]:
        sampler, session = self.sampler, self._reference.session
        for_other_checks = session.budget.remaining() - allowed_seconds
        self._start_pair(sampler, 0)
        plan, self.samples["cold"] = (
            (_ONLY_TO_CHECK, []) if session.context.modelled_gpu else run_pilot(sampler, self.arms, allowed_seconds)
        )
        self.plan = plan
        self.peaks = self.arms.baseline.first_peak, self.arms.candidate.first_peak
        for pairs in count(1):
            if pairs > 1 or plan.calls > 1:  # The pilot may have warmed them up.
                calls = self.calls_in_a_row if pairs == 2 else plan.calls
                sampler.sample(self.arms, calls, "hot", sampler.random.random() < 0.5, warm_up=True)
            _take_samples(sampler, self.arms, plan, self.samples)
            time_left = session.budget.remaining() - for_other_checks
            if not _wants_more(plan, pairs, self.samples["cold"], time_left, session.context.for_rewards):
                break
            if session.device.replays_graphs and pairs <= _SIDE_PAIRS and not self.graph_failure:
                self._replay_graphs()
            self._start_pair(sampler, pairs)
        timings = [self._summary(cache, taken) for cache, taken in self.samples.items() if taken]
        if self._graph_samples["cold"] and not self.graph_failure:
            timings.append(self._summary("cold", self._graph_samples["cold"], launch="graph"))
        return timings

    def so_far(self) -> list[Timing]:
        """After an interrupt. An interval needs two pairs of workers."""
        pairs = {each.worker_pair for each in statistics.counted(self.samples["cold"])}
        return [self._summary("cold", self.samples["cold"])] if len(pairs) > 1 else []

    def against(self, name: str, variant: str) -> Timing:
        """A side figure, with a variant of the baseline. It cannot change the validated speedup."""
        sampler, plan = Sampler(self._reference, self.tally, variant), replace(self.plan, hot_calls=0)
        samples: Samples = {"cold": []}
        for number in range(_SIDE_PAIRS):
            self._start_pair(sampler, number)
            for calls in (1, plan.calls):
                sampler.sample(self.arms, calls, "cold", True, warm_up=True)
            _take_samples(sampler, self.arms, plan, samples)
        return self._summary("cold", samples["cold"], against=name)

    @property
    def calls_in_a_row(self) -> int:
        """More than one even where a timed run is one call, since a kernel may be wrong only right after another."""
        fitting = calls_in(self._reference, self._reference.session.device.pool_bytes)
        return max(self.plan.calls, min(fitting, 2))

    def seconds_a_call(self) -> tuple[float, float]:
        """With a cold cache: the baseline's, and the candidate's."""
        return statistics.seconds_a_call(statistics.counted(self.samples["cold"]))

    def close(self) -> None:
        self._workers.close()

    def _start_pair(self, sampler: Sampler, number: int) -> None:
        self._reference.session.change_over(BASELINE, CANDIDATE)
        self.close()
        self.arms = self._workers.enter_context(sampler.arms(number))

    def _replay_graphs(self) -> None:
        """Only in a pair of workers that is done with, since a failed capture can spoil one."""
        sampler, eager, reference = self._graph_sampler, self.plan, self._reference
        sampler.copy_outputs = self.sampler.copy_outputs
        try:
            if self._graph_plan is None:  # Without their launches, small kernels need many more calls.
                pace = pace_of([sampler.sample(self.arms, eager.calls, "cold", True)])
                calls = run_length(pace, calls_in(reference, reference.session.device.pool_bytes), quick=True)
                self._graph_plan = replace(eager, samples=max(eager.samples // 4 * 2, 2), calls=calls, hot_calls=0)
            _take_samples(sampler, self.arms, self._graph_plan, self._graph_samples, short_runs=False)
        except (WorkerFailure, CannotCheck) as failure:
            self.graph_failure = without_frames(failure)

    def _summary(self, cache: CacheState, samples: list[Sample], **kind: Any) -> Timing:
        interval = statistics.speedup([samples])
        baseline, candidate = statistics.seconds_a_call(statistics.counted(samples))
        return Timing(
            shape=self._reference.label,
            cache=cache,
            speedup=interval,
            conclusion=statistics.conclude(interval),
            baseline_seconds=baseline,
            candidate_seconds=candidate,
            overhead_share=statistics.overhead_share(samples),
            drift=statistics.drift(samples),
            noise=statistics.noise(samples) if cache == "cold" and not kind else None,
            samples=tuple(samples),
            **kind,
        )


def headline(timings: Sequence[Timing], cache: CacheState, launch: str = "eager") -> list[Timing]:
    return [each for each in timings if (each.cache, each.against, each.launch) == (cache, "baseline", launch)]


def overall(timings: Sequence[Timing], cache: CacheState, shapes: int, launch: str = "eager") -> Interval | None:
    """The measured speedup. None unless every shape was timed, since leaving one out could flatter the kernel."""
    chosen = headline(timings, cache, launch)
    return statistics.speedup([each.samples for each in chosen]) if len(chosen) == shapes else None


def _wants_more(plan: Plan, pairs: int, samples: list[Sample], time_left: float, for_rewards: bool) -> bool:
    if pairs < plan.pairs:
        return True
    # The plan counts on the pilot's pace, and a machine may slow down. Spare pairs must not cost the verdict.
    if time_left < 0 or pairs >= plan.pairs + plan.spare_pairs:
        return False
    # A neighbour that the device reports throughout will not go away. One that it cannot see comes in bursts.
    lasting = 2 * sum(sample.telemetry.disturbance is not None for sample in samples) > len(samples)
    if for_rewards:  # A reward is the interval's lower end, so the width itself would count against the kernel.
        is_noisy = statistics.half_width(statistics.sampled([samples])) > _HALF_WIDTH_FOR_REWARDS
    else:
        is_noisy = statistics.calm_pairs(samples) < plan.pairs - 1 or (statistics.noise(samples) or 0) > _USUAL_NOISE
    return is_noisy and not lasting


def _take_samples(sampler: Sampler, arms: Arms, plan: Plan, samples: Samples, *, short_runs: bool = True) -> None:
    chance = sampler.random
    from_pilot = sum(each.worker_pair == arms.number for each in samples["cold"])
    wanted: list[tuple[CacheState, int, int, int | None]] = [
        ("cold", plan.samples - from_pilot, plan.calls, None),
        ("hot", plan.hot_samples, plan.hot_calls, plan.lap),
    ]
    for cache, number, calls, lap in wanted:
        orders = [(index % 2 == 0, chance.randint(calls - calls // 4, calls), None) for index in range(number)]
        short = {1, max(calls // 8, 1)} if short_runs and cache == "cold" and calls >= 4 else ()
        runs = [*orders, *((chance.random() < 0.5, length, SHORT_RUN) for length in short)]
        chance.shuffle(runs)
        retakes = 0 if plan is _ONLY_TO_CHECK else _RETAKES
        for baseline_first, length, excluded in runs:
            sample = sampler.sample(arms, length, cache, baseline_first, lap=lap)
            # Only the device's word counts here. Retaking by the figure itself would bias it.
            while retakes and not excluded and (cause := sample.telemetry.disturbance):
                retakes -= 1
                samples[cache].append(sample.model_copy(update={"excluded": f"retaken: {cause}"}))
                sample = sampler.sample(arms, length, cache, baseline_first, lap=lap)
            samples[cache].append(sample.model_copy(update={"excluded": excluded}))
