"""The first runs, from which the plan is made."""

import math

from kaudit.auditor.judge import statistics
from kaudit.auditor.judge.plan import (
    COSTLY_SAMPLE_SECONDS,
    Pace,
    Plan,
    hot_length,
    make_plan,
    pools_needed,
    run_length,
)
from kaudit.auditor.judge.reference import Reference
from kaudit.auditor.judge.sampler import Arms, Sampler
from kaudit.auditor.model import Sample

_RUNS, _QUICK_RUNS = 6, 4
_POOLS_IN_MEMORY = 24


def run_pilot(sampler: Sampler, arms: Arms, allowed_seconds: float) -> tuple[Plan, list[Sample]]:
    """Also gives the samples that may count: one in each order, if they are just what the plan would take."""
    reference, device = sampler.reference, sampler.reference.session.device
    context = reference.session.context
    quick, pool = context.options.quick, device.pool_bytes
    room = pool if quick else max(device.free_memory() // _POOLS_IN_MEMORY, pool)

    def length(pace: Pace) -> int:
        most = calls_in(reference, min(pool * pools_needed(pace, pool / reference.call_bytes), room))
        return run_length(pace, most, quick=quick)

    calls = sampler.sample(arms, 1, "hot", True, warm_up=True).calls
    samples, cost = [], math.inf
    for step in range(_QUICK_RUNS if quick else _RUNS):
        samples.append(sampler.sample(arms, calls, "cold", step % 2 == 0))
        if step == 0 and length(first := pace_of(samples)) > length(first.at_best):
            # One disturbance can ask for whole pools of calls, and the workers keep the memory of their longest run.
            samples.append(sampler.sample(arms, calls, "cold", False))
        pace, cost = pace_of(samples), min(cost, sampler.trusted_seconds / calls)
        calls = length(pace)
        # A disturbance makes a short call look long enough to be a run by itself.
        saw_calm = any(not each.telemetry.disturbance for each in samples)
        if calls == 1 and step > 0 and ((quick and saw_calm) or cost > COSTLY_SAMPLE_SECONDS):
            break
    times_hot = not (device.through_host or context.for_rewards)
    hot = hot_length(pace, calls, calls_in(reference, device.cache_bytes // 2) if times_hot else 0)
    calls = 1 if _would_keep_weights_hot(reference, pace) else calls
    plan = make_plan(calls, hot, cost * calls, allowed_seconds, quick=quick, for_rewards=context.for_rewards)
    # Always the first two, since a choice by their figures would bias the speedup.
    as_planned = all(each.calls == calls == 1 and not each.telemetry.disturbance for each in samples[:2])
    return plan, samples[:2] if as_planned else []


def calls_in(reference: Reference, size: int) -> int:
    return size // reference.call_bytes


def pace_of(samples: list[Sample]) -> Pace:
    """Noise only adds time, so the least counts: of the calls, and of the controls that are taken off them."""

    def a_call(sample: Sample) -> tuple[float, float]:
        # The control grows with the calls, though at most in proportion.
        control = min(each.control_seconds * max(sample.calls / each.calls, 1) for each in samples)
        return statistics.seconds_a_call([sample.model_copy(update={"control_seconds": control})])

    baseline, candidate = map(min, zip(*map(a_call, samples), strict=True))
    return Pace(baseline, candidate, min(each.control_seconds for each in samples))


def _would_keep_weights_hot(reference: Reference, pace: Pace) -> bool:
    """Only the judge can flush, and only between runs. So where weights would stay in the cache, a run is one call."""
    lone_call = max(pace.baseline, reference.weight_bytes / reference.session.device.nominal_rates.moved)
    return reference.has_cacheable_weights and lone_call > pace.control
