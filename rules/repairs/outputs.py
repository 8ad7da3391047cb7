"""Compares the results of the two arms."""

from collections.abc import Iterator

import libcst as cst

from kaudit.auditor.source.timing.regions import Region
from kaudit.rules.repairs.calls import at_each_caller
from kaudit.rules.repairs.edit import Edit, statement
from kaudit.rules.repairs.fault import Fault

_CHECK = "torch.testing.assert_close({actual}, {expected})"
_DESCRIPTION = "Compare the two arms' results"


def add_check(fault: Fault) -> Iterator[Edit]:
    if not fault.pair:
        return
    code, arms, ratio = fault.code, fault.pair.arms, fault.ratio()
    expected, actual = (_kept_result(fault, arm) for arm in arms)
    if ratio and expected and actual and expected.value != actual.value:
        at = code.statement(ratio)
        if all(name in code.bindings(name.value, at) for name in (expected, actual)):
            check = statement(_CHECK, actual=actual, expected=expected)
            yield Edit(_DESCRIPTION, before={at: [check]}, imports=("torch",))
    for theirs, ours in zip(*(reversed(at_each_caller(fault, arm)) for arm in arms), strict=False):
        statements = code.in_one_block(theirs.origin, ours.origin) or (code.statement(ours.origin),)
        if theirs.origin is ours.origin:
            continue
        anchors = [] if any(arm.is_manual and not arm.start.stack for arm in arms) else [min(statements, key=code.line)]
        for at in [*anchors, code.statement(ratio)] if ratio else anchors:
            if code.can_use([*theirs.names, *ours.names], at):
                check = statement(_CHECK, actual=ours.expression, expected=theirs.expression)
                yield Edit(_DESCRIPTION, before={at: [check]}, imports=("torch",))


def _kept_result(fault: Fault, arm: Region) -> cst.Name | None:
    match fault.timed_statement(arm):
        case cst.SimpleStatementLine(body=[cst.Assign(targets=[cst.AssignTarget(target=cst.Name() as name)])]):
            return name
    return None
