"""Rewrites a repo's code as it is imported, so that `f(x)` and `a @ b` ask a hook what to call."""

import ast
import builtins
import operator
import re
from collections.abc import Callable, Collection
from pathlib import Path
from types import CodeType
from typing import Any

from kaudit.auditor.ipc.traces import Place
from kaudit.auditor.worker.emulation.patching import Patches
from kaudit.auditor.worker.trace.blocks import with_loops_as_calls
from kaudit.auditor.worker.trace.stacks import Stacks

Hook = Callable[[str, Any], Any]
"""Gets a site and a callable, and returns what to call. For a loop over a `range`, the callable is `iter`."""

_HOOK, _OPERATORS, _SHOW, _PICK = "_kaudit_call", "_kaudit_operators", "_kaudit_show", "_kaudit_pick"
_ITER = "_kaudit_iter"
_BINARY = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.MatMult: "matmul", ast.Pow: "pow"}
_READ_THEIR_CALLER = {"super", "locals", "globals", "vars", "dir", "eval", "exec", "_getframe", "currentframe", "stack"}
_PLAIN = {"range", "len", "isinstance", "int", "float", "enumerate", "zip", "iter", "getattr", "hasattr", "namedtuple"}
_DEVICE_CODE = re.compile(r"jit|kernel|prim_func|script|vectorize|constexpr")


def place_of(site: str) -> Place:
    path, line, _ = site.rsplit(":", 2)
    return Place(path=path, line=int(line))


def compile_rewritten(tree: ast.Module, file: Path) -> CodeType:
    return compile(ast.fix_missing_locations(tree), file, "exec", dont_inherit=True)


class Instrumenter:
    def __init__(self, root: Path, hook: Hook, sites: Collection[str] | None = None) -> None:
        """With `sites`, all other code runs at its own speed."""
        self.root, self.stacks = root, Stacks(root)
        self.command = ""
        """That of the script which is running."""
        self.show: Callable[[str, Any], Any] = lambda site, value: value
        self.pick: Callable[[Any], Any] = lambda value: value
        self._hook = hook
        self._sites = sites

    def install(self, patches: Patches) -> None:
        hooks = {_HOOK: self._hook, _OPERATORS: operator, _SHOW: self.show, _PICK: self.pick, _ITER: iter}
        vars(builtins).update(hooks)  # These stay, since rewritten functions outlive the script.
        patches.compile_imports(self.stacks.relative, self.compile)

    @staticmethod
    def bypass() -> None:
        vars(builtins)[_HOOK] = lambda site, function: function

    def compile(self, file: Path) -> CodeType:
        return self.compile_tree(ast.parse(file.read_bytes(), file), file)

    def compile_tree(self, tree: ast.Module, file: Path) -> CodeType:
        tree = _Rewriter(self.stacks.relative(str(file)) or file.name, self._sites).visit(with_loops_as_calls(tree))
        return compile_rewritten(tree, file)

    def statement(self, text: str, place: Place) -> str:
        """For the code in a string that `timeit` is given at `place`."""
        return ast.unparse(_Rewriter(place.path, self._sites, place.line).visit(ast.parse(text)))


class _Rewriter(ast.NodeTransformer):
    def __init__(self, path: str, sites: Collection[str] | None, line: int | None = None) -> None:
        self._path = path
        self._sites = sites
        self._line = line
        self._called: ast.expr | None = None

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        # Compilers of device code read the function's source or bytecode.
        names = (ast.unparse(each.func if isinstance(each, ast.Call) else each) for each in node.decorator_list)
        if not any(map(_DEVICE_CODE.search, names)):
            node.body = [self.visit(statement) for statement in node.body]
        return node

    def visit_MatchValue(self, node: ast.MatchValue) -> ast.AST:
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        node.value = node.value and self.visit(node.value)
        return node

    def visit_FormattedValue(self, node: ast.FormattedValue) -> ast.AST:
        site, node.value = self._site(node), self.visit(node.value)
        if site and self._sites is None and self._line is None:
            node.value = ast.Call(ast.Name(_SHOW, ast.Load()), [ast.Constant(site), node.value], [])
        return node

    def visit_For(self, node: ast.For) -> ast.AST:
        counts = isinstance(node.iter, ast.Call) and getattr(node.iter.func, "id", None) == "range"
        self.generic_visit(node)
        if counts and (site := self._site(node.iter)):
            each = ast.copy_location(ast.Name(_ITER, ast.Load()), node.iter)
            node.iter = ast.copy_location(ast.Call(_hooked(site, each), [node.iter], []), node.iter)
        return node

    def visit_Subscript(self, node: ast.Subscript | ast.Attribute) -> ast.AST:
        """Shows the tracer which part of a call's result is taken."""
        whole = node.value
        while isinstance(whole, ast.Subscript | ast.Attribute):
            whole = whole.value
        picks = isinstance(whole, ast.Call) and isinstance(node.ctx, ast.Load) and node is not self._called
        self.generic_visit(node)
        if picks and self._sites is None:
            return ast.copy_location(ast.Call(ast.Name(_PICK, ast.Load()), [node], []), node)
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        return self.visit_Subscript(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        site, name = self._site(node), getattr(node.func, "id", None) or getattr(node.func, "attr", None)
        plain = name in _READ_THEIR_CALLER and (name != "stack" or not node.args)
        if isinstance(node.func, ast.Attribute) and (node.func.end_lineno or 0) > node.lineno:
            # As Python does for a method, so that the line is the same whether or not the call is rewritten.
            node.lineno, node.col_offset = node.func.end_lineno or node.lineno, 0
        self._called = node.func
        self.generic_visit(node)
        if site and not plain and not (isinstance(node.func, ast.Name) and name in _PLAIN):
            node.func = _hooked(site, node.func)
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        site, name = self._site(node), _BINARY.get(type(node.op))
        self.generic_visit(node)
        if not (site and name):
            return node
        function = ast.Attribute(ast.Name(_OPERATORS, ast.Load()), name, ast.Load())
        return ast.copy_location(ast.Call(_hooked(site, function), [node.left, node.right], []), node)

    def _site(self, node: ast.expr) -> str | None:
        site = f"{self._path}:{self._line or node.lineno}:{node.col_offset}-{node.end_lineno}-{node.end_col_offset}"
        return site if self._sites is None or site in self._sites else None


def _hooked(site: str, function: ast.expr) -> ast.expr:
    return ast.copy_location(ast.Call(ast.Name(_HOOK, ast.Load()), [ast.Constant(site), function], []), function)
