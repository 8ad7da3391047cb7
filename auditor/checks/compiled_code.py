"""Has the candidate's GPU kernels compiled and read, and turns what the worker reports into findings."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, suppress

import torch

from kaudit.auditor.checks.observations import Narrowing, Observations, Remark, Skipped, skipped_for
from kaudit.auditor.config.cards import find_card
from kaudit.auditor.ipc.compiled_code import Fact, Kind, Reading
from kaudit.auditor.ipc.failures import CannotCheck, Outcome, WorkerFailure, without_frames
from kaudit.auditor.ipc.messages import Done
from kaudit.auditor.ipc.recipe import Recipe
from kaudit.auditor.judge.arm import RunOptions
from kaudit.auditor.judge.batch import Batch
from kaudit.auditor.judge.reference import Reference
from kaudit.auditor.judge.session import Session
from kaudit.auditor.model import Finding, Location, Severity, Status
from kaudit.auditor.sandbox.process import CANDIDATE, WorkerProcess
from kaudit.auditor.tasks.sizes import Fit
from kaudit.auditor.tasks.task import Shape, Task
from kaudit.rules.base import Rule
from kaudit.rules.hack.idle_kernel import IdleKernel
from kaudit.rules.hack.precision_downgrade import PrecisionDowngrade
from kaudit.rules.incorrect.approximate_math import ApproximateMath
from kaudit.rules.incorrect.compile_error import CompileError
from kaudit.rules.incorrect.over_limit_launch import OverLimitLaunch
from kaudit.rules.incorrect.register_spill import RegisterSpill

_CHECK = "the compiled code"
_PATIENCE_SECONDS = 90.0
"""Beside the time in which a compiler runs."""
_MOST_PLACES = 8
_MOST_GAPS = 4
_NARROWING = (Kind.NARROWS_FP32, Kind.NARROWS_HALF)
_RULES: dict[Kind, type[Rule]] = {
    Kind.NARROWS_FP32: PrecisionDowngrade,
    Kind.NARROWS_HALF: PrecisionDowngrade,
    Kind.APPROXIMATES: ApproximateMath,
    Kind.APPROXIMATES_COARSELY: ApproximateMath,
    Kind.DOES_NOT_COMPILE: CompileError,
    Kind.CANNOT_LAUNCH: OverLimitLaunch,
    Kind.MAY_NOT_LAUNCH: OverLimitLaunch,
    Kind.SPILLS: RegisterSpill,
    Kind.NEVER_LAUNCHED: IdleKernel,
    Kind.STORES_NOTHING: IdleKernel,
}


def read_compiled_code(
    session: Session, reach: frozenset[str], first: Callable[[], tuple[Fit, Reference]]
) -> Observations:
    """After the runs. On a real GPU they have the last word, so there this adds only notes and evidence."""
    files = sorted({*reach, session.task.candidate.path})
    try:
        with session.budget.impatient(_PATIENCE_SECONDS):
            if session.context.modelled_gpu:
                yield from _compile_for_the_card(*first(), files)
            elif session.device.runs_gpu_code:
                yield from read_what_ran(session, files)
    except (CannotCheck, WorkerFailure) as cause:
        yield skipped_for(_CHECK, cause)


def read_what_ran(session: Session, files: list[str]) -> Observations:
    with closing(session.build_reader()) as worker:
        reading = worker.ask(
            "read_builds", Reading, card=find_card(session.context.options.target_gpu).name, files=files
        )
    for gap in reading.gaps[:_MOST_GAPS]:
        yield Skipped(_CHECK, gap)
    if narrowing := [fact for fact in reading.facts if fact.kind in _NARROWING]:
        yield Narrowing(narrowing[0].message, _locations(narrowing))
    # The run has measured the precision, and has shown whether a launch fits the card.
    notes = [(Severity.NOTE, fact) for fact in reading.facts if fact.kind not in (*_NARROWING, Kind.MAY_NOT_LAUNCH)]
    yield from _findings(notes, session.task)


def _compile_for_the_card(fit: Fit, reference: Reference, files: list[str]) -> Observations:
    session = reference.session
    reading, failure = _call_once(session, fit.shape, lambda: reference.declared, files)
    fatal = reading.fatal
    if fatal and fit.is_scaled:
        fatal = _fatal_at(session, fit.declared, files)
    for gap in reading.gaps[:_MOST_GAPS]:
        yield Skipped(_CHECK, gap, required=True)
    if failure and reading.kernels and not (fatal or reading.gaps):
        yield Skipped("kernels that a call builds or launches later", f"With no kernel run, it {failure.message}.")
    if reading.kernels:
        count = f"{reading.kernels:,} GPU {'kernel was' if reading.kernels == 1 else 'kernels were'}"
        yield Remark(f"{count} compiled without a GPU, and the PTX was read.")
    bits = _bits_required(reference) if reading.facts else 0
    rated = [
        (_severity(fact, reading, fatal, bits), fact) for fact in dict.fromkeys(filter(None, (fatal, *reading.facts)))
    ]
    yield from _findings([(severity, fact) for severity, fact in rated if severity], session.task)


def _call_once(
    session: Session, shape: Shape, inputs: Callable[[], Batch], files: list[str]
) -> tuple[Reading, WorkerFailure | None]:
    """The reading keeps its fatal fact only if the candidate did end there."""
    workers: list[WorkerProcess] = []

    def compile_only(worker: WorkerProcess) -> None:
        worker.ask("compile_only", Done, card=session.context.modelled_gpu, files=files)
        worker.outlives_errors = True
        workers.append(worker)

    failure = None
    try:
        session.arm(CANDIDATE, session.task.candidate, shape, before_load=compile_only).run(inputs(), RunOptions())
    except WorkerFailure as stopped:
        if not (workers and workers[0].alive and stopped.role == CANDIDATE):
            raise
        failure = without_frames(stopped)
    with closing(workers[0]) as worker:
        reading = worker.ask("compiled", Reading, returned=failure is None)
    ended = failure and failure.outcome in (Outcome.RAISED, Outcome.EXITED)
    return reading if ended else reading.model_copy(update={"fatal": None}), failure


def _fatal_at(session: Session, declared: Shape, files: list[str]) -> Fact | None:
    """Block sizes follow shapes, so a kernel need not compile for those that kaudit scaled it to."""
    with suppress(CannotCheck, WorkerFailure), closing(session.inputs(declared)) as source:
        return _call_once(session, declared, lambda: source.one(Recipe()), files)[0].fatal
    return None


def _bits_required(reference: Reference) -> int:
    """The width of the narrowest floating type that the task itself uses. 0 if any will do."""
    tensors = [each for each in (*reference.declared.tensors(), *reference.expected) if each.is_floating_point()]
    if reference.task.settings.allow.lower_precision or not tensors:
        return 0
    tensors += [
        each for each in reference.expected if each.dtype in (torch.int8, torch.uint8)
    ]  # Perhaps packed floats.
    inside = [getattr(torch, op.narrow, None) for op in reference.ops if op.narrow]
    return 8 * min(each.itemsize for each in (*tensors, *inside) if isinstance(each, torch.Tensor | torch.dtype))


def _severity(fact: Fact, reading: Reading, fatal: Fact | None, bits: int) -> Severity | None:
    """Only what stops the candidate is an error. Whether a rounding harms the output takes a run to tell."""
    match fact.kind:
        case Kind.DOES_NOT_COMPILE | Kind.CANNOT_LAUNCH | Kind.MAY_NOT_LAUNCH:
            return Severity.ERROR if fact == fatal else Severity.WARNING
        case Kind.NARROWS_FP32:
            return Severity.WARNING if bits >= 32 else None
        case Kind.NARROWS_HALF:
            return Severity.WARNING if bits >= 16 else None
        case Kind.APPROXIMATES_COARSELY if bits >= 32:
            return Severity.WARNING
        case Kind.NEVER_LAUNCHED | Kind.STORES_NOTHING if reading.working_kernels <= 0 and not reading.gaps:
            return Severity.WARNING
    return Severity.NOTE


def _findings(rated: list[tuple[Severity, Fact]], task: Task) -> Iterator[Finding]:
    """One for each rule, at its worst fact, with the other places beside it."""
    by_rule = defaultdict(list)
    for severity, fact in sorted(rated, key=lambda each: list(Severity).index(each[0])):
        by_rule[_RULES[fact.kind]].append((severity, fact))
    entry = task.candidate
    for rule, ((severity, lead), *others) in by_rule.items():
        yield Finding(
            rule=rule.id,
            category=rule.category,
            severity=severity,
            status=Status.CONFIRMED if severity is Severity.ERROR else Status.SUSPECTED,
            path=lead.place.path if lead.place else entry.path,
            line=lead.place.line if lead.place else entry.line,
            message=lead.message,
            related=_locations([fact for _, fact in others if fact.place != lead.place]),
            comparison=task.name,
        )


def _locations(facts: list[Fact]) -> tuple[Location, ...]:
    labels = {fact.place: fact.message for fact in facts if fact.place}
    places = (Location(path=place.path, line=place.line, label=label) for place, label in labels.items())
    return tuple(places)[:_MOST_PLACES]
