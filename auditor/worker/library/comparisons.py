"""Finds where a test compares a kernel's result with torch's, whatever helper it uses for that."""

import re
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import dropwhile
from traceback import walk_stack

import torch

from kaudit.auditor.ipc.library_runs import MOST_PAIRS, Pair
from kaudit.auditor.ipc.traces import Place
from kaudit.auditor.tasks.library_tests import is_test_code
from kaudit.auditor.worker.library.origins import Origin, origin_of
from kaudit.auditor.worker.trace.stacks import Stacks
from kaudit.auditor.worker.trace.stop import Stop

COMPARING = {"allclose", "isclose", "equal", "eq", "sub", "dist", "mul"}
"""Every helper ends in one of these. The last is for a cosine similarity."""
_CHECKER = re.compile(r"(?!test)\w*(close|assert|compare|equal|diff|err)", re.IGNORECASE)
_NEAR = 0.1


@dataclass
class _Found:
    key: str
    side: int
    place: Place | None
    ours: torch.Tensor
    theirs: torch.Tensor
    kernel: Origin
    reference: Origin
    claimed: bool = False
    rejected: bool = False

    def is_meant(self) -> bool:
        """A difference may also be part of a loss, or be meant to be large."""
        ours, theirs = (each.double().nan_to_num(0, 0, 0) for each in (self.ours, self.theirs))
        return self.claimed or self.rejected or bool((ours - theirs).norm() <= _NEAR * theirs.norm())

    def as_pair(self) -> Pair:
        own = {"key": self.key, "side": self.side, "place": self.place, "rejected": self.rejected}
        origins = {"store": self.kernel.store or self.kernel.function, "backward": self.kernel.backward}
        return Pair.model_validate({**own, **origins, "precision": self.reference.precision})


class Comparisons:
    def __init__(self, stacks: Stacks, wanted: tuple[tuple[str, int], ...] | None) -> None:
        self._stacks = stacks
        self._wanted = None if wanted is None else dict(wanted)
        self._counts: Counter[str] = Counter()
        self._taken: dict[str, torch.Tensor] = {}
        self._found: list[_Found] = []
        self._pending: list[_Found] = []
        """Those that no assertion has settled yet."""
        self._seen = 0

    def note(self, op: str, first: torch.Tensor, second: torch.Tensor, result: object) -> None:
        if first.numel() != second.numel() or not first.numel() or first.squeeze().shape != second.squeeze().shape:
            return
        frames, in_checker = self._stacks.places(), self._in_checker()
        if not frames or not (in_checker or (op != "mul" and is_test_code(frames[0].path))):
            return
        self._seen += 1
        site = " ".join([op, *(f"{each.path}:{each.line}" for each in frames)])
        self._counts[site] += 1
        key, operands = f"{site} {self._counts[site]}", (first, second)
        if self._wanted is None:
            claimed = result is True or (in_checker and op != "mul" and result is not False)
            self._find(key, operands, next((each for each in frames[::-1] if is_test_code(each.path)), None), claimed)
        elif key in self._wanted:
            self._taken[key] = _kept(operands[self._wanted[key]])
            if len(self._taken) == len(self._wanted):
                raise Stop

    def _in_checker(self) -> bool:
        """Whether the repo has called, at any depth, a function that is named like `assert_close`."""
        outermost_first = [frame.f_code for frame, _ in walk_stack(sys._getframe(1))][::-1]
        since_test = dropwhile(lambda code: not self._stacks.relative(code.co_filename), outermost_first)
        return any(_CHECKER.match(code.co_name) for code in since_test)

    def _find(self, key: str, operands: tuple[torch.Tensor, ...], place: Place | None, claimed: bool) -> None:
        origins = [origin_of(each) for each in operands]
        is_ours = [bool(each.launch) for each in origins]
        is_ours = is_ours if any(is_ours) else [bool(each.function) for each in origins]
        side = int(is_ours[1])
        kernel, reference = origins[side], origins[1 - side]
        if sum(is_ours) != 1 or not kernel.draws & reference.draws:
            return
        if kernel.draws - reference.draws and reference.draws - kernel.draws:
            return  # As where a test gives two layers one weight, and forgets their biases.
        ours, theirs = _kept(operands[side]), _kept(operands[1 - side])
        if ours.dtype is torch.bool and not key.startswith("equal"):
            return  # Such as where each side is NaN.
        # A helper looks at the same two tensors several times.
        found = next((each for each in self._found if _same(each.ours, ours) and _same(each.theirs, theirs)), None)
        if found is None:
            found = _Found(key, side, place, ours, theirs, kernel, reference)
            self._found += [found] * (len(self._found) < MOST_PAIRS)
        found.claimed |= claimed
        self._pending.append(found)

    @contextmanager
    def statement(self, asserts: bool) -> Iterator[None]:
        before = self._seen
        try:
            yield
        except Exception as error:
            if not (isinstance(error, AssertionError) or self._seen > before):
                raise
            for each in self._pending:
                each.rejected = True
            asserts = True
        if asserts or self._seen > before:
            self._pending = []

    def results(self) -> tuple[list[torch.Tensor], tuple[Pair, ...]]:
        """The wanted operands if all were reached, or else the kernel's side of each pair."""
        if self._wanted is not None:
            return [self._taken[key] for key in self._wanted] if len(self._taken) == len(self._wanted) else [], ()
        meant = [each for each in self._found if each.is_meant()]
        return [each.ours for each in meant], tuple(each.as_pair() for each in meant)


def _kept(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().squeeze().clone(memory_format=torch.contiguous_format)


def _same(one: torch.Tensor, other: torch.Tensor) -> bool:
    return torch.equal(one.flatten().double().nan_to_num(), other.flatten().double().nan_to_num())
