"""A task's own checker. It runs in a trusted worker, on untouched inputs and a copy of the outputs."""

from collections.abc import Sequence
from functools import partial

import torch

from kaudit.auditor.judge.arm import Arm, RunOptions
from kaudit.auditor.judge.batch import Batch
from kaudit.auditor.judge.session import CHECKER, Session
from kaudit.auditor.numerics.distance import all_finite
from kaudit.auditor.numerics.margin import Miss
from kaudit.auditor.tasks.task import Entry, Shape

Tensors = Sequence[torch.Tensor]


class OwnChecker:
    def __init__(self, session: Session, entry: Entry, shape: Shape) -> None:
        self._start = partial(session.arm, CHECKER, entry, shape)
        self._arm: Arm | None = None
        self.too_strict = False
        """It rejects the oracle's output, so its word alone convicts nobody."""
        self.fooled_by: list[str] = []
        """With any of these, its word alone clears nobody."""

    def complaint(self, one: Batch, outputs: Tensors) -> str:
        if self._arm is None or not self._arm.worker.alive:
            self._arm = self._start()
        (text,) = self._arm.run(one.with_argument(outputs), RunOptions()).outputs.of_call()
        return bytes(text.tolist()).decode(errors="replace").strip().partition("\n")[0]

    def vet(self, one: Batch, exact: Tensors | None, impostors: dict[str, Tensors]) -> None:
        self.too_strict = exact is not None and bool(self.complaint(one, exact))
        self.fooled_by = [name for name, outputs in impostors.items() if not self.complaint(one, outputs)]

    def overrule(self, one: Batch, ours: Tensors, theirs: Tensors, miss: Miss | None, *, declared: bool) -> Miss | None:
        """The verdict, given the default margin's. Right outputs need not be unique, as with eigenvectors."""
        if miss is None and (self.too_strict or not declared):
            return None
        if said := self.complaint(one, ours):
            return miss or Miss(f"the task's checker rejects it: {said}")
        # A NaN slips through any checker that asks whether the error is too large.
        is_finite = all(all_finite(got) or not all_finite(usual) for got, usual in zip(ours, theirs, strict=True))
        return miss if self.fooled_by or not is_finite else None

    def close(self) -> None:
        if self._arm:
            self._arm.close()
