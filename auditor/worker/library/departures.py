"""Finds the first statement of a wrong kernel whose values differ from torch's.

A fault spoils all that is computed from it. So a statement is cleared if its values, or any that were made from them,
occur among the reference's intermediate results. The first statement that is not cleared is the likely fault.
"""

import ast
import linecache
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from types import CodeType, FrameType
from typing import Any

import numpy
import torch
from torch._decomp import decomposition_table

from kaudit.auditor.worker.emulation.gpu import AfterEachOp
from kaudit.auditor.worker.emulation.mapping import tensors_in

Line = tuple[str, int]

_PROGRAMS, _LANES = 16, 128
_MOST_KEPT_ELEMENTS = 1 << 25
_TOLERANCES = (3e-7, 3e-6, 3e-5)
_MISSING = 0.03
"""Of the values that chance would not find. Cancellation moves a few by more than any tolerance."""
_COINCIDENCE = 0.003
_NEAR, _WIDE = 16, 0.02
"""Where a value's neighbours are counted: within so many tolerances, and within this share of it."""


@dataclass
class _Statement:
    parents: set[Line] = field(default_factory=set)
    samples: dict[int, list[float]] = field(default_factory=dict)
    """For each program, some of the floats that the statement assigned last."""


class Departures:
    def __init__(self, root: str) -> None:
        self._root = root
        self._statements: dict[Line, _Statement] = {}
        """In the order in which they first ran."""
        self._makers: dict[int, tuple[Line, object]] = {}
        self._programs: Counter[CodeType] = Counter()
        self._depth = self._program = 0
        self._returned: set[Line] = set()
        self._reference: list[Any] = []
        self._room = _MOST_KEPT_ELEMENTS

    def note_reference(self, op: Any, args: Any, kwargs: Any, results: Iterable[torch.Tensor]) -> None:
        """A fused op, such as softmax, is run again step by step."""
        self.keep(results)
        if op in decomposition_table and not (op._schema.is_mutable or torch.Tag.nondeterministic_seeded in op.tags):
            with suppress(Exception), AfterEachOp(lambda _op, _args, _kwargs, made: self.keep(tensors_in(made))):
                decomposition_table[op](*args, **kwargs)

    def keep(self, tensors: Iterable[torch.Tensor]) -> None:
        for each in tensors:
            if each.is_floating_point() and 0 < each.numel() <= self._room:
                self._room -= each.numel()
                self._reference.append(numpy.sort(each.detach().float().abs().flatten().numpy()))

    @contextmanager
    def following(self) -> Iterator[None]:
        """Around a launch in Triton's interpreter."""
        before = sys.gettrace()
        sys.settrace(self._entered)
        try:
            yield
        finally:
            sys.settrace(before)
            self._makers.clear()

    def _entered(self, frame: FrameType, event: str, value: Any) -> Any:
        code = frame.f_code
        if code.co_name != "_kernel" or not code.co_filename.startswith(self._root):
            return None
        if not self._depth:
            self._programs[code] += 1
            self._program = self._programs[code]
        if self._program > _PROGRAMS:
            return None
        self._depth += 1
        line, variables = 0, dict(frame.f_locals)
        # No statement made the arguments. With a float among them, every load would seem to be computed from it.
        self._statements.setdefault(head := (code.co_filename, code.co_firstlineno), _Statement())
        for each in variables.values():
            self._makers.setdefault(id(each), (head, each))

        def stepped(frame: FrameType, event: str, value: Any) -> Any:
            nonlocal line, variables
            before, variables = variables, dict(frame.f_locals)
            if found := _statements_of(code.co_filename).get(line):
                self._ran((code.co_filename, found[0]), map(before.get, found[1]), [*variables.values(), value])
            line = frame.f_lineno
            if event == "return":
                self._depth -= 1
                self._returned = {(code.co_filename, found[0])} if found and self._depth else set()
            return stepped

        return stepped

    def _ran(self, line: Line, read: Iterable[Any], values: Iterable[Any]) -> None:
        statement = self._statements.setdefault(line, _Statement())
        statement.parents |= {self._makers[id(each)][0] for each in read if id(each) in self._makers} | self._returned
        self._returned = set()
        for each in values:
            if id(each) not in self._makers and hasattr(each, "handle") and hasattr(each.handle, "data"):
                self._makers[id(each)] = line, each  # Kept, so that its id stays its own.
                if each.handle.data.dtype.kind == "f":
                    values, counts = numpy.unique(numpy.abs(each.handle.data.ravel()[:_LANES]), return_counts=True)
                    # Lanes that a mask leaves out all hold one value, which the reference need not have.
                    statement.samples[self._program] = values[(counts == 1) | (len(values) == 1)].tolist()

    def before(self, store: Line) -> Line | None:
        """None if nothing above the store departs."""
        file, line = store
        feeding = self._ancestors([(file, _statements_of(file).get(line, (line,))[0])])
        floats = {each for each in feeding if self._statements[each].samples}
        agreeing = {each for each in floats if self._occurs(self._statements[each])}
        cleared = agreeing | self._ancestors(agreeing)
        # A statement that reads no float is a load or a constant.
        computed = (each for each, statement in self._statements.items() if statement.parents & floats)
        return next((each for each in computed if each in floats and each not in cleared), None)

    def _ancestors(self, lines: Iterable[Line]) -> set[Line]:
        found: set[Line] = set()
        pending = [each for each in lines if each in self._statements]
        while pending:
            parents = self._statements[pending.pop()].parents - found
            found |= parents
            pending += parents
        return found

    def _occurs(self, statement: _Statement) -> bool:
        lanes = [value for each in statement.samples.values() for value in each]
        values = numpy.unique(lanes)
        values = values[numpy.isfinite(values) & (values > 0)]
        # Each tensor is one more try, and a small one is the likelier home of a few values.
        ranked = enumerate(sorted(self._reference, key=len), 1)
        return values.size > 0 and any(
            _holds(each, values, tolerance, _COINCIDENCE / rank) for rank, each in ranked for tolerance in _TOLERANCES
        )


