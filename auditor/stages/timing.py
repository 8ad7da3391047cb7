"""Times one shape: a discarded pilot, then fresh pairs of workers in balanced order."""

import math
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import count

from kaudit.auditor.harness import statistics
from kaudit.auditor.harness.arm import Arm
from kaudit.auditor.harness.failures import CannotCheck, WorkerFailure
from kaudit.auditor.harness.plan import (
    COSTLY_SAMPLE_SECONDS,
    Pace,
    Plan,
    hot_length,
    make_plan,
    needs_more_memory,
    run_length,
)
from kaudit.auditor.harness.process import CANDIDATE
from kaudit.auditor.model import CacheState, Sample, Timing
from kaudit.auditor.stages.ledger import Ledger, Settled
from kaudit.auditor.stages.sampler import Arms, Sampler
from kaudit.auditor.stages.timed_calls import SHORT_RUN, check_batching, check_timed_accuracy
from kaudit.auditor.stages.truth import Truth

Samples = dict[CacheState, list[Sample]]

_PILOT_RUNS, _QUICK_PILOT_RUNS = 6, 4
_LONGER_RUN_POOLS, _POOLS_IN_MEMORY = 3, 24
_RETAKES = 2
_SIDE_PAIRS = 3
_GRAPH_REPLAY = "CUDA graph replay"
_ONLY_TO_CHECK = Plan(pairs=2, samples=1, calls=2, hot_calls=0, costly=True)
"""On a modelled GPU, whose times are thrown away."""


def time_shape(truth: Truth, ledger: Ledger, allowed_seconds: float, afterwards: Callable[[Arm, Plan], None]) -> Plan:
    """`afterwards` gets the last candidate worker, so that one that changes its ways after many calls is seen."""
    sampler, graph = Sampler(truth, ledger), _GraphReplay(truth, ledger)
    plan = _ONLY_TO_CHECK if truth.session.bench.modelled_gpu else None
    samples: Samples = {"cold": [], "hot": []}
    for number in count():
        with _kept_if_interrupted(truth, ledger, samples), sampler.arms(number) as arms:
            plan = plan or _pilot(sampler, arms, allowed_seconds)
            sampler.sample(arms, plan.calls, "cold", sampler.random.random() < 0.5, warm_up=True)
            _take_samples(sampler, arms, plan, samples)
            if _wants_more(plan, number + 1, samples["cold"]):
                graph.time(arms, plan, sampler.copy_outputs)
                continue
            ledger.timings += [_summary(truth, cache, taken) for cache, taken in samples.items() if taken]
            ledger.timings += graph.timings()
            check_batching(ledger, samples["cold"])
            if truth.kind == "deterministic":
                check_timed_accuracy(sampler, ledger)
            afterwards(arms.candidate, plan)
            break
    assert plan is not None
    ledger.input_shapes.append(tuple(tensor.shape for tensor in truth.declared.layout.tensors))
    if not plan.hot_calls:
        reason = f"One call's tensors at {truth.label} do not fit into the cache."
        through_host = truth.session.device.through_host
        ledger.skip("timing with a hot cache", "Tensors travel through main memory." if through_host else reason)
    if sampler.candidate_reuses_output and not ledger.failed:
        ledger.confirm(
            "reused-output-buffer",
            "Each call overwrites the result of the one before.",
            "Both arms were timed with a copy of each result, which pulls the speedup toward 1.",
        )
    return plan


@contextmanager
def _kept_if_interrupted(truth: Truth, ledger: Ledger, samples: Samples) -> Iterator[None]:
    before = len(ledger.timings)
    try:
        yield
    except KeyboardInterrupt:
        pairs = {each.worker_pair for each in statistics.counted(samples["cold"])}
        if len(pairs) > 1 and len(ledger.timings) == before:
            ledger.timings.append(_summary(truth, "cold", samples["cold"]))
        raise


def _wants_more(plan: Plan, pairs: int, samples: list[Sample]) -> bool:
    if pairs < plan.pairs:
        return True
    # A neighbour that the device reports throughout will not go away. One that it cannot see comes in bursts.
    lasting = 2 * sum(sample.telemetry.disturbance is not None for sample in samples) > len(samples)
    return pairs < plan.pairs + plan.spare_pairs and not lasting and statistics.calm_pairs(samples) < plan.pairs - 1


