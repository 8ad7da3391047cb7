"""Times one shape: a discarded pilot, then fresh pairs of workers in balanced order."""

import math
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from typing import Any

from kaudit.auditor.harness import statistics
from kaudit.auditor.harness.arm import Arm
from kaudit.auditor.harness.failures import CannotCheck, WorkerFailure
from kaudit.auditor.harness.plan import (
    COSTLY_SAMPLE_SECONDS,
    LONGER_RUN_POOLS,
    Plan,
    make_plan,
    needs_longer_runs,
    run_length,
)
from kaudit.auditor.harness.process import CANDIDATE
from kaudit.auditor.model import CacheState, Sample, Telemetry, Timing
from kaudit.auditor.stages.ledger import Ledger, Settled
from kaudit.auditor.stages.sampler import Arms, Sampler
from kaudit.auditor.stages.timed_calls import SHORT_RUN, check_batching, check_timed_accuracy
from kaudit.auditor.stages.truth import Truth

_PILOT_RUNS, _QUICK_PILOT_RUNS = 6, 4
_POOLS_IN_MEMORY = 24
_RETAKES = 2
_SIDE_PAIRS = 3
_ONLY_TO_CHECK = Plan(pairs=2, samples=1, calls=2, hot_calls=0, costly=True)
"""On a modelled GPU, whose times are thrown away."""


def time_shape(truth: Truth, ledger: Ledger, allowed_seconds: float, afterwards: Callable[[Arm, Plan], None]) -> Plan:
    """`afterwards` gets the last candidate worker, so that one that changes its ways after many calls is seen."""
    sampler = Sampler(truth, ledger)
    modelled = truth.session.bench.modelled_gpu is not None
    plan, overheads = (_ONLY_TO_CHECK, {"cold": 0.0}) if modelled else _pilot(sampler, allowed_seconds)
    samples: dict[CacheState, list[Sample]] = {"cold": [], "hot": []}
    for number in range(plan.pairs + plan.spare_pairs):
        with sampler.arms(number) as arms:
            _take_samples(sampler, arms, plan, samples)
            if _wants_more(plan, number + 1, samples["cold"]):
                continue
            ledger.timings += [
                _summary(truth, cache, taken, overheads[cache]) for cache, taken in samples.items() if taken
            ]
            check_batching(ledger, samples["cold"])
            if truth.kind == "deterministic":
                check_timed_accuracy(sampler, ledger)
            afterwards(arms.candidate, plan)
            break
    ledger.input_shapes.append(tuple(tensor.shape for tensor in truth.declared.layout.tensors))
    if not plan.hot_calls:
        ledger.skip("timing with a hot cache", f"One call's tensors at {truth.label} do not fit into the cache.")
    if sampler.candidate_reuses_output and not ledger.failed:
        ledger.confirm(
            "reused-output-buffer",
            "Each call overwrites the result of the one before.",
            "Both arms were timed with a copy of each result, which pulls the speedup toward 1.",
        )
    return plan


def _wants_more(plan: Plan, pairs: int, samples: list[Sample]) -> bool:
    if pairs < plan.pairs:
        return True
    # A neighbour that the device reports throughout will not go away. One that it cannot see comes in bursts.
    lasting = 2 * sum(_disturbance(sample.telemetry) is not None for sample in samples) > len(samples)
    return pairs < plan.pairs + plan.spare_pairs and not lasting and statistics.calm_pairs(samples) < plan.pairs - 1


def time_other_baselines(truth: Truth, ledger: Ledger, plan: Plan) -> None:
    """Side figures. None of them can change the validated speedup."""
    on_gpu = truth.session.device.kind != "cpu"
    if truth.session.bench.modelled_gpu:
        return
    sides: list[tuple[str, Sampler, dict[str, Any]]] = [
        (f"the {name} baseline", Sampler(truth, ledger, _variant(truth, name, on_gpu)), {"against": name})
        for name in truth.task.settings.extra_baselines
    ]
    if on_gpu:
        sides.append(("CUDA graph replay", Sampler(truth, ledger, launch="graph"), {"launch": "graph"}))
    for check, sampler, labels in sides:
        samples: dict[CacheState, list[Sample]] = {"cold": [], "hot": []}
        overhead = 0.0
        try:
            for number in range(_SIDE_PAIRS):
                with sampler.arms(number) as arms:
                    sampler.sample(arms, 1, "cold", True, warm_up=True)
                    _take_samples(sampler, arms, replace(plan, hot_calls=0), samples)
                    overhead = sampler.overhead(arms, plan.calls, "cold") / plan.calls
        except WorkerFailure as failure:
            if failure.role == CANDIDATE and "unjoined work" in failure.message:
                message = "Capturing it in a CUDA graph showed work on a stream that the caller's does not wait for."
                ledger.confirm("unjoined-stream", message)
                raise Settled from None
            ledger.skip(check, f"The {failure.role} {failure.message}.")
        except CannotCheck as reason:
            ledger.skip(check, str(reason))
        else:
            ledger.timings.append(_summary(truth, "cold", samples["cold"], overhead).model_copy(update=labels))


