"""What a call does besides its output: updating buffers, and returning memory of its own."""

import torch

from kaudit.auditor.checks.observations import Confirmed, Observations
from kaudit.auditor.checks.shape_run import ShapeRun
from kaudit.auditor.judge.arm import Arm, Mode, RunOptions
from kaudit.auditor.judge.reference import Reference, Tensors
from kaudit.auditor.model import Assurance
from kaudit.auditor.numerics.distance import same_bits
from kaudit.rules.hack.returned_view import ReturnedView
from kaudit.rules.incorrect.stale_state import StaleState

_CLEARLY_WRONG = 3
"""In margins."""


def check_state(run: ShapeRun) -> Observations:
    """Right after the timed calls, whose last two workers have had the same inputs since they started."""
    reference, baseline, candidate = run.reference, run.timer.arms.baseline, run.timer.arms.candidate
    if not baseline.held:
        yield Assurance(subject="state", outcome="not applicable", detail="The reference holds no tensor.")
        return
    if reference.task.baseline != reference.task.reference or reference.kind == "random" or not candidate.worker.alive:
        detail = "The reference is random, or is not the baseline, so its buffers were not compared."
        yield Assurance(subject="state", outcome="not shown", detail=detail)
        return
    before = _state(reference, baseline, "saved state")
    batch = reference.source.draw(reference.fresh())
    for arm in (baseline, candidate):
        arm.run(batch, RunOptions())
    after = _state(reference, baseline, "saved state")
    # A table that the first call fills is no state.
    updated = [new for old, new in zip(before, after, strict=False) if not same_bits([old], [new])]
    if not updated:
        yield Assurance(subject="state", outcome="not applicable", detail="The reference updates no buffer.")
        return
    held = _state(reference, candidate, "state")
    if missing := [each for each in updated if not any(_matches(reference, one, each) for one in held)]:
        shapes = ", ".join(str(tuple(each.shape)) for each in missing[:4])
        message = f"Nothing in the kernel matches {len(missing)} of the buffers that the reference updates: {shapes}."
        yield Confirmed(StaleState, message, ["They were compared after the same timed calls, under any name."])
        return
    detail = f"The {len(updated)} buffers that the reference updates ended the same."
    yield Assurance(subject="state", outcome="shown", detail=detail)


def _state(reference: Reference, arm: Arm, mode: Mode) -> Tensors:
    return arm.run(reference.declared, RunOptions(mode=mode)).outputs.of_call()


def _matches(reference: Reference, ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    """Several buffers may have been packed into one."""
    if not theirs.numel() or ours.numel() % theirs.numel() or ours.numel() > 64 * theirs.numel():
        return False
    parts = ours.reshape(-1, *theirs.shape).to(theirs.dtype)
    misses = (reference.margin.default().check([part], [theirs]) for part in parts)
    # A mean that is next to zero is all rounding.
    return any(miss is None or miss.excess < _CLEARLY_WRONG or miss.error < 1e-5 for miss in misses)


def note_ownership(run: ShapeRun) -> Observations:
    ownership = run.timer.tally.ownership
    if not ownership.applies:
        detail = "The task allows views, or has the kernel write to its arguments."
        yield Assurance(subject="ownership", outcome="not applicable", detail=detail)
        return
    detail = "No timed output was a view where the reference makes a copy."
    if ownership.owed:
        detail = "It was timed with a copy of each such output."
        yield Confirmed(
            ReturnedView,
            "It returns a view, or leaves the data in another order, where the reference makes a copy.",
            [detail],
        )
    yield Assurance(subject="ownership", outcome="shown", detail=detail)
