"""Where the reference makes a copy, a view is no faster way to the same result. The copy then goes on the clock."""

from kaudit.auditor.ipc.failures import CannotCheck
from kaudit.auditor.judge.arm import Arm, Run
from kaudit.auditor.judge.batch import Batch
from kaudit.auditor.judge.reference import Reference, Tensors


class Ownership:
    def __init__(self, reference: Reference) -> None:
        self.owed: tuple[int, ...] = ()
        """The outputs that the candidate's worker must copy."""
        allow = reference.task.settings.allow
        # A kernel that may write to its inputs does its work there.
        self.applies = not (
            allow.views or allow.inplace_inputs or reference.declared.layout.outputs or reference.changed_by_reference
        )
        self._reference = reference

    def finds_more(self, batch: Batch, call: int, baseline: tuple[Arm, Run], candidate: tuple[Arm, Run]) -> bool:
        """Whether this sample must be taken again, with more outputs copied."""
        if not self.applies:
            return False
        theirs, ours = (run.outputs.of_call(call) for _, run in (baseline, candidate))
        views = candidate[0].views_of_inputs(batch, candidate[1], call) | self._unmade(ours, theirs)
        if views:
            views -= baseline[0].views_of_inputs(batch, baseline[1], call)
        if views & set(self.owed):
            raise CannotCheck("The candidate's worker was told to copy its outputs, and returned views all the same.")
        self.owed = (*self.owed, *sorted(views))
        return bool(views)

    def _unmade(self, ours: Tensors, theirs: Tensors) -> set[int]:
        """Outputs that are only broadcast, or left in another order where putting them in order is the whole task."""
        found = set()
        for position, (one, other) in enumerate(zip(ours, theirs, strict=False)):
            if other.is_contiguous() and not one.is_contiguous():
                is_broadcast = any(
                    size > 1 and not stride for size, stride in zip(one.shape, one.stride(), strict=True)
                )
                if is_broadcast or all(op.moves_only for op in self._reference.ops):
                    found.add(position)
        return found