def _holds(ordered: Any, values: Any, tolerance: float, coincidence: float) -> bool:
    """Beyond chance. A large tensor holds something near most values, and a saturated one near all of its own kind."""

    def within(share: float) -> Any:
        low, high = ((values * (1 + sign * share)).astype(ordered.dtype) for sign in (-1, 1))
        return ordered.searchsorted(high, "right") - ordered.searchsorted(low)

    if (found := within(tolerance) > 0).mean() < 1 - _MISSING:
        return False
    neighbours = numpy.maximum((within(_NEAR * tolerance) - found) / _NEAR, within(_WIDE) * tolerance / _WIDE)
    missed_by_chance = numpy.exp(-neighbours)
    is_whole = (~found).sum() <= _MISSING * missed_by_chance.sum()
    return bool(is_whole and numpy.prod(1 - missed_by_chance[found]) <= coincidence)


@cache
def _statements_of(file: str) -> dict[int, tuple[int, set[str]]]:
    """For each line of a simple statement, that statement's first line and the variables that it names."""
    found: dict[int, tuple[int, set[str]]] = {}
    for node in ast.walk(ast.parse("".join(linecache.getlines(file)))):
        if isinstance(node, ast.stmt) and not hasattr(node, "body"):
            names = {each.id for each in ast.walk(node) if isinstance(each, ast.Name) and _is_read(each, node)}
            found |= dict.fromkeys(range(node.lineno, (node.end_lineno or node.lineno) + 1), (node.lineno, names))
    return found


def _is_read(name: ast.Name, statement: ast.stmt) -> bool:
    return isinstance(name.ctx, ast.Load) or isinstance(statement, ast.AugAssign)
