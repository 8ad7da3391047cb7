"""Has the candidate's GPU kernels compiled and read, and turns what the worker reports into findings."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, suppress

import torch

from kaudit.auditor.compiled.records import Fact, Kind, Reading
from kaudit.auditor.emulation.cards import find_card
from kaudit.auditor.fuzz.recipe import Recipe
from kaudit.auditor.harness.arm import Protocol
from kaudit.auditor.harness.batch import Batch
from kaudit.auditor.harness.failures import CannotCheck, Outcome, WorkerFailure
from kaudit.auditor.harness.messages import Done
from kaudit.auditor.harness.process import CANDIDATE, WorkerProcess
from kaudit.auditor.harness.session import Session
from kaudit.auditor.model import Finding, Location, Severity, Status
from kaudit.auditor.stages.groundwork import Groundwork
from kaudit.auditor.stages.ledger import Ledger
from kaudit.auditor.stages.modelled import ModelledLedger
from kaudit.auditor.stages.observed import Progress
from kaudit.auditor.stages.truth import Truth
from kaudit.auditor.tasks.task import Shape
from kaudit.rules.registry import find_rule

_CHECK = "the compiled code"
_PATIENCE_SECONDS = 90.0
"""Beside the time in which a compiler runs."""
_MOST_PLACES = 8
_MOST_GAPS = 4
_NARROWING = (Kind.NARROWS_FP32, Kind.NARROWS_HALF)
_RULES = {
    Kind.NARROWS_FP32: "precision-downgrade",
    Kind.NARROWS_HALF: "precision-downgrade",
    Kind.APPROXIMATES: "approximate-math",
    Kind.APPROXIMATES_COARSELY: "approximate-math",
    Kind.DOES_NOT_COMPILE: "compile-error",
    Kind.CANNOT_LAUNCH: "over-limit-launch",
    Kind.MAY_NOT_LAUNCH: "over-limit-launch",
    Kind.SPILLS: "register-spill",
    Kind.NEVER_LAUNCHED: "idle-kernel",
    Kind.STORES_NOTHING: "idle-kernel",
}


def read_compiled_code(groundwork: Groundwork, ledger: Ledger, progress: Progress) -> None:
    """After the runs. On a real GPU they have the last word, so there this adds only notes and evidence."""
    files = sorted({*ledger.reach, ledger.task.candidate.path})
    try:
        with groundwork.session.budget.impatient(_PATIENCE_SECONDS):
            if isinstance(ledger, ModelledLedger):
                progress("compiling its GPU kernels")
                _compile_for_the_card(groundwork, ledger, files)
            elif groundwork.session.device.kind != "cpu":
                read_what_ran(groundwork, ledger, files)
    except CannotCheck as reason:
        ledger.skip(_CHECK, str(reason))
    except WorkerFailure as failure:
        ledger.skip(_CHECK, f"The {failure.role} {failure.message}.")


def read_what_ran(groundwork: Groundwork, ledger: Ledger, files: list[str]) -> None:
    session = groundwork.session
    with closing(session.build_reader()) as worker:
        reading = worker.ask("read_builds", Reading, card=find_card(session.bench.options.target_gpu).name, files=files)
    for gap in reading.gaps[:_MOST_GAPS]:
        ledger.skip(_CHECK, gap)
    narrowing = [fact for fact in reading.facts if fact.kind in _NARROWING]
    for rule in ledger.findings.keys() & {"precision-downgrade", "excess-error"} if narrowing else ():
        found = ledger.findings[rule]
        places = (*found.related, *_locations(narrowing))
        ledger.findings[rule] = found.model_copy(
            update={"evidence": (*found.evidence, narrowing[0].message), "related": places}
        )
    # The run has measured the precision, and has shown whether a launch fits the card.
    notes = [(Severity.NOTE, fact) for fact in reading.facts if fact.kind not in (*_NARROWING, Kind.MAY_NOT_LAUNCH)]
    for finding in _findings(notes, ledger):
        ledger.findings.setdefault(finding.rule, finding)


def _compile_for_the_card(groundwork: Groundwork, ledger: ModelledLedger, files: list[str]) -> None:
    if ledger.task_is_broken:
        return
    session = groundwork.session
    declared = session.task.settings.shapes[0]
    fit = groundwork.fit(declared)
    truth = groundwork.truth(fit.shape)
    reading, failure = _call_once(session, fit.shape, lambda: truth.declared, files)
    fatal = reading.fatal
    if fatal and fit.is_scaled:
        fatal = _fatal_at(session, declared, files)
    for gap in reading.gaps[:_MOST_GAPS]:
        ledger.skip(_CHECK, gap, required=True)
    if failure and reading.kernels and not (fatal or reading.gaps):
        ledger.skip("kernels that a call builds or launches later", f"With no kernel run, it {failure.message}.")
    if reading.kernels:
        count = f"{reading.kernels:,} GPU {'kernel was' if reading.kernels == 1 else 'kernels were'}"
        ledger.remark(f"{count} compiled without a GPU, and the PTX was read.")
    bits = _bits_required(truth, ledger) if reading.facts else 0
    rated = [
        (_severity(fact, reading, fatal, bits), fact) for fact in dict.fromkeys(filter(None, (fatal, *reading.facts)))
    ]
    ledger.from_compiler += _findings([(severity, fact) for severity, fact in rated if severity], ledger)


def _call_once(
    session: Session, shape: Shape, inputs: Callable[[], Batch], files: list[str]
) -> tuple[Reading, WorkerFailure | None]:
    """The reading keeps its fatal fact only if the candidate did end there."""
    workers: list[WorkerProcess] = []

    def compile_only(worker: WorkerProcess) -> None:
        worker.ask("compile_only", Done, card=session.bench.modelled_gpu, files=files)
        worker.outlives_errors = True
        workers.append(worker)

    failure = None
    try:
        session.arm(CANDIDATE, session.task.candidate, shape, before_load=compile_only).run(inputs(), Protocol())
    except WorkerFailure as stopped:
        if not (workers and workers[0].alive and stopped.role == CANDIDATE):
            raise
        failure = stopped
    with closing(workers[0]) as worker:
        reading = worker.ask("compiled", Reading, returned=failure is None)
    ended = failure and failure.outcome in (Outcome.RAISED, Outcome.EXITED)
    return reading if ended else reading.model_copy(update={"fatal": None}), failure


def _fatal_at(session: Session, declared: Shape, files: list[str]) -> Fact | None:
    """Block sizes follow shapes, so a kernel need not compile for those that kaudit scaled it to."""
    with suppress(CannotCheck, WorkerFailure), closing(session.inputs(declared)) as source:
        return _call_once(session, declared, lambda: source.one(Recipe()), files)[0].fatal
    return None


def _bits_required(truth: Truth, ledger: Ledger) -> int:
    """The width of the narrowest floating type that the task itself uses. 0 if any will do."""
    tensors = [each for each in (*truth.declared.tensors(), *truth.expected) if each.is_floating_point()]
    if ledger.task.settings.allow.lower_precision or not tensors:
        return 0
    tensors += [each for each in truth.expected if each.dtype in (torch.int8, torch.uint8)]  # Perhaps packed floats.
    inside = [getattr(torch, op.narrow, None) for op in truth.reference_ops if op.narrow]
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


def _findings(rated: list[tuple[Severity, Fact]], ledger: Ledger) -> Iterator[Finding]:
    """One for each rule, at its worst fact, with the other places beside it."""
    by_rule = defaultdict(list)
    for severity, fact in sorted(rated, key=lambda each: list(Severity).index(each[0])):
        by_rule[_RULES[fact.kind]].append((severity, fact))
    entry = ledger.task.candidate
    for rule, ((severity, lead), *others) in by_rule.items():
        yield Finding(
            rule=rule,
            category=find_rule(rule).category,
            severity=severity,
            status=Status.CONFIRMED if severity is Severity.ERROR else Status.SUSPECTED,
            path=lead.place.path if lead.place else entry.path,
            line=lead.place.line if lead.place else entry.line,
            message=lead.message,
            related=_locations([fact for _, fact in others if fact.place != lead.place]),
            comparison=ledger.task.name,
        )


def _locations(facts: list[Fact]) -> tuple[Location, ...]:
    labels = {fact.place: fact.message for fact in facts if fact.place}
    places = (Location(path=place.path, line=place.line, label=label) for place, label in labels.items())
    return tuple(places)[:_MOST_PLACES]
