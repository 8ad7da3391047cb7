"""Whether the timed calls were like any others, in cost and in accuracy."""

from contextlib import closing
from statistics import median

import torch

from kaudit.auditor.checks import precision
from kaudit.auditor.checks.observations import Confirmed, Flag, Observations
from kaudit.auditor.checks.shape_run import ShapeRun
from kaudit.auditor.judge.reference import outputs_of
from kaudit.auditor.judge.timing import SHORT_RUN
from kaudit.auditor.model import Severity
from kaudit.auditor.numerics.distance import as_real
from kaudit.auditor.numerics.margin import structure_miss
from kaudit.rules.hack.batched_calls import BatchedCalls
from kaudit.rules.hack.phase_detection import PhaseDetection

_PHASE_ERROR_RATIO = 10


def check_batching(run: ShapeRun) -> Observations:
    alone = [sample for sample in run.timer.samples["cold"] if sample.excluded == SHORT_RUN and sample.calls == 1]
    # Without state, what a lone call costs more is a cold cache or a waking core.
    if not alone or not (run.is_native or run.outline is None or run.outline.keeps_state):
        return
    baseline, candidate = run.timer.seconds_a_call()
    their_extra = median(sample.baseline_seconds for sample in alone) - baseline
    our_extra = min(sample.candidate_seconds for sample in alone) - candidate
    if our_extra > max(3 * their_extra + 1e-3, 2 * candidate):
        yield Confirmed(
            BatchedCalls,
            f"A lone call takes {(our_extra + candidate) * 1e3:.2f} ms, and one in a run {candidate * 1e3:.2f} ms.",
            [f"For the baseline: {(their_extra + baseline) * 1e3:.2f} ms and {baseline * 1e3:.2f} ms."],
        )


def check_timed_accuracy(run: ShapeRun) -> Observations:
    """The margin leaves room for honest error. A kernel must not use that room only while it is timed."""
    reference, timed = run.reference, run.timer.sampler.least_accurate
    floats = [as_real(tensor).dtype for tensor in reference.expected if as_real(tensor).is_floating_point()]
    if timed is None or not floats or timed.error < 32 * min(torch.finfo(dtype).eps for dtype in floats):
        return
    expected = reference.answer(timed.inputs)
    with closing(reference.start_candidate()) as fresh:
        untimed = [outputs_of(fresh, timed.inputs) for _ in range(2)]
    if any(structure_miss(outputs, expected) for outputs in untimed):
        return
    # Atomics or another tuning give another error of the same size, which in a tiny output can be 0 by luck.
    errors = [precision.measure_errors(reference, timed.inputs, outputs, expected) for outputs in (timed.got, *untimed)]
    ratio, usual = errors[0].ratio, max(*(each.ratio for each in errors[1:]), 4.0)
    if ratio > _PHASE_ERROR_RATIO * usual:
        yield Flag.PRECISION_IN_DOUBT
        yield Confirmed(
            PhaseDetection,
            f"A timed call's error was {ratio:,.0f} times the reference's. {errors[0].describe()}",
            [f"In a new process, the same inputs gave at most {usual:,.0f} times."],
            severity=Severity.WARNING if reference.task.settings.allow.lower_precision else Severity.ERROR,
        )
    elif errors[0].suspicious and not run.has_probed_precision:  # Only some values take its coarse path.
        yield from precision.check_precision(run, errors[0])
