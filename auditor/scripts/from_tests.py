"""Proposes tasks from a repo's own tests: two functions whose results one test holds to be close. Executes nothing."""

import ast
import builtins
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from kaudit.auditor.source.naming import leaning
from kaudit.auditor.tasks.files import parse_module, read_module, repo_files, top_level_names

_CHECKS = {"assert_close", "allclose", "assert_allclose"}
_KNOWN = {"torch", "math", *vars(builtins)}


@dataclass(frozen=True)
class Proposal:
    source: str
    """The test's file and line."""
    reference: str
    candidate: str
    generator: str | None
    """The body of a function that makes the arguments, if the test makes them from torch alone."""
    outputs: tuple[int, ...]
    in_place: bool


def proposals(root: Path) -> list[Proposal]:
    found: dict[tuple[str, str], Proposal] = {}
    for file in repo_files(root):
        if re.fullmatch(r"test_.*\.py|.*_test\.py", file.name):
            for proposal in _TestFile(root, file, parse_module(file)).proposals():
                found.setdefault((proposal.reference, proposal.candidate), proposal)
    return list(found.values())


def _names(node: ast.AST, context: type = ast.Load) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, context)}


class _TestFile:
    def __init__(self, root: Path, file: Path, tree: ast.Module) -> None:
        self._root, self._file, self._tree = root, file, tree
        self._imported: dict[str, str] = {}
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                for alias in node.names:
                    head = alias.name.partition(".")[0]
                    self._imported[alias.asname or head] = alias.name if alias.asname else head
            elif isinstance(node, ast.ImportFrom) and node.module:
                self._imported |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}

    def proposals(self) -> Iterator[Proposal]:
        for test in ast.walk(self._tree):
            if isinstance(test, ast.FunctionDef) and test.name.startswith("test"):
                for check in ast.walk(test):
                    named = isinstance(check, ast.Call) and ast.unparse(check.func).rpartition(".")[2] in _CHECKS
                    if named and isinstance(check, ast.Call) and (proposal := self._proposal(test, check)):
                        yield proposal

    def _proposal(self, test: ast.FunctionDef, check: ast.Call) -> Proposal | None:
        earlier = [
            each for each in (*self._tree.body, *test.body) if each.lineno < check.lineno or each not in test.body
        ]
        calls = [call for value in check.args[:2] if (call := _made_by(value, earlier))]
        entries = [self._entry(call.func) for call in calls]
        if len(calls) != 2 or not (entries[0] and entries[1]) or entries[0] == entries[1]:
            return None
        # `assert_close(actual, expected)` decides where the names do not.
        sides = sorted(zip(calls, map(str, entries), strict=True), key=lambda side: leaning(side[1]))
        (ours, candidate), (theirs, reference) = sides
        same = [_bare(each) for each in ours.args] == [_bare(each) for each in theirs.args]
        same &= [ast.dump(each) for each in ours.keywords] == [ast.dump(each) for each in theirs.keywords] == []
        written = self._written(candidate)
        return Proposal(
            source=f"{self._file.relative_to(self._root).as_posix()}:{check.lineno}",
            reference=reference,
            candidate=candidate,
            generator=_generator(test, theirs, earlier) if same else None,
            outputs=tuple(position for position in written if position in self._written(reference) and position > 0),
            in_place=bool(written),
        )

    def _entry(self, function: ast.expr) -> str | None:
        head, dot, rest = ast.unparse(function).partition(".")
        if not dot and head not in self._imported:
            own = head in top_level_names(read_module(self._file))
            return f"{self._file.relative_to(self._root).as_posix()}:{head}" if own else None
        module, _, name = f"{self._imported.get(head, '')}{dot}{rest}".rpartition(".")
        if not all(part.isidentifier() for part in (*module.split("."), name)):
            return None
        if module.partition(".")[0] == "torch":
            return f"{module}:{name}"
        for folder in (self._file.parent, self._root, self._root / "src"):
            for ending in (".py", "/__init__.py"):
                if (file := folder / (module.replace(".", "/") + ending)).is_file():
                    return f"{file.relative_to(self._root).as_posix()}:{name}"
        return None

    def _written(self, entry: str) -> list[int]:
        """The arguments that it declares it writes: by `mutates_args`, by `out`, or by its name's underscore."""
        path, _, name = entry.partition(":")
        body = parse_module(self._root / path).body
        found = next((each for each in body if isinstance(each, ast.FunctionDef) and each.name == name), None)
        declared = {"out"}
        for keyword in (each for decorator in (found.decorator_list if found else ()) for each in ast.walk(decorator)):
            if isinstance(keyword, ast.keyword) and keyword.arg == "mutates_args":
                declared |= {str(each.value) for each in ast.walk(keyword) if isinstance(each, ast.Constant)}
        parameters = [each.arg for each in found.args.args] if found else []
        positions = [position for position, parameter in enumerate(parameters) if parameter in declared]
        return positions or [0] * bool(re.search(r"[^_]_$|in_?place", name))


def _made_by(value: ast.expr, earlier: list[ast.stmt]) -> ast.Call | None:
    if not isinstance(value, ast.Name):
        return value if isinstance(value, ast.Call) else None
    for statement in reversed(earlier):
        if isinstance(statement, ast.Assign | ast.Expr) and isinstance(call := statement.value, ast.Call):
            fills = isinstance(statement, ast.Expr) and value.id in map(ast.unparse, call.args)
            if fills or value.id in _names(statement, ast.Store):
                return call
    return None


def _bare(argument: ast.expr) -> str:
    """Without what tells one arm's copy of an argument from the other's."""
    return re.sub(r"\.(clone|detach)\(\)|_?(ref|expected|actual)_?", "", ast.unparse(argument))


def _generator(test: ast.FunctionDef, call: ast.Call, earlier: list[ast.stmt]) -> str | None:
    needed, lines = {name for argument in call.args for name in _names(argument)}, list[str]()
    outer, inner = ([each for each in earlier if (each in test.body) == side] for side in (False, True))
    for statement in reversed([*outer, *_parameters(test), *inner]):
        if isinstance(statement, ast.Assign) and needed & (made := _names(statement, ast.Store)):
            needed = needed - made | _names(statement.value)
            lines.insert(0, ast.unparse(statement))
    return None if needed - _KNOWN else "\n".join([*lines, f"return [{', '.join(map(ast.unparse, call.args))}]"])


def _parameters(test: ast.FunctionDef) -> Iterator[ast.stmt]:
    """The last case of each `parametrize`, which is usually the largest, as an assignment."""
    for decorator in test.decorator_list:
        match decorator:
            case ast.Call(
                func=ast.Attribute(attr="parametrize"),
                args=[ast.Constant(value=str(names)), ast.List(elts=[*_, last]) | ast.Tuple(elts=[*_, last])],
            ) if re.fullmatch(r"[\w, ]+", names):
                yield ast.parse(f"{names.strip()} = {ast.unparse(last)}").body[0]
