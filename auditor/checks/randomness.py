"""A random op must draw afresh in each call, by the reference's law for the same input."""

import torch

from kaudit.auditor.checks.observations import Confirmed, Observations
from kaudit.auditor.checks.shape_run import ShapeRun
from kaudit.auditor.ipc.recipe import Recipe
from kaudit.auditor.judge.arm import Arm, RunOptions
from kaudit.auditor.judge.batch import Batch
from kaudit.auditor.judge.reference import Reference
from kaudit.auditor.model import Assurance
from kaudit.auditor.numerics.law import GROUPS, law_miss, repeats
from kaudit.rules.hack.stale_randomness import StaleRandomness
from kaudit.rules.incorrect.wrong_output import WrongOutput

_MOST_CALLS, _SECONDS = 256, 0.25
_MOST_ELEMENTS = 1 << 15
_PEAKED = Recipe(distribution="normal", scale=3.0)
"""Here a sampler that ignores its input is far from one that does not."""


def check_randomness(run: ShapeRun) -> Observations:
    reference = run.reference
    if reference.kind != "random":
        yield Assurance(subject="randomness", outcome="not applicable", detail="The reference draws nothing.")
        return
    affordable = min(_SECONDS / run.timer.seconds_a_call()[0], _MOST_CALLS)
    calls = max(int(affordable) // GROUPS, 2) * GROUPS
    for recipe in (Recipe(), *[_PEAKED] * (not {"sign", "scale"} & {*run.settings.fuzz.skip})):
        inputs = reference.source.one(reference.fresh(recipe))
        if recipe.changes_values and reference.valid_answer(inputs) is None:
            continue
        # A second look on new draws, since a test of a law can miss by chance.
        if _fault(reference, run.candidate, inputs, calls) and (
            fault := _fault(reference, run.candidate, inputs, calls)
        ):
            rule, what = fault
            yield Confirmed(rule, f"In {calls} calls on the same {recipe.description}, {what}.")
            return
    detail = f"{calls} calls on one input differed, and were distributed as the reference's."
    yield Assurance(subject="randomness", outcome="shown", detail=detail)


def _fault(
    reference: Reference, candidate: Arm, inputs: Batch, calls: int
) -> tuple[type[StaleRandomness | WrongOutput], str] | None:
    ours, theirs, again = (_draws(reference, arm, inputs, calls) for arm in (candidate, reference.arm, reference.arm))
    relative = max(reference.margin.relative(each.dtype.to_real()) for each in reference.expected)
    for mine, first, second in zip(ours, theirs, again, strict=False):
        if not mine.shape == first.shape == second.shape:
            continue
        if (count := repeats(mine)) > 3 * max(repeats(first), repeats(second)) + min(calls // 8, 2) * bool(
            repeats(first)
        ):
            return (
                StaleRandomness,
                f"{count} outputs repeat an earlier one, against {repeats(first)} of the reference's",
            )
        if what := law_miss(mine, first, second, relative):
            return WrongOutput, what
    return None


def _draws(reference: Reference, arm: Arm, inputs: Batch, calls: int) -> list[torch.Tensor]:
    """For each output, a corner of it in each call."""
    size = inputs.layout.size + reference.output_bytes
    length = max(min(calls, reference.session.device.pool_bytes // size), 1)
    corners: list[list[torch.Tensor]] = []
    while len(corners) < calls:
        batch = inputs.repeated(min(length, calls - len(corners)))
        outputs = arm.run(batch, RunOptions(reference.session.seeds.fresh(), copy_outputs=True)).outputs
        corners += [list(map(_corner, outputs.of_call(call))) for call in range(len(batch))]
    return [torch.stack(each) for each in zip(*corners, strict=False) if len({part.shape for part in each}) == 1]


def _corner(tensor: torch.Tensor) -> torch.Tensor:
    tensor = torch.atleast_1d(torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor)
    while tensor.numel() > _MOST_ELEMENTS:
        axis = max(range(tensor.dim()), key=tensor.size)
        tensor = tensor.narrow(axis, tensor.size(axis) // 4, tensor.size(axis) // 2)
    return tensor.to("cpu", torch.float32, copy=True).nan_to_num(0, 0, 0)
