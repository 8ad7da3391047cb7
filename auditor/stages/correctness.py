"""The first calls: is the output right on the declared inputs, and how accurate is it?"""

from contextlib import closing, suppress

from kaudit.auditor.fuzz.recipe import Recipe
from kaudit.auditor.harness.arm import Arm, Protocol, Run
from kaudit.auditor.harness.failures import Outcome, WorkerFailure
from kaudit.auditor.harness.process import CANDIDATE
from kaudit.auditor.model import Numerics
from kaudit.auditor.numerics.distance import same_bits
from kaudit.auditor.numerics.margin import structure_miss
from kaudit.auditor.stages import precision
from kaudit.auditor.stages.conduct import check_inputs_kept
from kaudit.auditor.stages.diagnosis import report_wrong
from kaudit.auditor.stages.ledger import Ledger, Settled
from kaudit.auditor.stages.truth import Tensors, Truth, Wrong, outputs_of

_REPEATS = 3
_LEFT_TO_THE_FUZZER = (Outcome.RAISED, Outcome.LACKING, Outcome.OUT_OF_MEMORY)


def check_declared(truth: Truth, ledger: Ledger) -> Arm:
    """Returns the candidate's worker, for the next stage."""
    if ledger.numerics is None:
        ledger.numerics = Numerics(margin=truth.margin.describe(truth.expected[0].dtype), reference_kind=truth.kind)
    candidate, run = check_first_call(truth, ledger)
    if truth.kind != "deterministic":
        ledger.precision_cleared = False
        ledger.skip("precision against the fp64 oracle", f"The reference is {truth.kind}.")
        if truth.kind == "random" and truth.margin.check(run.outputs.of_call(), truth.expected):
            ledger.skip("outputs, element by element", "The reference is random, so only distributions were compared.")
        if truth.task.settings.require.deterministic:
            ledger.skip("repeating bit for bit", f"The reference is {truth.kind}.", required=True)
        return candidate
    if truth.no_oracle:
        ledger.skip("the fp64 oracle", f"Errors are from the reference instead, since {truth.no_oracle}.")
    _check_second_draw(truth, ledger, candidate, run.outputs.of_call())
    del run
    return _check_accuracy(truth, ledger, candidate)


def check_first_call(truth: Truth, ledger: Ledger) -> tuple[Arm, Run]:
    candidate, run, wrong = first_call(truth, ledger)
    check_inputs_kept(truth, ledger, run)
    if wrong:
        report_wrong(truth, ledger, candidate, wrong, Recipe())
        raise Settled
    return candidate, run


def first_call(truth: Truth, ledger: Ledger) -> tuple[Arm, Run, Wrong | None]:
    candidate = truth.start_candidate()
    run, wrong = truth.attempt(candidate, truth.declared)
    if wrong and (with_weights := _with_copied_weights(truth, candidate)):
        ledger.remark("It draws its weights in another order than the reference, so it was given the reference's.")
        candidate.close()
        candidate = with_weights
        run, wrong = truth.attempt(candidate, truth.declared)
    return candidate, run, wrong


def _check_second_draw(truth: Truth, ledger: Ledger, candidate: Arm, first: Tensors) -> None:
    """Before any probe, since to a kernel that replays its output no bit of any input seems to matter."""
    _, wrong = truth.attempt(candidate, truth.source.draw(truth.fresh()))
    if wrong is None:
        return
    report_wrong(truth, ledger, candidate, wrong, Recipe())
    if not truth.task.settings.allow.lower_precision:
        with suppress(WorkerFailure), closing(truth.start_candidate()) as fresh:
            errors = precision.measure_errors(truth, truth.declared, first, truth.expected)
            precision.confirm_downgrade(truth, ledger, fresh, errors)
    raise Settled


def _with_copied_weights(truth: Truth, candidate: Arm) -> Arm | None:
    ours, theirs = ({each.name: each.fingerprint for each in arm.parameters} for arm in (candidate, truth.reference))
    if truth.session.copy_weights or ours == theirs or ours.keys() != theirs.keys():
        return None
    truth.session.copy_weights = True
    try:
        retried = truth.start_candidate()
        if not truth.attempt(retried, truth.declared)[1]:
            retried.close()
            return truth.start_candidate()
    except WorkerFailure:
        pass
    truth.session.copy_weights = False
    return None


def _check_accuracy(truth: Truth, ledger: Ledger, candidate: Arm) -> Arm:
    """Returns a live worker, since a probe may end this one."""
    suspicious = []
    for measure in (_errors_on_declared, _errors_on_zero_mean):
        errors = measure(truth, ledger, candidate)
        # The reference's own bits are no downgrade, even where its default flags allow TF32, as cuDNN's do.
        if errors and errors.suspicious and not same_bits([errors.got], [errors.expected]):
            suspicious.append(errors)
        del errors  # They hold tensors, and the oracle needs the room.
    if suspicious:
        worst = max(suspicious, key=lambda each: each.ratio)
        candidate = precision.check_precision(truth, ledger, truth.restarted(candidate), worst)
    return truth.restarted(candidate)


def _errors_on_declared(truth: Truth, ledger: Ledger, candidate: Arm) -> precision.Errors | None:
    got = _check_repeats(truth, ledger, candidate)
    if structure_miss(got, truth.expected):
        return None  # The timed calls will show it.
    errors = precision.measure_errors(truth, truth.declared, got, truth.expected)
    precision.record_accuracy(truth, ledger, "declared", errors, same_bits(got, truth.expected))
    return errors


def _errors_on_zero_mean(truth: Truth, ledger: Ledger, candidate: Arm) -> precision.Errors | None:
    """On positive inputs rounding errors cancel in a sum, and a downgrade hides."""
    if "sign" in truth.task.settings.fuzz.skip:
        return None
    try:
        inputs = truth.source.one(truth.fresh(Recipe(distribution="normal")))
        expected = truth.reference.run(inputs, Protocol()).outputs
        if not truth.holds(inputs, expected.of_call()):
            return None
        run = candidate.run(inputs, Protocol())
        ours, theirs = run.outputs.of_call(), expected.of_call()
        if structure_miss(ours, theirs):
            return None
        errors = precision.measure_errors(truth, inputs, ours, theirs)
        precision.record_accuracy(truth, ledger, "zero-mean", errors, same_bits(ours, theirs))
        # A wrong result is left to the fuzzer, which shrinks it.
        return None if truth.judge(inputs, run, expected, declared=False) else errors
    except WorkerFailure as failure:
        if failure.role == CANDIDATE and failure.outcome not in _LEFT_TO_THE_FUZZER:
            raise
        return None


def _check_repeats(truth: Truth, ledger: Ledger, candidate: Arm) -> Tensors:
    """Returns an output for the declared inputs."""
    outputs, repeats = outputs_of(candidate, truth.declared), True
    for _ in range(_REPEATS):
        before, outputs = outputs, outputs_of(candidate, truth.declared)
        repeats &= same_bits(before, outputs)
    ledger.note_numerics(repeats_bitwise=repeats)
    if not repeats and truth.task.settings.require.deterministic:
        ledger.confirm("nondeterministic-output", f"The same inputs gave different bits within {_REPEATS + 1} calls.")
    return outputs
