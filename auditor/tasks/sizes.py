"""Which numbers decide a task's size, and whether a candidate could depend on them."""

import ast
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from kaudit.auditor.tasks.files import parse_module
from kaudit.auditor.tasks.formulas import whole_number
from kaudit.auditor.tasks.task import Shape, Task

Sizes = dict[str, Any]
"""Each value is a whole number or a list of them."""

_LONGEST_LIST = 256


def declared_sizes(task: Task, shape: Shape) -> Sizes:
    """The shape's whole numbers, and the module-level ones that the generators read. Derived sizes follow these."""
    found: dict[str, object] = {}
    tree = parse_module(task.file(task.inputs))
    functions = (each for each in tree.body if isinstance(each, ast.FunctionDef) and each.name == task.inputs.name)
    # Where a generator is told its sizes, the numbers around it are part of the op.
    is_told = any({argument.arg for argument in each.args.args} - {"device", "seed"} for each in functions)
    if task.inputs.module is None and not is_told:
        used = _reached(tree, {entry.name for entry in (task.inputs, task.init_inputs) if entry})
        found = {name: constant(value) for name, value in assignments(tree) if name in used}
    sizes: Sizes = {}
    for name, value in (found | shape).items():
        if type(value) is int or (isinstance(value, list) and all(type(each) is int for each in value)):
            sizes[name] = value
    return sizes


def names_no_size(task: Task) -> bool:
    """Whether the candidate is one file of plain torch, with no number that could tie it to the declared size."""
    if task.candidate.module or task.settings.build or not task.candidate.path.endswith(".py"):
        return False
    reference, candidate = (parse_module(task.file(entry)) for entry in (task.reference, task.candidate))
    # Its copy of the task's own sizes is scaled with them.
    shared = {ast.dump(statement) for statement in reference.body if not isinstance(statement, ast.ClassDef)}
    classes = (statement for statement in reference.body if isinstance(statement, ast.ClassDef))
    harmless = {node.value for each in classes for node in ast.walk(each) if isinstance(node, ast.Constant)}
    for node in (node for each in candidate.body if ast.dump(each) not in shared for node in ast.walk(each)):
        match node:
            case ast.Constant(value=int() | float() as number):
                if number and number not in harmless and not 0.25 < abs(number) < 4:
                    return False
            case ast.BinOp(op=ast.Pow() | ast.LShift(), left=ast.Constant()):
                return False
            case ast.Import() | ast.ImportFrom():
                modules = [node.module or ""] if isinstance(node, ast.ImportFrom) else [a.name for a in node.names]
                if any(name.partition(".")[0] not in {"torch", *sys.stdlib_module_names} for name in modules):
                    return False
    return True


def assignments(tree: ast.Module) -> Iterator[tuple[str, ast.expr]]:
    def pairs(target: ast.expr, value: ast.expr) -> Iterator[tuple[str, ast.expr]]:
        if isinstance(target, ast.Name):
            yield target.id, value
        elif isinstance(target, ast.Tuple):
            parts = value.elts if isinstance(value, ast.Tuple) else [ast.Starred(value)] * len(target.elts)
            for one, part in zip(target.elts, parts, strict=False):
                yield from pairs(one, part)

    for statement in tree.body:
        if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value is not None:
            for target in statement.targets if isinstance(statement, ast.Assign) else [statement.target]:
                yield from pairs(target, statement.value)


def _reached(tree: ast.Module, starts: set[str]) -> set[str]:
    definitions: list[tuple[str, ast.AST]] = [*assignments(tree)]
    definitions += [(each.name, each) for each in tree.body if isinstance(each, ast.FunctionDef)]
    reached: set[str] = set()
    while starts:
        reached |= starts
        nodes = (node for name, body in definitions if name in starts for node in ast.walk(body))
        starts = {node.id for node in nodes if isinstance(node, ast.Name)} - reached
    return reached


def constant(value: ast.expr) -> int | list[int] | None:
    if any(isinstance(node, ast.Div) or isinstance(getattr(node, "value", 0), float) for node in ast.walk(value)):
        return None
    try:
        match value:
            case ast.Tuple(elts=items) | ast.List(elts=items):
                return [whole_number(item, {}) for item in items]
            case ast.BinOp(left=ast.List(elts=items), op=ast.Mult(), right=ast.Constant(value=int(count))):
                return [whole_number(item, {}) for item in items] * count if count <= _LONGEST_LIST else None
        return whole_number(value, {})
    except ValueError:
        return None


MOST_COUNTED_OPS = 50_000
"""A worker stops counting the work of a call here."""


@dataclass(frozen=True)
class Fit:
    declared: Shape
    shape: Shape
    original: Sizes
    """The declared values of the sizes that were scaled."""
    reason: str = ""
    allows_spot_check: bool = False
    """A few calls at the declared size fit."""

    @property
    def is_scaled(self) -> bool:
        return bool(self.original)
