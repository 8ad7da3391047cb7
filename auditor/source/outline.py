"""The statements of a kernel's Python files: which of them never ran, and at which sizes the code decides."""

import ast
import operator
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property

from kaudit.auditor.model import Coverage, UnrunCode
from kaudit.auditor.model.coverage import UnrunKind

_Function = ast.FunctionDef | ast.AsyncFunctionDef
_CALLED_BY_TORCH = {"__init__", "__call__", "forward", "backward", "setup_context"}
_DECISIONS = (ast.If, ast.IfExp, ast.While, ast.BoolOp, ast.Try, ast.Match, ast.For, ast.comprehension)
_DEVICE_WORDS = re.compile(r"cuda|cpu|hip|xpu|npu|mps|device|capability|sm_?\d|has_triton|is_available", re.IGNORECASE)
_MUTATORS = {"append", "extend", "pop", "popleft", "setdefault", "update", "add", "put", "insert", "setattr", "next"}
_ARITHMETIC = {ast.Mult: operator.mul, ast.LShift: operator.lshift, ast.Pow: operator.pow, ast.Add: operator.add}
_THRESHOLDS = range(4, 1 << 40)


class Outline:
    def __init__(self, modules: Mapping[str, ast.Module], entry: str) -> None:
        """`entry` names the kernel's function or class. Only code that it can reach by names is looked at."""
        self._entry = entry
        self._definitions: dict[str, list[tuple[str, ast.stmt]]] = defaultdict(list)
        for path, module in modules.items():
            for node in _outside_functions(module):
                targets = node.targets if isinstance(node, ast.Assign) else []
                names = [node.name] if isinstance(node, _Function | ast.ClassDef) else list(_names(targets))
                if isinstance(node, ast.ImportFrom):
                    names = [alias.asname for alias in node.names if alias.asname]
                for name in names:
                    self._definitions[name].append((path, node))

    @cached_property
    def _reachable(self) -> list[ast.stmt]:
        found: dict[ast.stmt, None] = {}
        pending = self._entry.split(".")
        while pending:
            for _, node in self._definitions.get(pending.pop(), ()):
                if node not in found:
                    found[node] = None
                    pending += _names([node])
        return list(found)

    def _nodes(self) -> Iterator[ast.AST]:
        return (node for definition in self._reachable for node in ast.walk(definition))

    @property
    def is_straight(self) -> bool:
        """Every call runs all of its lines."""
        has_backward = any(isinstance(node, _Function) and node.name == "backward" for node in self._nodes())
        return not (has_backward or any(isinstance(node, _DECISIONS) for node in self._nodes()))

    @property
    def keeps_state(self) -> bool:
        """Whether one call could leave something for the next."""
        functions = (node for node in self._nodes() if isinstance(node, _Function) and node.name != "__init__")
        for function in functions:
            own = {node.id for node in ast.walk(function) if isinstance(node, ast.Name) and type(node.ctx) is ast.Store}
            for node in ast.walk(function):
                is_store = isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store)
                calls = set(_names([node.func])) if isinstance(node, ast.Call) else set()
                if isinstance(node, ast.Global | ast.Nonlocal) or calls & _MUTATORS:
                    return True
                if is_store and not own.intersection(_names([getattr(node, "value", node)])):
                    return True
        return False

    def thresholds(self) -> list[int]:
        """The whole numbers that something is compared with."""
        sides = (
            side for node in self._nodes() if isinstance(node, ast.Compare) for side in (node.left, *node.comparators)
        )
        return sorted({value for value in map(self._number, sides) if value is not None and value in _THRESHOLDS})

    def _number(self, node: ast.AST, depth: int = 0) -> int | None:
        match node:
            case ast.Constant(value=int(value) | float(value)) if abs(value) < _THRESHOLDS.stop and value == int(value):
                return int(value)
            case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC and depth < 8:
                one, other = self._number(left, depth + 1), self._number(right, depth + 1)
                if one is not None and other is not None and (isinstance(op, ast.Mult | ast.Add) or 0 <= other < 64):
                    return int(_ARITHMETIC[type(op)](one, other))
            case ast.Name(id=name) | ast.Attribute(attr=name) if depth < 8:
                values = (self._number(value, depth + 1) for value in self._assigned.get(name, ()))
                return next((value for value in values if value is not None), None)
        return None

    @cached_property
    def _assigned(self) -> dict[str, list[ast.expr]]:
        assigned = defaultdict(list)
        for node in self._nodes():
            if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
                for name in _names(node.targets if isinstance(node, ast.Assign) else [node.target]):
                    assigned[name].append(node.value)
            elif isinstance(node, ast.arguments):
                for argument, default in zip(node.args[::-1], node.defaults[::-1], strict=False):
                    assigned[argument.arg].append(default)
        return assigned

    def unrun(self, ran: Mapping[str, Collection[int]], *, sees_device_code: bool) -> list[UnrunCode]:
        """Code that is only called from an error path, or from code for another device, is of that kind too."""
        found: list[UnrunCode] = []
        pending: list[tuple[str, UnrunKind]] = [(name, "code") for name in self._entry.split(".")]
        visited: set[ast.stmt] = set()

        def visit(path: str, block: list[ast.stmt], kind: UnrunKind) -> None:
            if block and isinstance(block[-1], ast.Raise):
                kind = "error path" if kind == "code" and not _has_run(block[0], ran.get(path, ())) else kind
            for node in filter(_makes_code, block):
                if not _has_run(node, ran.get(path, ())):
                    found.append(
                        UnrunCode(path=path, first=node.lineno, last=node.end_lineno or node.lineno, kind=kind)
                    )
                    pending.extend((name, kind) for name in _names([node]))
                    continue
                pending.extend((name, "code") for name in _names(_header(node)))
                asks_device = isinstance(node, ast.If) and _DEVICE_WORDS.search(" ".join(_words(node.test)))
                for inner in _blocks(node):
                    is_handler = any(inner is each.body for each in getattr(node, "handlers", ()))
                    visit(path, inner, "error path" if is_handler else "another device" if asks_device else "code")
                if asks_device and isinstance(node, ast.If) and isinstance(node.body[-1], ast.Return):
                    kind = "another device" if _has_run(node.body[-1], ran.get(path, ())) else kind

        while pending:
            name, kind = pending.pop(next((n for n, each in enumerate(pending) if each[1] == "code"), 0))
            for path, node in (each for each in self._definitions.get(name, ()) if each[1] not in visited):
                visited.add(node)
                if isinstance(node, ast.ClassDef):
                    # Methods are known by name alone, so those that torch calls are taken from this class only.
                    methods = (each for each in node.body if isinstance(each, _Function))
                    for method in (each for each in methods if each.name in _CALLED_BY_TORCH):
                        visit(path, method.body, kind)
                    pending.extend((each, kind) for each in _names(node.bases))
                elif not isinstance(node, _Function):
                    pending.extend((each, kind) for each in _names([node]))
                elif sees_device_code or "jit" not in set(_names(node.decorator_list)):
                    visit(path, node.body, kind)
                else:
                    visit(path, node.body, "not measured")
        return _joined(found)


