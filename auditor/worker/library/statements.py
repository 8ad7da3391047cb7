"""Rewrites a repo's test files as they are imported, so that a test goes on after an assertion has failed."""

import ast
import builtins
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from types import CodeType

from kaudit.auditor.tasks.library_tests import is_test_code
from kaudit.auditor.worker.emulation.patching import Patches
from kaudit.auditor.worker.trace.instrument import compile_rewritten
from kaudit.auditor.worker.trace.stacks import Stacks

_GUARD = "_kaudit_statement"


def guard_statements(patches: Patches, stacks: Stacks, guard: Callable[[bool], AbstractContextManager[None]]) -> None:
    """`guard` surrounds each assertion, for which it is given True, and each call that is a statement."""
    vars(builtins)[_GUARD] = guard
    patches.compile_imports(lambda file: (path := stacks.relative(file)) and is_test_code(path), _compiled)


def _compiled(file: Path) -> CodeType:
    return compile_rewritten(_Guarding().visit(ast.parse(file.read_bytes(), file)), file)


class _Guarding(ast.NodeTransformer):
    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        return _guarded(node, asserts=True)

    def visit_Expr(self, node: ast.Expr) -> ast.AST:
        return _guarded(node, asserts=False) if isinstance(node.value, ast.Call) else node


def _guarded(node: ast.stmt, *, asserts: bool) -> ast.AST:
    guard = ast.Call(ast.Name(_GUARD, ast.Load()), [ast.Constant(asserts)], [])
    return ast.copy_location(ast.With([ast.withitem(guard)], [node]), node)
