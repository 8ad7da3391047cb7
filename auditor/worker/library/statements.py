"""Rewrites a repo's test files as they are imported, so that a test goes on after an assertion has failed."""

import ast
import builtins
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

from kaudit.auditor.tasks.library_tests import is_test_code

_GUARD = "_kaudit_statement"


class LenientTests(MetaPathFinder):
    def __init__(self, root: Path, guard: Callable[[bool], AbstractContextManager[None]]) -> None:
        """`guard` surrounds each assertion, for which it is given True, and each call that is a statement."""
        self._prefix = f"{root}/"
        vars(builtins)[_GUARD] = guard

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path)
        if spec is None or not isinstance(spec.loader, SourceFileLoader):
            return None
        file = spec.loader.path
        if not (file.startswith(self._prefix) and is_test_code(file.removeprefix(self._prefix))):
            return None
        spec.loader.get_code = lambda fullname: _compiled(file)  # type: ignore[method-assign]
        return spec


def _compiled(file: str) -> CodeType:
    tree = _Guarding().visit(ast.parse(Path(file).read_bytes(), file))
    code: CodeType = compile(ast.fix_missing_locations(tree), file, "exec", dont_inherit=True)
    return code


class _Guarding(ast.NodeTransformer):
    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        return _guarded(node, asserts=True)

    def visit_Expr(self, node: ast.Expr) -> ast.AST:
        return _guarded(node, asserts=False) if isinstance(node.value, ast.Call) else node


def _guarded(node: ast.stmt, *, asserts: bool) -> ast.AST:
    guard = ast.Call(ast.Name(_GUARD, ast.Load()), [ast.Constant(asserts)], [])
    return ast.copy_location(ast.With([ast.withitem(guard)], [node]), node)