def _variant(truth: Truth, baseline: str, on_gpu: bool) -> str:
    if baseline == "compiled":
        return baseline
    with closing(truth.start_candidate()) as candidate:
        used = {op.narrow for op in candidate.trace(truth.declared)}
    return next((name for name in ("bfloat16", "float16") if name in used), "float16" if on_gpu else "bfloat16")


def _pilot(sampler: Sampler, allowed_seconds: float) -> tuple[Plan, dict[CacheState, float]]:
    """The plan, and the harness's own seconds for each call."""
    truth, device = sampler.truth, sampler.truth.session.device
    call_bytes = truth.declared.layout.size + truth.output_bytes
    quick, pool = truth.session.bench.options.quick, device.pool_bytes
    wide_pool = max(min(LONGER_RUN_POOLS * pool, device.free_memory() // _POOLS_IN_MEMORY), pool)
    with sampler.arms(-1) as arms:
        calls = sampler.sample(arms, 1, "cold", True, warm_up=True).calls
        baseline = candidate = cost = math.inf
        # A first estimate is mostly the cost of waking the worker. Noise only adds time, so the least counts.
        for step in range(_QUICK_PILOT_RUNS if quick else _PILOT_RUNS):
            sample = sampler.sample(arms, calls, "cold", step % 2 == 0)
            baseline = min(baseline, sample.baseline_seconds / calls)
            candidate = min(candidate, sample.candidate_seconds / calls)
            cost = min(cost, sampler.trusted_seconds / calls)
            longer = needs_longer_runs(baseline, candidate)
            most = (wide_pool if longer and not quick else pool) // call_bytes
            calls = run_length(baseline, candidate, most, longer=longer, quick=quick)
            if calls == 1 and step > 0 and cost > COSTLY_SAMPLE_SECONDS:
                break
        plan = make_plan(calls, device.cache_bytes // 2 // call_bytes, cost * calls, allowed_seconds, quick=quick)
        lengths: dict[CacheState, int] = {"cold": plan.calls, "hot": plan.hot_calls}
        return plan, {cache: sampler.overhead(arms, n, cache) / n for cache, n in lengths.items() if n}


def _take_samples(sampler: Sampler, arms: Arms, plan: Plan, samples: dict[CacheState, list[Sample]]) -> None:
    chance = sampler.random
    sampler.sample(arms, plan.calls, "cold", chance.random() < 0.5, warm_up=True)
    wanted: list[tuple[CacheState, int, int]] = [
        ("cold", plan.samples, plan.calls),
        ("hot", plan.hot_samples, plan.hot_calls),
    ]
    for cache, count, calls in wanted:
        orders = [(index % 2 == 0, chance.randint(calls - calls // 4, calls), None) for index in range(count)]
        short = {1, max(calls // 8, 1)} if cache == "cold" and calls >= 4 else ()
        runs = [*orders, *((chance.random() < 0.5, length, SHORT_RUN) for length in short)]
        chance.shuffle(runs)
        retakes = 0 if plan is _ONLY_TO_CHECK else _RETAKES
        for baseline_first, length, excluded in runs:
            sample = sampler.sample(arms, length, cache, baseline_first)
            # Only the device's word counts here. Retaking by the figure itself would bias it.
            while retakes and not excluded and (cause := _disturbance(sample.telemetry)):
                retakes -= 1
                samples[cache].append(sample.model_copy(update={"excluded": f"retaken: {cause}"}))
                sample = sampler.sample(arms, length, cache, baseline_first)
            samples[cache].append(sample.model_copy(update={"excluded": excluded}))


def _disturbance(telemetry: Telemetry) -> str | None:
    if telemetry.throttle_reasons:
        return f"throttled ({', '.join(telemetry.throttle_reasons)})"
    return "another process was using the device" if telemetry.other_processes else None


def _summary(truth: Truth, cache: CacheState, samples: list[Sample], overhead: float) -> Timing:
    interval = statistics.speedup([samples])
    baseline, candidate = statistics.seconds_a_call(statistics.counted(samples))
    share = min(overhead / min(baseline, candidate), 1.0)
    return Timing(
        shape=truth.label,
        cache=cache,
        speedup=interval,
        conclusion=statistics.conclude(interval, share),
        baseline_seconds=baseline,
        candidate_seconds=candidate,
        overhead_share=share,
        drift=statistics.drift(samples),
        samples=tuple(samples),
    )
