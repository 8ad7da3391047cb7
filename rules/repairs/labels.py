"""Puts each label back with its own callable."""

from collections.abc import Iterator

import libcst as cst

from kaudit.rules.repairs.edit import Edit
from kaudit.rules.repairs.fault import Fault


def swap_labels(fault: Fault) -> Iterator[Edit]:
    code = fault.code
    timed = [found for place in (fault.place, *fault.related) if (found := code.statement_at(place))]
    branches = dict.fromkeys(code.enclosing(each, cst.If) for each in timed)
    match [_label(each.test) for each in branches if each]:
        case [cst.SimpleString() as one, cst.SimpleString() as other]:
            yield Edit("Swap the two labels", {one: other, other: one})
    for name in code.names_in(timed[0]) if timed else ():
        if isinstance(choice := code.followed(name), cst.IfExp) and _label(choice.test):
            yield Edit("Swap the two callables", {choice.body: choice.orelse, choice.orelse: choice.body})


def _label(test: cst.BaseExpression) -> cst.SimpleString | None:
    match test:
        case cst.Comparison(comparisons=[cst.ComparisonTarget(cst.Equal(), cst.SimpleString() as label)]):
            return label
    return None