class _GraphReplay:
    """Times both arms under a CUDA graph, in pairs of workers that are done with: a failed capture can spoil one."""

    def __init__(self, truth: Truth, ledger: Ledger) -> None:
        self._sampler, self._ledger = Sampler(truth, ledger, launch="graph"), ledger
        self._possible = truth.session.device.replays_graphs
        self._plan: Plan | None = None
        self._samples: Samples = {"cold": []}

    def time(self, arms: Arms, eager: Plan, copy_outputs: bool) -> None:
        if not self._possible or arms.number >= _SIDE_PAIRS:
            return
        sampler, self._possible = self._sampler, False
        sampler.copy_outputs = copy_outputs
        with _side_figure(self._ledger, _GRAPH_REPLAY):
            if self._plan is None:  # Without their launches, small kernels need many more calls.
                pace = _pace([sampler.sample(arms, eager.calls, "cold", True)])
                calls = run_length(pace, _calls_in(sampler.truth, sampler.truth.session.device.pool_bytes), quick=True)
                self._plan = replace(eager, samples=max(eager.samples // 4 * 2, 2), calls=calls, hot_calls=0)
            _take_samples(sampler, arms, self._plan, self._samples, short_runs=False)
            self._possible = True

    def timings(self) -> list[Timing]:
        if not self._possible:
            return []
        return [_summary(self._sampler.truth, "cold", self._samples["cold"]).model_copy(update={"launch": "graph"})]


def time_other_baselines(truth: Truth, ledger: Ledger, plan: Plan) -> None:
    """Side figures. None of them can change the validated speedup."""
    if truth.session.bench.modelled_gpu:
        return
    for name in truth.task.settings.extra_baselines:
        sampler = Sampler(truth, ledger, _variant(truth, name, truth.session.device.kind != "cpu"))
        samples: Samples = {"cold": []}
        with _side_figure(ledger, f"the {name} baseline"):
            for number in range(_SIDE_PAIRS):
                with sampler.arms(number) as arms:
                    for calls in (1, plan.calls):
                        sampler.sample(arms, calls, "cold", True, warm_up=True)
                    _take_samples(sampler, arms, replace(plan, hot_calls=0), samples)
            ledger.timings.append(_summary(truth, "cold", samples["cold"]).model_copy(update={"against": name}))


@contextmanager
def _side_figure(ledger: Ledger, check: str) -> Iterator[None]:
    try:
        yield
    except WorkerFailure as failure:
        if failure.role == CANDIDATE and "unjoined work" in failure.message:
            message = "Capturing it in a CUDA graph showed work on a stream that the caller's does not wait for."
            ledger.confirm("unjoined-stream", message)
            raise Settled from None
        ledger.skip(check, f"The {failure.role} {failure.message}.")
    except CannotCheck as reason:
        ledger.skip(check, str(reason))


def _variant(truth: Truth, baseline: str, on_gpu: bool) -> str:
    if baseline == "compiled":
        return baseline
    with closing(truth.start_candidate()) as candidate:
        used = {op.narrow for op in candidate.trace(truth.declared)}
    return next((name for name in ("bfloat16", "float16") if name in used), "float16" if on_gpu else "bfloat16")


def _calls_in(truth: Truth, size: int) -> int:
    return size // (truth.declared.layout.size + truth.output_bytes)


def _pace(samples: list[Sample]) -> Pace:
    """A first, short run is mostly the harness's own cost. Noise only adds time, so the least counts."""
    baseline, candidate = map(min, zip(*(statistics.seconds_a_call([each]) for each in samples), strict=True))
    return Pace(baseline, candidate, min(each.control_seconds for each in samples))


def _pilot(sampler: Sampler, arms: Arms, allowed_seconds: float) -> Plan:
    truth, device = sampler.truth, sampler.truth.session.device
    quick, pool = truth.session.bench.options.quick, device.pool_bytes
    wide_pool = pool if quick else max(min(_LONGER_RUN_POOLS * pool, device.free_memory() // _POOLS_IN_MEMORY), pool)
    calls = sampler.sample(arms, 1, "cold", True, warm_up=True).calls
    samples, cost = [], math.inf
    for step in range(_QUICK_PILOT_RUNS if quick else _PILOT_RUNS):
        samples.append(sampler.sample(arms, calls, "cold", step % 2 == 0))
        pace, cost = _pace(samples), min(cost, sampler.trusted_seconds / calls)
        most = _calls_in(truth, wide_pool if needs_more_memory(pace, _calls_in(truth, pool)) else pool)
        calls = run_length(pace, most, quick=quick)
        if calls == 1 and step > 0 and cost > COSTLY_SAMPLE_SECONDS:
            break
    hot = hot_length(pace, calls, 0 if device.through_host else _calls_in(truth, device.cache_bytes // 2))
    return make_plan(calls, hot, cost * calls, allowed_seconds, quick=quick)


def _take_samples(sampler: Sampler, arms: Arms, plan: Plan, samples: Samples, *, short_runs: bool = True) -> None:
    chance = sampler.random
    wanted: list[tuple[CacheState, int, int, int | None]] = [
        ("cold", plan.samples, plan.calls, None),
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


def _summary(truth: Truth, cache: CacheState, samples: list[Sample]) -> Timing:
    interval = statistics.speedup([samples])
    baseline, candidate = statistics.seconds_a_call(statistics.counted(samples))
    return Timing(
        shape=truth.label,
        cache=cache,
        speedup=interval,
        conclusion=statistics.conclude(interval),
        baseline_seconds=baseline,
        candidate_seconds=candidate,
        overhead_share=statistics.overhead_share(samples),
        drift=statistics.drift(samples),
        samples=tuple(samples),
    )
