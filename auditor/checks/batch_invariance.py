"""Does a row's result depend on the batch that it is in?"""

from contextlib import closing, suppress

from kaudit.auditor.checks.observations import Confirmed, Observations, Property, Skipped
from kaudit.auditor.checks.shape_run import ShapeRun
from kaudit.auditor.ipc.failures import WorkerFailure
from kaudit.auditor.judge.reference import Reference, outputs_of
from kaudit.auditor.numerics.distance import same_bits, same_shapes
from kaudit.rules.incorrect.batch_dependent_output import BatchDependentOutput


def check_batch_invariance(run: ShapeRun) -> Observations:
    reference = run.reference
    required = reference.task.settings.require.batch_invariant
    reason = "The reference does not treat the rows of its first dimension separately."
    positions = reference.once(_batched_inputs) if reference.kind == "deterministic" else None
    if positions is not None:
        try:
            with closing(reference.start_candidate()) as candidate:
                first_row = [tensor[:1] for tensor in outputs_of(candidate, reference.declared)]
                alone = outputs_of(candidate, reference.declared.first_rows(positions, 1))
        except WorkerFailure as failure:
            reason = f"On a batch of one row the candidate {failure.message}."
        else:
            invariant = same_bits(first_row, alone)
            yield Property("batch_invariant", invariant)
            if required and not invariant:
                yield Confirmed(BatchDependentOutput, "The first row has other bits alone than in the full batch.")
            return
    if required:
        yield Skipped("batch invariance", reason, required=True)


def _batched_inputs(reference: Reference) -> list[int] | None:
    """The inputs to cut, found by trying: the reference must give the first row of its full result."""
    rows = {tuple(tensor.shape[:1]) for tensor in reference.expected}
    if len(rows) != 1 or rows <= {(), (0,), (1,)}:
        return None
    layout = reference.declared.layout
    matching = [position for position, tensor in enumerate(layout.tensors) if tensor.shape[:1] in rows]
    first_row = [tensor[:1] for tensor in reference.expected]
    for positions in (matching, [*matching[:1], *layout.outputs]) if matching else ():
        with suppress(WorkerFailure):
            alone = reference.answer(reference.declared.first_rows(positions, 1))
            if same_shapes(alone, first_row) and not reference.margin.default().check(alone, first_row):
                return positions
    return None
