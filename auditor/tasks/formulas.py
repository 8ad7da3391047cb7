"""Arithmetic from task files, worked out without `eval`."""

import ast
import operator
from collections.abc import Callable, Mapping
from typing import Any

_LARGEST = 1 << 64
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.LShift: operator.lshift,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}


def whole_number(formula: str | ast.expr, names: Mapping[str, int]) -> int:
    """Raises ValueError, with the cause, for anything but arithmetic that gives a whole number."""
    try:
        value = _value(ast.parse(formula.strip(), mode="eval").body if isinstance(formula, str) else formula, names)
    except (SyntaxError, RecursionError, MemoryError):
        raise ValueError("it is not arithmetic") from None
    except (ArithmeticError, TypeError) as error:
        raise ValueError(str(error)) from None
    if value != int(value):
        raise ValueError(f"it gives {value:g}, which is not a whole number")
    return int(value)


def _value(node: ast.expr, names: Mapping[str, int]) -> float:
    match node:
        case ast.Constant(value=int() | float() as value) if not isinstance(value, bool):
            pass
        case ast.Name(id=name):
            if name not in names:
                raise ValueError(f"`{name}` has no value")
            value = names[name]
        case ast.UnaryOp() if type(node.op) in _OPERATORS:
            value = _OPERATORS[type(node.op)](_value(node.operand, names))
        case ast.BinOp() if type(node.op) in _OPERATORS:
            left, right = _value(node.left, names), _value(node.right, names)
            if isinstance(node.op, ast.Pow | ast.LShift) and abs(right) > 64:
                raise ValueError("it gives too large a number")
            value = _OPERATORS[type(node.op)](left, right)
        case _:
            raise ValueError("it may hold only numbers, names and + - * / // % **")
    if not -_LARGEST < value < _LARGEST:
        raise ValueError("it gives too large a number")
    return value
