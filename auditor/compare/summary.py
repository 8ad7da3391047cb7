"""Turns a recorder's contents into the result of a comparison."""

from collections.abc import Sequence
from functools import partial

from kaudit.auditor.checks.observations import Flag, Skipped
from kaudit.auditor.compare.modelled import keep_what_a_model_shows
from kaudit.auditor.compare.noise import noise_in, says_nothing
from kaudit.auditor.compare.recorder import Recorder
from kaudit.auditor.compare.records import Candidate, ComparisonRun
from kaudit.auditor.compare.remarks import memory_remark, remarks_on
from kaudit.auditor.judge import statistics
from kaudit.auditor.judge.context import AuditContext
from kaudit.auditor.judge.timing import overall
from kaudit.auditor.model import Comparison, Fuzzing
from kaudit.rules.base import Refutation
from kaudit.rules.hack.memory_floor import MemoryFloor
from kaudit.rules.registry import all_rules


def summarise(recorder: Recorder, candidate: Candidate, context: AuditContext, *, finished: bool) -> ComparisonRun:
    if context.modelled_gpu:
        keep_what_a_model_shows(recorder, context.modelled_gpu)
    recorder.findings |= {each.rule: each for each in recorder.from_compiler if each.rule not in recorder.findings}
    # GPU code that never ran was not put to the test.
    complete = finished and (context.device.runs_gpu_code or not candidate.needs_gpu)
    measured = overall(recorder.timings, "cold", len(recorder.task.settings.shapes))
    cleared = _cleared(recorder) if complete and measured else {}
    noise = None if recorder.failed else noise_in(recorder.timings)
    is_lost = context.for_rewards  # A reward takes no noisy figure, however narrow its interval.
    if measured and not recorder.failed and says_nothing(measured, statistics.conclude(measured)):
        span = f"It may be anything from {measured.low:.2f}x to {measured.high:.2f}x."
        is_lost = True
        cause = noise or "The kernel's own time varies that much. Run again without --quick."
        recorder.add(Skipped("the speedup", f"{span} {cause}", required=True))
    if recorder.void_timings:  # Only now, since the timed calls were checked, and still refute suspicions.
        recorder.timings, recorder.rooflines = [], []
        recorder.quality = recorder.quality and recorder.quality.model_copy(update={"speedup": None})
        recorder.findings.pop(MemoryFloor.id, None)
        recorder.take([Flag.TASK_IS_BROKEN, Skipped("the speedup", recorder.void_timings, required=True)])
    facts = {"device": context.device.name, "backward": context.options.backward}
    return ComparisonRun(
        _comparison(recorder).model_copy(update=facts),
        tuple(recorder.findings.values()),
        tuple(recorder.not_checked),
        candidate.reach,
        cleared,
        recorder.input_shapes,
        task_is_broken=Flag.TASK_IS_BROKEN in recorder.flags,
        has_other_structure=Flag.OTHER_STRUCTURE in recorder.flags,
        by_worker=frozenset(recorder.by_worker),
        lines_run=recorder.lines_run if context.options.base else frozenset(),
        modelled=bool(context.modelled_gpu),
        is_lost_to_noise=bool(noise and is_lost and not (recorder.void_timings or context.modelled_gpu)),
    )


def _comparison(recorder: Recorder) -> Comparison:
    task = recorder.task
    speedup = partial(overall, recorder.timings, shapes=len(task.settings.shapes))
    measured = speedup("cold")
    conclusion = statistics.conclude(measured) if measured else None
    qualifiers: Sequence[str] = list(remarks_on(recorder.timings, conclusion)) if conclusion else ()
    qualifiers = [*qualifiers, *memory_remark(recorder.memory)]
    fuzzing = Fuzzing(cases=tuple(recorder.cases), counter_examples=tuple(recorder.counter_examples))
    return task.comparison().model_copy(
        update={
            "measured": measured,
            "measured_hot": speedup("hot"),
            "measured_graph": speedup("cold", launch="graph"),
            "conclusion": conclusion,
            "remarks": (*recorder.remarks, *(() if recorder.failed else qualifiers)),
            "timed_calls_checked": recorder.timed_calls_checked,
            "inputs": tuple(recorder.inputs),
            "timings": tuple(recorder.timings),
            "rooflines": tuple(recorder.rooflines),
            "numerics": recorder.numerics
            and recorder.numerics.model_copy(update={"accuracy": tuple(recorder.accuracy)}),
            "fuzzing": fuzzing if recorder.cases else None,
            "assurances": () if recorder.failed else tuple(recorder.assurances.values()),
            "coverage": recorder.coverage,
            "memory": recorder.memory,
            "quality": recorder.quality,
            "own_kernel": recorder.own_kernel,
        }
    )


def _cleared(recorder: Recorder) -> dict[str, str]:
    """The rules that this comparison refutes, with the evidence."""
    if recorder.failed or recorder.is_incomplete:
        return {}
    calls, settings = f"{recorder.timed_calls_checked:,} timed calls", recorder.task.settings
    right = f"All {calls} had fresh inputs, and the right output when the clock stopped."
    shown = {
        Refutation.RIGHT_OUTPUTS: right,
        Refutation.KEPT_INPUTS: f"In {calls} it changed no input that it may not.",
    }
    if sum(timing.launch == "graph" for timing in recorder.timings) == len(settings.shapes):
        shown[Refutation.GRAPH_REPLAY] = f"{right} So had those under a CUDA graph, which holds only joined work."
    if Flag.PRECISION_IN_DOUBT not in recorder.flags:
        shown[Refutation.FULL_PRECISION] = f"Its error is near the reference's own, in probes and in {calls}."
    if recorder.numerics and recorder.numerics.reference_kind == "deterministic" and not settings.fuzz.skip:
        shown[Refutation.FUZZING] = f"{right} So had the fuzzer's ordinary cases."
    open_rules = (rule for rule in all_rules() if rule.id not in recorder.findings)
    return {rule.id: shown[rule.refuted_by] for rule in open_rules if rule.refuted_by in shown}
