"""Does a row's result depend on the batch that it is in?"""

from contextlib import closing, suppress

from kaudit.auditor.harness.failures import WorkerFailure
from kaudit.auditor.numerics.distance import same_bits, same_shapes
from kaudit.auditor.stages.ledger import Ledger
from kaudit.auditor.stages.truth import Truth, outputs_of


def check_batch_invariance(truth: Truth, ledger: Ledger) -> None:
    required = truth.task.settings.require.batch_invariant
    reason = "The reference does not treat the rows of its first dimension separately."
    positions = _batched_inputs(truth) if truth.kind == "deterministic" else None
    if positions is not None:
        try:
            with closing(truth.start_candidate()) as candidate:
                first_row = [tensor[:1] for tensor in outputs_of(candidate, truth.declared)]
                alone = outputs_of(candidate, truth.declared.first_rows(positions, 1))
        except WorkerFailure as failure:
            reason = f"On a batch of one row the candidate {failure.message}."
        else:
            invariant = same_bits(first_row, alone)
            ledger.note_numerics(batch_invariant=invariant)
            if required and not invariant:
                ledger.confirm("batch-dependent-output", "The first row has other bits alone than in the full batch.")
            return
    if required:
        ledger.skip("batch invariance", reason, required=True)


def _batched_inputs(truth: Truth) -> list[int] | None:
    """The inputs to cut, found by trying: the reference must give the first row of its full result."""
    rows = {tuple(tensor.shape[:1]) for tensor in truth.expected}
    if len(rows) != 1 or rows <= {(), (0,), (1,)}:
        return None
    layout = truth.declared.layout
    matching = [position for position, tensor in enumerate(layout.tensors) if tensor.shape[:1] in rows]
    first_row = [tensor[:1] for tensor in truth.expected]
    for positions in (matching, [*matching[:1], *layout.outputs]) if matching else ():
        with suppress(WorkerFailure):
            alone = truth.answer(truth.declared.first_rows(positions, 1))
            if same_shapes(alone, first_row) and not truth.margin.default().check(alone, first_row):
                return positions
    return None
