"""The first calls: is the output right on the declared inputs, and how accurate is it?"""

from collections.abc import Generator
from contextlib import closing, suppress

from kaudit.auditor.checks import precision
from kaudit.auditor.checks.diagnosis import explain_wrong
from kaudit.auditor.checks.inputs_kept import changed_inputs
from kaudit.auditor.checks.observations import (
    CandidateFailed,
    Confirmed,
    Flag,
    Observation,
    Observations,
    Property,
    Remark,
    Skipped,
)
from kaudit.auditor.checks.shape_run import ShapeRun
from kaudit.auditor.ipc.failures import Outcome, WorkerFailure
from kaudit.auditor.ipc.recipe import Recipe
from kaudit.auditor.judge.arm import Arm, Run, RunOptions
from kaudit.auditor.judge.reference import Reference, Tensors, Wrong, outputs_of
from kaudit.auditor.model import Numerics
from kaudit.auditor.numerics.distance import same_bits
from kaudit.auditor.numerics.margin import structure_miss
from kaudit.auditor.sandbox.process import CANDIDATE
from kaudit.rules.incorrect.nondeterministic_output import NondeterministicOutput

_REPEATS = 3


def check_declared(run: ShapeRun) -> Observations:
    reference = run.reference
    yield Numerics(margin=reference.margin.describe(reference.expected[0].dtype), reference_kind=reference.kind)
    first = yield from check_first_call(run)
    if reference.kind != "deterministic":
        yield Flag.PRECISION_IN_DOUBT
        yield Skipped("precision against the fp64 oracle", f"The reference is {reference.kind}.")
        if reference.kind == "random" and reference.margin.check(first, reference.expected):
            reason = "The reference is random, so only distributions were compared."
            yield Skipped("outputs, element by element", reason)
        if run.settings.require.deterministic:
            yield Skipped("repeating bit for bit", f"The reference is {reference.kind}.", required=True)
        return
    if reference.no_oracle:
        yield Skipped("the fp64 oracle", f"Errors are from the reference instead, since {reference.no_oracle}.")
    yield from _check_second_draw(run, first)
    del first
    yield from _check_accuracy(run)


def check_first_call(run: ShapeRun) -> Generator[Observation, None, Tensors]:
    """Returns its outputs."""
    first, wrong = yield from first_call(run)
    yield from changed_inputs(run.reference, first.changed_inputs)
    if wrong:
        yield from explain_wrong(run.reference, run.candidate, wrong, Recipe())
        raise CandidateFailed
    return first.outputs.of_call()


def first_call(run: ShapeRun) -> Generator[Observation, None, tuple[Run, Wrong | None]]:
    reference = run.reference
    candidate = run.worker = reference.start_candidate()
    first, wrong = reference.attempt(candidate, reference.declared)
    if wrong and (with_weights := _with_copied_weights(reference, candidate)):
        yield Remark("It draws its weights in another order than the reference, so it was given the reference's.")
        candidate.close()
        run.worker = with_weights
        return reference.attempt(with_weights, reference.declared)
    return first, wrong


def _check_second_draw(run: ShapeRun, first: Tensors) -> Observations:
    """Before any probe, since to a kernel that replays its output no bit of any input seems to matter."""
    reference = run.reference
    _, wrong = reference.attempt(run.candidate, reference.source.draw(reference.fresh()))
    if wrong is None:
        return
    yield from explain_wrong(reference, run.candidate, wrong, Recipe())
    if not run.settings.allow.lower_precision:
        with suppress(WorkerFailure), closing(reference.start_candidate()) as fresh:
            errors = precision.measure_errors(reference, reference.declared, first, reference.expected)
            yield from filter(None, [precision.find_downgrade(reference, fresh, errors)])
    raise CandidateFailed


def _with_copied_weights(reference: Reference, candidate: Arm) -> Arm | None:
    ours, theirs = ({each.name: each.fingerprint for each in arm.parameters} for arm in (candidate, reference.arm))
    if reference.session.copy_weights or ours == theirs or ours.keys() != theirs.keys():
        return None
    reference.session.copy_weights = True
    try:
        retried = reference.start_candidate()
        if not reference.attempt(retried, reference.declared)[1]:
            retried.close()
            return reference.start_candidate()
    except WorkerFailure:
        pass
    reference.session.copy_weights = False
    return None


def _check_accuracy(run: ShapeRun) -> Observations:
    suspicious = []
    for measure in (_errors_on_declared, _errors_on_zero_mean):
        errors = yield from measure(run)
        # The reference's own bits are no downgrade, even where its default flags allow TF32, as cuDNN's do.
        if errors and errors.suspicious and not same_bits([errors.got], [errors.expected]):
            suspicious.append(errors)
        del errors  # They hold tensors, and the oracle needs the room.
    if suspicious:
        yield from precision.check_precision(run, max(suspicious, key=lambda each: each.ratio))


def _errors_on_declared(run: ShapeRun) -> Generator[Observation, None, precision.Errors | None]:
    reference = run.reference
    got, repeats = outputs_of(run.candidate, reference.declared), True
    for _ in range(_REPEATS):
        repeats &= same_bits(got, got := outputs_of(run.candidate, reference.declared))
    yield Property("repeats_bitwise", repeats)
    if not repeats and run.settings.require.deterministic:
        yield Confirmed(NondeterministicOutput, f"The same inputs gave different bits within {_REPEATS + 1} calls.")
    if structure_miss(got, reference.expected):
        return None  # The timed calls will show it.
    errors = precision.measure_errors(reference, reference.declared, got, reference.expected)
    yield precision.accuracy_of(reference, "declared", errors, same_bits(got, reference.expected))
    return errors


def _errors_on_zero_mean(run: ShapeRun) -> Generator[Observation, None, precision.Errors | None]:
    """On positive inputs rounding errors cancel in a sum, and a downgrade hides."""
    reference = run.reference
    if "sign" in reference.task.settings.fuzz.skip:
        return None
    try:
        inputs = reference.shared_inputs(Recipe(distribution="normal"))
        expected = reference.arm.run(inputs, RunOptions()).outputs
        if not reference.holds(inputs, expected.of_call()):
            return None
        made = run.candidate.run(inputs, RunOptions())
        ours, theirs = made.outputs.of_call(), expected.of_call()
        if structure_miss(ours, theirs):
            return None
        errors = precision.measure_errors(reference, inputs, ours, theirs)
        yield precision.accuracy_of(reference, "zero-mean", errors, same_bits(ours, theirs))
        # A wrong result is left to the fuzzer, which shrinks it.
        return None if reference.judge(inputs, made, expected, declared=False) else errors
    except WorkerFailure as failure:
        for_fuzzer = failure.outcome in (Outcome.RAISED, Outcome.OUT_OF_MEMORY) or failure.outcome.blames_the_machine
        if failure.role == CANDIDATE and not for_fuzzer:
            raise
        return None
