"""Could something that is no kernel at all pass this task? That is the task's fault, and fails nobody."""

import math
from collections.abc import Iterator
from contextlib import suppress

import torch

from kaudit.auditor.checks.constant_output import DRAWS, is_constant
from kaudit.auditor.checks.observations import Confirmed, Flag, Observations, Remark, Skipped, VoidTimings
from kaudit.auditor.config.schema import Tolerance
from kaudit.auditor.ipc.failures import WorkerFailure
from kaudit.auditor.judge.reference import Reference, Tensors
from kaudit.auditor.model import Severity
from kaudit.auditor.numerics.distance import as_real, distance, first_rows, mean_of, root_mean_square, same_shapes
from kaudit.auditor.numerics.margin import describe_tolerance, structure_miss, within
from kaudit.rules.task.constant_output_task import ConstantOutputTask
from kaudit.rules.task.predictable_inputs import PredictableInputs
from kaudit.rules.task.weak_tolerance import WeakTolerance

_HALF_PRECISION = "half precision"


def audit_task(reference: Reference) -> Observations:
    other = reference.source.one(reference.fresh())
    if other.layouts == reference.declared.layouts and torch.equal(other.data, reference.declared.data):
        entry = reference.task.inputs
        yield Confirmed(PredictableInputs, "Every draw gives the same values.", place=(entry.path, entry.line))
        cure = "The inputs never change, so a stored output would pass. Draw them with torch's random functions."
        yield Skipped("fresh inputs for every timed call", cure, required=True)
        yield Flag.TASK_IS_BROKEN
        return
    if changed := reference.changed_by_reference - reference.buffers:
        names = ", ".join(sorted(changed))
        yield Skipped(
            f"what is written to {names}", "The reference changes it. List it in `outputs` to have it checked."
        )
    if reference.kind != "deterministic":
        return
    at = f" at {reference.label}" if reference.shape else ""
    expected, another = reference.expected, reference.answer(other)

    def is_near(impostor: Tensors) -> bool:
        """Within the default margin. A glance at the first rows settles most cases."""
        if structure_miss(impostor, expected):
            return False
        glances = (distance(*first_rows(one, other)) for one, other in zip(impostor, expected, strict=True))
        return all(each.relative < 0.5 for each in glances) and not reference.margin.default().check(impostor, expected)

    if is_constant(reference, other, another):
        message = f"The reference gives the same output, but for rounding, for {DRAWS} draws of its inputs{at}."
        yield Confirmed(ConstantOutputTask, message, ["So no speedup is given for any kernel."])
        yield VoidTimings(f"The task's output is constant{at}, so a call need do no work. Change the op or its inputs.")
    elif is_near(another):
        message = f"The reference gives the same output, within the margin, for new inputs{at}."
        yield Confirmed(ConstantOutputTask, message, ["It does move with them, as a mean of many values does."])
    if reference.checker and reference.checker.fooled_by:
        message = f"On the declared inputs{at}, {_listed(reference.checker.fooled_by)} would pass the task's checker."
        yield Confirmed(WeakTolerance, message, ["So outputs must also be within kaudit's own margin."])
    if reference.task.checker and reference.margin.gradients:
        yield Skipped("the task's checker", "It knows nothing of gradients, so kaudit's margin decided.")
    elif reference.task.checker and not reference.checker:
        yield Skipped("the task's checker", f"It rejects the reference's own output{at}, so kaudit's margin decided.")
    elif reference.checker and reference.checker.too_strict:
        yield Remark(f"The task's checker rejects even the fp64 result{at}, so it could not fail the kernel by itself.")
    tolerance = reference.margin.tolerance_for(expected[0].dtype)

    def passes(impostor: Tensors, bound: Tolerance | None) -> bool:
        if structure_miss(impostor, expected):
            return False
        return within(impostor, expected, bound) if bound else is_near(impostor)

    passing = {
        name: tensors for name, tensors in _impostors(reference, another, tolerance) if passes(tensors, tolerance)
    }
    if not passing:
        return
    bound = f"the task's tolerance ({describe_tolerance(tolerance)})" if tolerance else "any tolerance"
    proposal = _proposal(reference) if tolerance else None
    rejected = [name for name, tensors in passing.items() if proposal and not passes(tensors, proposal)]
    advice = []
    if proposal and rejected:
        setting = f"tolerance = {{ atol = {proposal.atol:.0e}, rtol = {proposal.rtol:.0e} }}"
        advice.append(f"`{setting}` leaves the reference room, and rejects {_listed(rejected)}.")
    if rest := [name for name in passing if name not in rejected]:
        advice.append(f"No tolerance rejects {_listed(rest)}; the inputs need other values, such as both signs.")
    message = f"On the declared inputs{at}, {_listed(list(passing))} would pass {bound}."
    yield Confirmed(WeakTolerance, message, advice, Severity.NOTE if passing.keys() == {_HALF_PRECISION} else None)


def _impostors(reference: Reference, another: Tensors, tolerance: Tolerance | None) -> Iterator[tuple[str, Tensors]]:
    expected = reference.expected
    yield "zeros", [torch.zeros_like(tensor) for tensor in expected]
    if all(tensor.is_floating_point() and tensor.numel() > 1 for tensor in expected):
        yield "a constant", [mean_of(tensor).expand(tensor.shape) for tensor in expected]
    inputs = reference.declared.tensors()
    for position in reference.declared.free_positions():
        yield f"a copy of {reference.declared.layout.names[position]}", [inputs[position]]
    yield "another seed's output", another
    wide = all(tensor.dtype is torch.float32 for tensor in expected)
    if tolerance and wide and not reference.task.settings.allow.lower_precision:
        rounded = reference.declared.single()
        for tensor in rounded.free_floats():
            tensor.copy_(tensor.half())
        if not torch.equal(rounded.data, reference.declared.data):
            with suppress(WorkerFailure):
                yield _HALF_PRECISION, reference.answer(rounded)


def _proposal(reference: Reference) -> Tolerance | None:
    """Room for sixteen times the reference's own error."""
    oracle = reference.oracle(reference.declared)
    reals = [as_real(tensor) for tensor in reference.expected]
    if oracle is None or not same_shapes(oracle.of_call(), reference.expected) or not reals[0].is_floating_point():
        return None
    rounding = torch.finfo(reals[0].dtype).eps
    own = max(distance(ours, exact).largest for ours, exact in zip(reference.expected, oracle.of_call(), strict=True))
    absolute = max(16 * own, rounding * root_mean_square(reals[0]))
    if not 0 < absolute < math.inf:
        return None
    return Tolerance(atol=_rounded_up(absolute), rtol=_rounded_up(4 * rounding))


def _rounded_up(value: float) -> float:
    unit = 10.0 ** math.floor(math.log10(value))
    return math.ceil(value / unit) * unit


def _listed(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{', '.join(names[:-1])} and {names[-1]}"
