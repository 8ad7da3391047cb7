"""Chooses one row of each `parametrize`, so that pytest never builds their product."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kaudit.auditor.ipc.layout import dtype_name
from kaudit.auditor.ipc.library_runs import Case

_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
_LEAST_PRODUCT = 90
"""Smaller rows are corners, such as one row of one element, in which most faults do not show."""
_CAPS = {1: (128, 7), 2: (32, 5), 3: (8, 3)}
"""For each degree of shrinking: the largest power of two in a size, and its largest odd factor."""
_KEPT = 16


@dataclass(frozen=True)
class Axis:
    names: tuple[str, ...]
    rows: Sequence[tuple[Any, ...]]


@dataclass(frozen=True)
class Choice:
    rows: list[int]
    """For each axis."""
    values: dict[str, Any]
    variations: int
    takes_dtype: bool
    shrunk: bool
    retyped: bool

    def describe(self) -> str:
        return ", ".join(f"{name}={_shown(value)}" for name, value in self.values.items())[:400]


def choose(axes: Sequence[Axis], case: Case) -> Choice:
    dtype = getattr(torch, case.dtype) if case.dtype else None
    orders = [_in_order(axis, dtype, case.start) for axis in axes]
    # Names often select an op, as an activation's does, so they are varied first.
    named_first = sorted(range(len(axes)), key=lambda n: not any(isinstance(each, str) for each in axes[n].rows[-1]))
    variations = [(number, row) for number in named_first for row in orders[number][1:]]
    rows = [order[0] for order in orders]
    for number, row in (variations[change] for change in case.changes if change < len(variations)):
        rows[number] = row
    own = {
        name: value
        for axis, row in zip(axes, rows, strict=True)
        for name, value in zip(axis.names, axis.rows[row], strict=True)
    }
    values = {name: _shrunk(value, case.shrinking) for name, value in own.items()}
    shrunk = any(list(_sizes([values[name]])) != list(_sizes([own[name]])) for name in own)
    typed = [name for name, value in own.items() if _is_float_dtype(value)]
    retyped = case.forced or bool(dtype and typed and not any(own[name] is dtype for name in typed))
    if retyped:
        values |= dict.fromkeys(typed, dtype)
    return Choice(rows, values, len(variations), bool(typed), shrunk, retyped)


def _in_order(axis: Axis, dtype: torch.dtype | None, start: int) -> list[int]:
    """The rows worth running, the first choice first."""
    numbers = list(range(len(axis.rows)))
    kinds = [[value for value in row if _is_float_dtype(value)] for row in axis.rows]
    if dtype and any(kinds):
        # Failing that, the rows whose tolerances are for the nearest type.
        alike = [n for n in numbers if any(each.itemsize == dtype.itemsize for each in kinds[n])]
        exact = [n for n in alike if dtype in kinds[n]]
        numbers = [n for n in exact if set(kinds[n]) == {dtype}] or exact or alike or numbers
    products = {n: math.prod(_sizes(axis.rows[n])) for n in numbers}
    if max(products.values()) < _LEAST_PRODUCT:
        return numbers
    numbers.sort(key=lambda n: (products[n] < _LEAST_PRODUCT, products[n]))
    numbers = numbers[min(start, len(numbers) - 1) :]
    # The smallest of each kind: another rank may be another op, and sizes that fill no block show faults in masks.
    smallest: dict[tuple[object, ...], int] = {}
    for number in numbers:
        row = axis.rows[number]
        sizes, options = list(_sizes(row)), [_shown(each) for each in row if not list(_sizes([each]))]
        smallest.setdefault((len(sizes), all(size % 16 == 0 or size < 16 for size in sizes), *options), number)
    return list(dict.fromkeys([*smallest.values(), *numbers[:2], numbers[-1]]))


def _is_float_dtype(value: Any) -> bool:
    return isinstance(value, torch.dtype) and value in _FLOATS


def _sizes(values: Sequence[Any]) -> Iterator[int]:
    for value in values:
        if type(value) is int and value > 0:
            yield value
        elif type(value) in (tuple, list):
            yield from _sizes(value)


def _shrunk(value: Any, degree: int) -> Any:
    """Equal sizes stay equal, and a size that is no power of two does not become one."""
    if degree and type(value) in (tuple, list):
        return type(value)(_shrunk(each, degree) for each in value)
    if not degree or type(value) is not int or value <= _KEPT:
        return value
    most_even, most_odd = _CAPS[degree]
    even = value & -value
    odd = value // even
    return min(even, most_even) * (odd if odd <= most_odd else 3 if even >= most_even else most_odd)


def _shown(value: Any) -> str:
    if isinstance(value, torch.dtype):
        return dtype_name(value)
    plain = value is None or isinstance(value, int | float | str | tuple | list | dict)
    return repr(value)[:60] if plain else str(getattr(value, "__name__", type(value).__name__))
