"""Gives Python's syntax the meaning that Triton's compiler gives it.

Run as plain Python, `first and second` drops one of two masks, `min` picks one whole block, and a loop's variable has
no `.to`.
"""

# mypy: disable-error-code="import-untyped"

import ast
import builtins
import inspect
import sys
from collections.abc import Callable, Iterator
from functools import partial, reduce
from types import FunctionType
from typing import Any

import triton.language as tl
from triton.runtime.interpreter import interpreter_semantic

_HELPERS = "_triton_syntax"


def translate(function: FunctionType) -> Callable[..., Any]:
    """The function as the interpreter should run it, at the same lines of the same file."""
    try:
        lines, first_line = inspect.getsourcelines(function)
    except OSError:
        return function
    source = "".join(lines)
    # A block keeps the indentation valid, whatever comments and strings begin further left.
    indented = source[0].isspace()
    tree = ast.increment_lineno(ast.parse("if 1:\n" * indented + source), first_line - 1 - indented)
    definition = next(node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    definition.decorator_list, definition.returns, definition.args.defaults = [], None, []
    for parameter in ast.walk(definition.args):
        if isinstance(parameter, ast.arg):
            parameter.annotation = None
    names = {name: value for name, value in _BUILTINS.items() if name not in function.__globals__}
    names |= {**inspect.getclosurevars(function).nonlocals, _HELPERS: sys.modules[__name__]}
    maker = ast.parse(f"def make({', '.join(names)}): return _kernel")
    definition.name = "_kernel"
    maker.body[0].body.insert(0, _Translator().visit(definition))  # type: ignore[attr-defined]
    made: dict[str, Any] = {}
    code = compile(ast.fix_missing_locations(maker), function.__code__.co_filename, "exec", dont_inherit=True)
    exec(code, function.__globals__, made)
    translated: FunctionType = made["make"](**names)
    translated.__defaults__ = function.__defaults__
    return translated


def _helper(name: str, place: ast.AST, *args: ast.expr) -> ast.expr:
    callee = ast.Attribute(ast.Name(_HELPERS, ast.Load()), name, ast.Load())
    return ast.copy_location(ast.Call(callee, list(args), []), place)


class _Translator(ast.NodeTransformer):
    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        self.generic_visit(node)
        is_unpacked = isinstance(node.targets[0], ast.Tuple)
        node.value = _helper("unpacked" if is_unpacked else "assigned", node.value, node.value)
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        self.generic_visit(node)
        if node.value and "constexpr" not in ast.unparse(node.annotation):
            node.value = _helper("assigned", node.value, node.value)
        return node

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        self.generic_visit(node)
        later = (ast.Lambda(ast.arguments([], [], None, [], [], None, []), value) for value in node.values)
        return _helper("logical", node, ast.Constant(isinstance(node.op, ast.Or)), *later)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        return _helper("negated", node, node.operand) if isinstance(node.op, ast.Not) else node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        self.generic_visit(node)
        is_read = node.attr == "value" and isinstance(node.ctx, ast.Load)
        return _helper("value_of", node, node.value) if is_read else node


def assigned(value: Any) -> Any:
    """A number becomes a scalar tensor once it has a name."""
    value = value.value if isinstance(value, tl.constexpr) else value
    return interpreter_semantic.to_tensor(value) if isinstance(value, int | float) else value


def unpacked(values: Any) -> Any:
    return tuple(map(assigned, values)) if type(values) is tuple else values


def logical(is_or: bool, *operands: Callable[[], Any]) -> Any:
    """Constants cut the evaluation short. Tensors are combined element by element."""
    tensors = []
    for operand in operands:
        if isinstance(value := operand(), tl.tensor):
            tensors.append(value if value.dtype == tl.int1 else value != 0)
        elif bool(value) == is_or:
            return value
    return reduce(tl.tensor.logical_or if is_or else tl.tensor.logical_and, tensors) if tensors else value


def negated(value: Any) -> Any:
    return value == 0 if isinstance(value, tl.tensor) else not value


def value_of(constant: Any) -> Any:
    """The interpreter passes a `tl.constexpr` as the bare value."""
    return getattr(constant, "value", constant)


def steps(arg1: Any, arg2: Any = None, step: Any = None, *_: Any, **__: Any) -> Iterator[Any]:
    """`range` and `tl.range`, under the latter's names for its parameters."""
    given = (*((0, arg1) if arg2 is None else (arg1, arg2)), 1 if step is None else step)
    bounds = [interpreter_semantic.to_tensor(bound) for bound in given]
    kind = reduce(interpreter_semantic.integer_promote_impl, (bound.dtype for bound in bounds))
    return (interpreter_semantic.scalar_constant(index, kind) for index in range(*bounds))


def _extreme(of_constants: Callable[..., Any], name: str, *values: Any, **options: Any) -> Any:
    if any(isinstance(value, tl.tensor) for value in values):
        return reduce(partial(getattr(tl, name), **options), values)
    return of_constants(*values)


_BUILTINS = {
    "range": steps,
    "min": partial(_extreme, builtins.min, "minimum"),
    "max": partial(_extreme, builtins.max, "maximum"),
}
