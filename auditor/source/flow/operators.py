"""Python's operators: folded for constants, recorded for tensors and times."""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from kaudit.auditor.source.flow import containers, device, tensors
from kaudit.auditor.source.flow.events import Action
from kaudit.auditor.source.flow.values import Kind, Origin, Value, choice, constant, derived, origin_of, sequence

if TYPE_CHECKING:
    from kaudit.auditor.source.flow.machine import Machine

OPERATORS: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "truediv",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.Pow: "pow",
    ast.LShift: "lshift",
    ast.RShift: "rshift",
    ast.BitAnd: "and_",
    ast.BitOr: "or_",
    ast.BitXor: "xor",
    ast.MatMult: "matmul",
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
}
STEP = "<step>"
"""The name of a constant that is one more or less than another."""
FOLDED = "<folded>"
MAX_FOLDED_TEXT = 4096
_PLAIN_FORMAT = re.compile(r"[^%]*(?:%[sd][^%]*)*")
_NEVER_NONE = (Kind.FUNCTION, Kind.CLASS, Kind.OBJECT, Kind.MODULE, Kind.PARTIAL)


def truth(value: Value) -> bool | None:
    """Whether a condition holds, if that is certain. What an earlier call left behind never is."""
    if value.origin & Origin.STATE:
        return None
    if value.kind == Kind.CONSTANT:
        return bool(value.data)
    if value.kind == Kind.CHOICE:
        found = {truth(option) for option in value.parts}
        return found.pop() if len(found) == 1 else None
    return True if value.kind in (Kind.FUNCTION, Kind.CLASS, Kind.PARTIAL) else None


def fold(function: Callable[..., Any], *operands: Value) -> Value | None:
    origin = 0
    for operand in operands:
        if operand.kind != Kind.CONSTANT:
            return None
        origin |= operand.origin
    if origin & (Origin.CODE | Origin.STATE):
        return None
    try:
        result = function(*(operand.data for operand in operands))
    except (ArithmeticError, TypeError, ValueError, LookupError):
        return None
    if isinstance(result, str | bytes):
        return Value(Kind.CONSTANT, "", operands, origin, result) if len(result) <= MAX_FOLDED_TEXT else None
    return constant(result, origin) if isinstance(result, int | float) and abs(result) < 2**128 else None


def _is_cheap(name: str, left: Value, right: Value) -> bool:
    """Folding must not be a way to make the auditor compute `10 ** 10 ** 10`."""
    if name in ("pow", "lshift"):
        return abs(right.number or 0) <= 128
    if isinstance(left.data, str | bytes) or isinstance(right.data, str | bytes):
        if name == "mod":
            return left.text is not None and _PLAIN_FORMAT.fullmatch(left.text) is not None
        return name != "mul" or abs(left.number or right.number or 0) <= 128
    return True


def binary(machine: Machine, name: str, left: Value, right: Value) -> Value:
    if left.kind == Kind.CONSTANT == right.kind and _is_cheap(name, left, right):
        folded = fold(getattr(operator, name), left, right)
        if folded:
            folded.name = STEP if name in ("add", "sub") and right.data == 1 else FOLDED
            return folded
    if machine.on_device:
        if name == "sub" and right.origin & Origin.NARROWED:
            machine.emit(Action.DEVICE, "operator.sub", None, (left, right))
        return device.combine(name, left, right)
    if left.kind == Kind.SEQUENCE and name in ("add", "mul"):
        if name == "add" and not left.slots and (tail := containers.known_items(right)) is not None:
            return sequence((*left.parts, *tail), left.name) if len(left.parts) < 256 else left
        items = left.items() + ([containers.any_item(right)] if name == "add" else [])
        return sequence((), left.name, choice(items))
    if tensors.is_tensor(left) or tensors.is_tensor(right) or left.is_input or right.is_input or name == "matmul":
        return tensors.apply(machine, f"operator.{name.rstrip('_')}", None, (left, right), {})
    result = derived(f"operator.{name}", (left, right))
    if result.origin & Origin.TIME:
        return machine.result(machine.emit(Action.ARITHMETIC, result.name, None, (left, right)))
    return result


def compare(machine: Machine, op: ast.cmpop, left: Value, right: Value) -> Value:
    if isinstance(op, ast.Is | ast.IsNot):
        return _same_object(left, right, isinstance(op, ast.Is))
    if isinstance(op, ast.In | ast.NotIn):
        items = containers.known_items(right) if right.name == "tuple" or right.parts else None
        if items is not None and (found := fold(lambda item, *held: item in held, left, *items)):
            return constant(found.data == isinstance(op, ast.In), found.origin)
        keys = containers.any_item(right) if right.kind == Kind.MAPPING and right.slots else right
        found = derived("<in>" if isinstance(op, ast.In) else "<not in>", (left, keys), -1)
        found.origin |= origin_of(right) & Origin.STATE
        if left.is_input:
            found.origin |= Origin.IDENTITY
        return found
    return binary(machine, OPERATORS[type(op)], left, right)


def _same_object(left: Value, right: Value, positive: bool) -> Value:
    name = "<is>" if positive else "<is not>"
    if left.kind == Kind.FUNCTION == right.kind and not (left.origin | right.origin) & Origin.STATE:
        return constant((left is right) == positive)
    if right.kind != Kind.CONSTANT:
        result = derived(name, (left, right), Origin.CONTROL)
        result.origin |= Origin.IDENTITY
        return result
    if not left.origin & Origin.STATE:
        if left.kind == Kind.CONSTANT:
            return constant((left.data is right.data) == positive, left.origin)
        if left.kind in (*_NEVER_NONE, Kind.SEQUENCE, Kind.MAPPING) or (left.tensor and not left.is_input):
            return constant(not positive)
        if left.event is not None and left.name.endswith(("Stream", "Event", "CUDAGraph")):
            return constant(not positive)
    return derived(name, (left, right), Origin.CONTROL | Origin.IDENTITY)