def never_run(first: Coverage, second: Coverage) -> Coverage:
    """What neither reached."""
    common = (
        one.model_copy(update={"first": max(one.first, other.first), "last": min(one.last, other.last)})
        for one in first.unrun
        for other in second.unrun
        if one.path == other.path and one.first <= other.last and other.first <= one.last
    )
    unrun = tuple(common)
    return Coverage(unrun=unrun, shapes_to_add=first.shapes_to_add if unrun else ())


def _outside_functions(parent: ast.AST) -> Iterator[ast.stmt]:
    for node in ast.iter_child_nodes(parent):
        is_torchs = isinstance(parent, ast.ClassDef) and getattr(node, "name", "") in _CALLED_BY_TORCH
        if isinstance(node, ast.stmt) and not is_torchs:
            yield node
        if not isinstance(node, _Function | ast.expr):
            yield from _outside_functions(node)


def _names(nodes: Iterable[ast.AST]) -> Iterator[str]:
    for node in (inner for outer in nodes for inner in ast.walk(outer)):
        if isinstance(node, ast.Name | ast.Attribute | ast.alias):
            yield node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else node.name


def _words(test: ast.expr) -> Iterator[str]:
    yield from _names([test])
    yield from (node.value for node in ast.walk(test) if isinstance(node, ast.Constant) and isinstance(node.value, str))


def _blocks(node: ast.stmt) -> list[list[ast.stmt]]:
    parts = [*getattr(node, "handlers", ()), *getattr(node, "cases", ())]
    own = [getattr(node, field, []) for field in ("body", "orelse", "finalbody")]
    return [block for block in (*own, *(part.body for part in parts)) if block]


def _header(node: ast.stmt) -> list[ast.AST]:
    return [
        each
        for each in ast.iter_child_nodes(node)
        if not isinstance(each, ast.stmt | ast.excepthandler | ast.match_case)
    ]


def _has_run(node: ast.stmt, lines: Collection[int]) -> bool:
    return any(line in lines for line in range(node.lineno, (node.end_lineno or node.lineno) + 1))


def _makes_code(node: ast.stmt) -> bool:
    is_text = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    is_declaration = isinstance(node, ast.AnnAssign) and node.value is None
    return not (is_text or is_declaration or isinstance(node, ast.Pass | ast.Global | ast.Nonlocal))


def _joined(spans: list[UnrunCode]) -> list[UnrunCode]:
    joined: list[UnrunCode] = []
    for span in sorted(spans, key=lambda each: (each.path, each.first)):
        if joined and (joined[-1].path, joined[-1].kind, joined[-1].last + 1) == (span.path, span.kind, span.first):
            span = joined.pop().model_copy(update={"last": span.last})
        joined.append(span)
    return joined
