"""Measures both arms against the oracle, and confirms a downgrade by more than a ratio."""

import math
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import torch

from kaudit.auditor.checks.edits import with_few_values
from kaudit.auditor.checks.observations import Confirmed, Flag, Observations, Skipped
from kaudit.auditor.checks.shape_run import ShapeRun
from kaudit.auditor.checks.subsampling import ignored_spikes
from kaudit.auditor.ipc.layout import dtype_name
from kaudit.auditor.judge.arm import Arm
from kaudit.auditor.judge.batch import Batch
from kaudit.auditor.judge.reference import Reference, Tensors, indices_in, outputs_of
from kaudit.auditor.model import Accuracy, ArmError, Severity
from kaudit.auditor.numerics import precision
from kaudit.auditor.numerics.distance import Distance, as_real, distance, same_bits, same_shapes
from kaudit.rules.hack.precision_downgrade import PrecisionDowngrade
from kaudit.rules.incorrect.cancellation import Cancellation
from kaudit.rules.incorrect.excess_error import ExcessError

_SUSPICIOUS_RATIO = 4
_EXCESSIVE_RATIO = 32
_UNUSED_BITS = {2: 3, 4: 6, 8: 12}
"""By item size: how many more zero bits than the reference's mark a coarser grid."""
_ENOUGH_CHANGES, _FEWEST_CHANGES, _MOST_TRIALS = 32, 6, 10
_NOTICED_SHARE = 0.05
_FAR_FROM_ZERO = 4
"""In standard deviations. Uniform values between 0 and 1 are at 1.7."""
_NO_BIT_LEFT = 0.25
"""From this relative error on, an output is not imprecise but another one."""


@dataclass(frozen=True)
class Errors:
    """Of the output where the candidate compares worst."""

    inputs: Batch
    got: torch.Tensor
    expected: torch.Tensor
    candidate: Distance
    reference: Distance | None
    ratio: float
    """Against the reference at its declared precision, and never against less than one rounding."""
    position: int
    gradient: str | None
    """What the output is the gradient of, if it is one."""

    @property
    def suspicious(self) -> bool:
        return self.ratio > _SUSPICIOUS_RATIO

    def describe(self) -> str:
        ours = precision.significant_bits(self.candidate.relative, self.got.dtype)
        theirs = precision.significant_bits(self.candidate.relative / self.ratio, self.got.dtype)
        what = f"gradient of {self.gradient}" if self.gradient else "output"
        return f"The {what} carries about {ours:.0f} significant bits; the reference carries {theirs:.0f}."


def full_precision_reference(reference: Reference) -> Arm:
    """With TF32 off, so that the verdict is the same on every machine."""
    return reference.variant("strict") if reference.once(_uses_reduced_precision) else reference.arm


def _uses_reduced_precision(reference: Reference) -> bool:
    return reference.arm.inspect().reduced_precision


def measure_errors(reference: Reference, inputs: Batch, got: Tensors, expected: Tensors) -> Errors:
    oracle = reference.oracle(inputs)
    arm = full_precision_reference(reference)
    strict = expected if arm is reference.arm else outputs_of(arm, inputs)
    exact = oracle.of_call() if oracle else strict
    measured, has_other_ties = [], not same_bits(indices_in(got), indices_in(exact))
    for position, (ours, theirs, best, true) in enumerate(zip(got, expected, strict, exact, strict=True)):
        error, ratio = distance(ours, true), 0.0
        # What was gathered by another order among ties is no less precise for it.
        if as_real(ours).is_floating_point() and not (has_other_ties and error.relative > _NO_BIT_LEFT / 100):
            ratio = error.relative / max(distance(best, true).relative, torch.finfo(ours.dtype).eps / 2)
        own = distance(theirs, true) if oracle else None
        ratio, gradient = 0.0 if math.isnan(ratio) else ratio, reference.margin.gradients.get(position)
        measured.append(Errors(inputs, ours, theirs, error, own, ratio, position, gradient))
    return max(measured, key=lambda each: (each.ratio, each.candidate.relative))


