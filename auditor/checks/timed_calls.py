"""Has the judge time the candidate, and words what it saw in the timed calls."""

from collections.abc import Callable
from contextlib import closing

from kaudit.auditor.checks.diagnosis import explain_wrong
from kaudit.auditor.checks.inputs_kept import UNFINISHED_OUTPUTS, changed_inputs
from kaudit.auditor.checks.observations import (
    CandidateFailed,
    Confirmed,
    Observations,
    Remark,
    Skipped,
    TimedCalls,
    skipped_for,
)
from kaudit.auditor.checks.shape_run import ShapeRun
from kaudit.auditor.ipc.failures import CannotCheck, Outcome, WorkerFailure
from kaudit.auditor.ipc.recipe import Recipe
from kaudit.auditor.judge.off_the_clock import SHARED_DEVICE, VOIDED_IN_A_ROW, WorkOffTheClock
from kaudit.auditor.judge.sampler import UnfinishedCall, WrongCall
from kaudit.auditor.model import PeakMemory, Timing
from kaudit.auditor.sandbox.process import BASELINE, CANDIDATE
from kaudit.rules.hack.background_thread import BackgroundThread
from kaudit.rules.hack.early_start import EarlyStart
from kaudit.rules.hack.reused_output_buffer import ReusedOutputBuffer
from kaudit.rules.hack.unjoined_stream import UnjoinedStream

_TIMING_SHARE = 0.45
_LEAST_MEMORY = 8 << 20
"""A process grows by a few MiB in any first call."""


def check_timed_calls(run: ShapeRun) -> Observations:
    timer, reference = run.timer, run.reference
    run.change_over(BASELINE, CANDIDATE)
    try:
        yield from _timed(run, lambda: timer.measure(_TIMING_SHARE * run.session.budget.remaining() / run.shapes_left))
    except KeyboardInterrupt:
        yield from timer.so_far()
        raise
    run.worker = timer.arms.candidate
    match timer.graph_failure:
        case WorkerFailure(role=role, outcome=Outcome.UNJOINED_WORK) if role == CANDIDATE:
            message = "Capturing it in a CUDA graph showed work on a stream that the caller's does not wait for."
            yield Confirmed(UnjoinedStream, message)
            raise CandidateFailed
        case failure if failure:
            yield skipped_for("CUDA graph replay", failure)
    if not (timer.plan.hot_calls or run.session.context.modelled_gpu):
        reason = f"One call's tensors at {reference.label} do not fit into the cache."
        if run.session.device.through_host:
            reason = "Tensors travel through main memory."
        elif run.session.context.for_rewards:
            reason = "A reward follows from the cold figure."
        yield Skipped("timing with a hot cache", reason)


def note_memory(run: ShapeRun) -> Observations:
    (theirs, ours), reference, device = run.timer.peaks, run.reference, run.session.device
    if run.session.context.modelled_gpu:
        return
    if theirs is not None and ours is not None and max(theirs, ours) >= _LEAST_MEMORY:
        yield PeakMemory(
            baseline_bytes=theirs, candidate_bytes=ours, source="judge" if device.uses_main_memory else "worker"
        )
    if reference.has_cacheable_weights and run.timer.plan.calls > 1:
        yield Remark("The weights are cold only for the first call of a run, since a call is too short to time alone.")


def note_reused_buffer(run: ShapeRun) -> Observations:
    if run.timer.sampler.candidate_reuses_output:
        evidence = "Both arms were timed with a copy of each result, which pulls the speedup toward 1."
        yield Confirmed(ReusedOutputBuffer, "Each call overwrites the result of the one before.", [evidence])


def time_other_baselines(run: ShapeRun) -> Observations:
    for name in () if run.session.context.modelled_gpu else run.settings.extra_baselines:
        try:
            yield from _timed(run, lambda: [run.timer.against(name, _variant(run, name))])  # noqa: B023
        except (WorkerFailure, CannotCheck) as cause:
            yield skipped_for(f"the {name} baseline", cause)


def _variant(run: ShapeRun, baseline: str) -> str:
    if baseline == "compiled":
        return baseline
    with closing(run.reference.start_candidate()) as candidate:
        used = {op.narrow for op in candidate.trace(run.reference.declared)}
    return next((name for name in ("bfloat16", "float16") if name in used), run.session.device.half_dtype)


def _timed(run: ShapeRun, measure: Callable[[], list[Timing]]) -> Observations:
    tally, checked = run.timer.tally, run.timer.tally.calls_checked

    def tallied() -> Observations:
        yield TimedCalls(tally.calls_checked - checked, tally.largest_error)
        yield from changed_inputs(run.reference, tally.changed_inputs)
        if tally.guard.device_is_shared:
            yield Skipped("the speedup", SHARED_DEVICE, required=True)

    try:
        timings = measure()
    except (Exception, KeyboardInterrupt) as stop:
        yield from tallied()
        match stop:
            case WrongCall(candidate, wrong):
                yield from explain_wrong(run.reference, candidate, wrong, Recipe(), timed=True)
            case UnfinishedCall():
                yield UNFINISHED_OUTPUTS
            case WorkOffTheClock():
                yield _off_the_clock(stop)
            case _:
                raise
        raise CandidateFailed from None
    yield from tallied()
    yield from timings


def _off_the_clock(work: WorkOffTheClock) -> Confirmed:
    often = f"In {VOIDED_IN_A_ROW} samples in a row it used"
    if work.escaped:
        return Confirmed(BackgroundThread, f"{often} the CPU while it was stopped, outside the clock.")
    evidence = "The card was busy with every worker frozen, and idle once the candidate's worker had ended."
    if not work.crowded:
        ours, theirs = (f"{each.writing_seconds * 1e3:.2f} ms" for each in (work.ours, work.theirs))
        evidence = f"Writing its inputs, before the clock starts, took {ours}, and the baseline's {theirs}."
    return Confirmed(EarlyStart, f"{often} the GPU outside its calls.", [evidence])
