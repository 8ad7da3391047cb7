"""Finds the files that use an edited name. Imports alone say little: in a library most files import each other."""

import ast
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_DEFINITIONS = (*_FUNCTIONS, ast.ClassDef)


class Influence(NamedTuple):
    users: set[str]
    """The files that use what was edited."""
    acting: set[str]
    """Those that run it, or differ themselves, as they are imported. Each file that imports one may be affected."""


class _Statement(NamedTuple):
    defines: set[str]
    uses: set[str]
    runs: set[str]


def influence(
    before: Mapping[str, ast.Module], after: Mapping[str, ast.Module], imports: Callable[[str], Collection[str]]
) -> Influence:
    """`before` holds the changed files as they were, and `after` those and all that import them."""
    found = Influence(set(before), set())
    edited: dict[str, set[str]] = {}
    for path, old in before.items():
        if list(_outline(old)) != list(_outline(after[path])):
            found.acting.add(path)
        kept = set(map(ast.dump, old.body))
        edited[path] = {name for each in after[path].body if ast.dump(each) not in kept for name in _defined(each)}
    statements = {path: list(_statements(tree)) for path, tree in after.items()}
    pending = list(edited)
    while pending:
        source = pending.pop()
        for path in (path for path in after if source in imports(path)):
            using = [each for each in statements[path] if not edited[source].isdisjoint(each.uses)]
            found.users.update([path] * bool(using))
            found.acting.update(path for each in using if not edited[source].isdisjoint(each.runs))
            if more := {name for each in using for name in each.defines} - edited.setdefault(path, set()):
                edited[path] |= more
                pending.append(path)
    return found


def _statements(tree: ast.Module) -> Iterator[_Statement]:
    for statement in tree.body:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            for alias in statement.names:
                yield _Statement({alias.asname or alias.name}, {alias.name}, set())
            continue
        nodes = list(_on_import(statement))
        calls = [each for each in nodes if isinstance(each, ast.Call)]
        decorators = [each for node in nodes for each in getattr(node, "decorator_list", ())]
        yield _Statement(_defined(statement), _words(statement), set().union(*map(_words, (*calls, *decorators))))


def _on_import(node: ast.AST) -> Iterator[ast.AST]:
    """All but the bodies of functions."""
    yield node
    skipped = node.body if isinstance(node, _FUNCTIONS) else ()
    for child in ast.iter_child_nodes(node):
        if child not in skipped:
            yield from _on_import(child)


def _outline(tree: ast.Module) -> Iterator[object]:
    for node in _on_import(tree):
        children = sum(1 for _ in ast.iter_child_nodes(node)) - len(node.body if isinstance(node, _FUNCTIONS) else ())
        plain = [value for _, value in ast.iter_fields(node) if not isinstance(value, ast.AST | list)]
        yield type(node), children, repr(plain)


def _defined(statement: ast.stmt) -> set[str]:
    if isinstance(statement, _DEFINITIONS):
        return {statement.name}
    nodes = list(_on_import(statement))
    stored = (each for each in nodes if isinstance(getattr(each, "ctx", None), ast.Store))
    named = {each.name for each in nodes if isinstance(each, _DEFINITIONS)}
    aliases = {each.asname for each in nodes if isinstance(each, ast.alias) and each.asname}
    return named.union(aliases, *map(_words, stored))


def _words(node: ast.AST) -> set[str]:
    """With strings that could be given to `getattr`."""
    fields = (value for each in ast.walk(node) for _, value in ast.iter_fields(each))
    return {value for value in fields if isinstance(value, str) and re.fullmatch(r"\w+", value)}