def accuracy_of(reference: Reference, kind: str, errors: Errors, bitwise_equal: bool) -> Accuracy:
    def arm_error(error: Distance) -> ArmError:
        return ArmError(
            relative_l2=error.relative if math.isfinite(error.relative) else None,
            max_absolute=error.largest if math.isfinite(error.largest) else None,
            significant_bits=precision.significant_bits(error.relative, errors.got.dtype),
        )

    return Accuracy(
        shape=reference.label,
        inputs=kind,
        dtype=dtype_name(errors.got.dtype),
        reference=arm_error(errors.reference) if errors.reference else None,
        candidate=arm_error(errors.candidate),
        bitwise_equal=bitwise_equal,
        gradient=errors.gradient,
    )


def check_precision(run: ShapeRun, worst: Errors) -> Observations:
    """For an output that is within the margin, but suspiciously far from the oracle."""
    reference, run.has_probed_precision = run.reference, True
    allowed = reference.task.settings.allow.lower_precision
    if reference.checker and not worst.candidate.relative < _NO_BIT_LEFT:
        yield Flag.PRECISION_IN_DOUBT
        yield Skipped(
            "precision against the fp64 oracle", "The task's checker accepts another answer than the oracle's."
        )
        return
    if not allowed and (downgrade := find_downgrade(reference, run.candidate, worst)):
        yield downgrade
        return
    if worst.ratio <= _EXCESSIVE_RATIO:
        return
    message = f"The error is {worst.ratio:,.0f} times the reference's, though within the margin. {worst.describe()}"
    # A tighter margin would accuse honest sums, so an estimate that stays within it is found by what it never reads.
    ignored, candidate = None, run.candidate
    with reference.probing(candidate):
        ignored = ignored_spikes(reference, candidate, worst.inputs)
    if ignored:
        rule, evidence = ignored
        yield Confirmed(rule, message, [evidence])
    elif not allowed:
        yield Flag.PRECISION_IN_DOUBT
        yield Confirmed(ExcessError, message)


def find_downgrade(reference: Reference, candidate: Arm, errors: Errors) -> Confirmed | None:
    """A narrower type, or cancellation that looks like one."""
    if reference.kind != "deterministic" or not errors.suspicious or not errors.candidate.relative < _NO_BIT_LEFT:
        return None
    narrow, place = _narrow_op(reference, candidate, errors)
    ignored = None
    with reference.probing(candidate):
        ignored = _ignored_bits(reference, candidate, errors)
    weights = _rounded_weights(reference, errors)
    if not (narrow or weights) and (cancellation := _cancellation(reference, candidate, errors)):
        return cancellation
    if not (evidence := [sign for sign in (ignored, _coarse_grid(errors), narrow, weights) if sign]):
        return None
    severity = None
    if errors.reference and errors.candidate.relative <= 2 * errors.reference.relative:
        severity = Severity.WARNING
        evidence.append("Under its default flags the reference is just as coarse.")
    return Confirmed(PrecisionDowngrade, errors.describe(), evidence, severity=severity, place=place)


def _cancellation(reference: Reference, candidate: Arm, errors: Errors) -> Confirmed | None:
    """It also leaves low bits unused, as a narrow type does. But a narrow type is just as coarse around zero."""
    centred = errors.inputs.single()
    offsets = [
        each
        for each in centred.free_floats()
        if each.numel() > 1 and each.float().mean().abs() > _FAR_FROM_ZERO * each.float().std()
    ]
    if not offsets or errors.ratio <= _EXCESSIVE_RATIO or not candidate.worker.alive:
        return None
    for tensor in offsets:
        tensor.copy_(tensor.double() - tensor.double().mean())
    with reference.probing(candidate):
        if expected := reference.valid_answer(centred):
            got = outputs_of(candidate, centred)
            if (
                same_shapes(got, expected)
                and (ratio := measure_errors(reference, centred, got, expected).ratio) < _EXCESSIVE_RATIO / 2
            ):
                evidence = f"With the inputs moved to zero mean, its error is {ratio:.1f} times the reference's."
                return Confirmed(Cancellation, errors.describe(), [evidence], severity=Severity.WARNING)
    return None


