"""Spells one call of an arm, for use outside the code that times it."""

from collections.abc import Mapping
from dataclasses import dataclass

import libcst as cst

from kaudit.auditor.source.timing.regions import Region
from kaudit.rules.repairs.code import last_name
from kaudit.rules.repairs.edit import operand
from kaudit.rules.repairs.fault import Fault


@dataclass(frozen=True)
class OneCall:
    expression: cst.BaseExpression
    names: list[cst.Name]
    """The variables that it needs, as the nodes that they were taken from."""
    origin: cst.CSTNode


def beside_the_clock(fault: Fault, arm: Region) -> OneCall | None:
    timed = fault.timed_expression(arm)
    if timed is None or isinstance(timed, cst.BaseString):
        return None
    call = timed if arm.is_manual else _simplified(cst.Call(operand(timed)))
    return OneCall(call, fault.code.names_in(timed), timed)


def at_each_caller(fault: Fault, arm: Region) -> list[OneCall]:
    """The same call beside the clock and then in each caller, with arguments in place of a helper's parameters."""
    code = fault.code
    found = [first] if (first := beside_the_clock(fault, arm)) else []
    for event in reversed(arm.start.stack) if found else ():
        inner, call = found[-1], fault.call_of(event)
        helper = code.enclosing(inner.origin, cst.FunctionDef)
        if not (call and helper and isinstance(call.func, cst.Name)) or any(arg.star for arg in call.args):
            break
        given = {key: arg.value for key, arg in code.arguments(call, helper).items() if isinstance(key, str)}
        if isinstance(spread := helper.params.star_arg, cst.Param):
            rest = [arg for key, arg in code.arguments(call, helper).items() if isinstance(key, int)]
            inner = _spread_out(fault, inner, spread.name.value, rest)
        passed = [name for name in inner.names if name.value in given and isinstance(code.binding(name), cst.Param)]
        names = [name for name in inner.names if name not in passed]
        names += [each for name in passed for each in code.names_in(given[name.value])]
        values = {name.value: given[name.value] for name in passed}
        found.append(OneCall(_simplified(_substituted(inner.expression, values)), names, call))
    return found


def _spread_out(fault: Fault, call: OneCall, parameter: str, given: list[cst.Arg]) -> OneCall:
    """With the caller's arguments in place of `*args`."""
    match call.expression:
        case cst.Call(args=[cst.Arg(star="*", value=cst.Name(value=name))]) if name == parameter:
            names = [each for each in call.names if each.value != parameter]
            names += [each for arg in given for each in fault.code.names_in(arg)]
            return OneCall(call.expression.with_changes(args=[cst.Arg(arg.value) for arg in given]), names, call.origin)
    return call


def _substituted(node: cst.BaseExpression, values: Mapping[str, cst.BaseExpression]) -> cst.BaseExpression:
    return cst.ensure_type(node.visit(_Substituter(values)), cst.BaseExpression)  # type: ignore[type-abstract]


def _simplified(call: cst.BaseExpression) -> cst.BaseExpression:
    """Writes out a lambda or a `partial` that is called on the spot."""
    if not isinstance(call, cst.Call) or any(arg.star or arg.keyword for arg in call.args):
        return call
    callee = call.func
    if isinstance(callee, cst.Lambda) and len(callee.params.params) == len(call.args):
        pairs = zip(callee.params.params, call.args, strict=True)
        return _substituted(callee.body, {parameter.name.value: arg.value for parameter, arg in pairs})
    if isinstance(callee, cst.Call) and last_name(callee) == "partial" and callee.args and not call.args:
        return cst.Call(callee.args[0].value, callee.args[1:])
    return call


class _Substituter(cst.CSTTransformer):
    def __init__(self, values: Mapping[str, cst.BaseExpression]) -> None:
        self._values = values

    def leave_Name(self, original_node: cst.Name, updated_node: cst.Name) -> cst.BaseExpression:
        return operand(self._values.get(original_node.value, updated_node))

    def leave_Attribute(self, original_node: cst.Attribute, updated_node: cst.Attribute) -> cst.Attribute:
        return updated_node.with_changes(attr=original_node.attr)

    def leave_Arg(self, original_node: cst.Arg, updated_node: cst.Arg) -> cst.Arg:
        return updated_node.with_changes(keyword=original_node.keyword)