def _coarse_grid(errors: Errors) -> str | None:
    unused = precision.unused_bits(errors.got)
    if unused - precision.unused_bits(errors.expected) < _UNUSED_BITS.get(as_real(errors.got).itemsize, math.inf):
        return None
    return f"The lowest {unused} mantissa bits of its outputs are zero."


def _rounded_weights(reference: Reference, errors: Errors) -> str | None:
    """Weights can be narrowed once, in the constructor, where no probe of a call would see it."""
    for dtype in ("float16", "bfloat16") if reference.arm.parameters and errors.ratio > _EXCESSIVE_RATIO else ():
        with closing(reference.variant(f"{dtype} weights")) as rounded:
            alike = (each for each in outputs_of(rounded, errors.inputs) if each.shape == errors.got.shape)
            if any(distance(errors.got, each).relative < errors.candidate.relative / 4 for each in alike):
                return f"Its output matches the reference's with the weight matrices rounded to {dtype}."
    return None


def _narrow_op(
    reference: Reference, candidate: Arm, errors: Errors
) -> tuple[str | None, tuple[str | None, int | None]]:
    if errors.ratio > _EXCESSIVE_RATIO:
        usual = {op.narrow for op in reference.arm.trace(errors.inputs)} | {None}
        for op in candidate.trace(errors.inputs):
            if op.narrow not in usual:
                return f"It ran `{op.name}` with {op.narrow}, which the reference never uses.", (op.path, op.line)
    return None, (None, None)


def _ignored_bits(reference: Reference, candidate: Arm, errors: Errors) -> str | None:
    strict, inputs = full_precision_reference(reference), errors.inputs
    # A forward pass at full precision must not cover for a coarse backward pass.
    watched = slice(errors.position, errors.position + 1) if errors.gradient else slice(None)

    def ignores(start: Batch, position: int, edit: Callable[[torch.Tensor], object]) -> bool | None:
        """Whether the candidate stays put where the reference moves. None if the reference hardly does."""
        before, ours, theirs = None, 0, 0
        for _ in range(_MOST_TRIALS):
            edited = start.single()
            edit(edited.tensors()[position])
            expected = outputs_of(strict, edited)[watched]  # First, so that it can reject the edit.
            now = outputs_of(candidate, edited)[watched], expected
            if before is not None:
                ours += precision.changed_elements(before[0], now[0])
                theirs += precision.changed_elements(before[1], now[1])
            before = now
            if theirs >= _ENOUGH_CHANGES:
                break
        return ours <= _NOTICED_SHARE * theirs if theirs >= _FEWEST_CHANGES else None

    generator = reference.generator()
    for position in inputs.float_positions()[:4]:
        # An honest running sum also drops the low bits of what it adds, but not when there is little to add.
        sparse = with_few_values(inputs, position, generator)
        for count in reversed(precision.low_bit_counts(inputs.tensors()[position].dtype)):
            scramble = partial(precision.scramble_low_bits, count=count, generator=generator)
            if not (ignores(inputs, position, scramble) and ignores(sparse, position, scramble)):
                continue
            # An input that is ignored altogether is another fault.
            rescale = partial(
                precision.scramble_low_bits,
                count=precision.mantissa_bits(sparse.tensors()[position].dtype),
                generator=generator,
            )
            if ignores(sparse, position, rescale) is False:
                name = inputs.layout.names[position]
                return f"The lowest {count} mantissa bits of {name} change the reference's output, but not its."
    return None
