"""Finds CUDA C++ in a repo without running it, for kernels whose build kaudit does not see."""

import ast
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from kaudit.auditor.ipc.compiled_code import Place
from kaudit.auditor.worker.compiled.units import Unit, inline_unit, torch_flags, with_flags

_TEXT_METHODS = ("replace", "format", "join", "strip", "lstrip", "rstrip")
_DEEPEST = 40
_UNKNOWN = (LookupError, TypeError, ValueError, ArithmeticError, AttributeError)


def written_units(root: Path, files: Sequence[str]) -> Iterator[Unit]:
    """A string that only a run could put together is left out."""
    options: dict[str, Any] = {}
    for path in files:
        if path.endswith(".py"):
            with suppress(OSError, SyntaxError, ValueError):
                text = (root / path).read_bytes()
                if b"__global__" not in text and b"cpp_extension" not in text:
                    continue
                module = _Module(ast.parse(text))
                options |= next((each for _, each in module.calls("load")), {})
                yield from _strings(module, path)
    for file in (root / path for path in files if path.endswith(".cu")):
        if file.is_file():
            yield with_flags(Unit(file.read_text(errors="replace"), file=file), _lenient_flags(options))


def _strings(module: "_Module", path: str) -> Iterator[Unit]:
    built = [(line, options) for line, options in module.calls("load_inline") if options.get("cuda_sources")]
    for line, options in built:
        yield inline_unit(options, Place(path=path, line=line))
    if not built:
        texts = {text: line for line, text in module.strings() if "__global__" in text}
        options = next((each for _, each in module.calls("load", "load_inline")), {})
        for text, line in texts.items():
            if not any(text in other and text != other for other in texts):
                yield with_flags(Unit(text, place=Place(path=path, line=line)), _lenient_flags(options))


def _lenient_flags(options: dict[str, Any]) -> list[str]:
    """It may not be torch that builds this."""
    return [flag for flag in torch_flags(options) if not flag.startswith("-D__CUDA_NO_")]


class _Module:
    """Folds expressions over literals. A name stands for the last value above it that can be folded."""

    def __init__(self, tree: ast.Module) -> None:
        self._nodes = list(ast.walk(tree))
        self._assigned: dict[str, list[ast.expr]] = {}
        self._folded: dict[ast.expr, Any] = {}
        for node in self._nodes:
            match node:
                case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                    self._assigned.setdefault(name, []).append(value)

    def calls(self, *names: str) -> Iterator[tuple[int, dict[str, Any]]]:
        """The line of each, and the arguments that are known."""
        for node in self._nodes:
            if isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] in names:
                given = dict(zip(("name", "cpp_sources", "cuda_sources"), node.args, strict=False))
                options = {}
                for name, value in (given | {each.arg or "": each.value for each in node.keywords}).items():
                    with suppress(*_UNKNOWN):
                        options[name] = self._flags(value) if name.startswith("extra_") else self._fold(value)
                if options.keys() & {"name", "cuda_sources", "extra_cuda_cflags"}:
                    yield node.lineno, options

    def strings(self) -> Iterator[tuple[int, str]]:
        arguments = (each for node in self._nodes if isinstance(node, ast.Call) for each in node.args)
        for node in (*(value for values in self._assigned.values() for value in values), *arguments):
            with suppress(*_UNKNOWN):
                if isinstance(text := self._fold(node), str):
                    yield node.lineno, text

    def _flags(self, node: ast.expr, depth: int = 0) -> list[str]:
        """Those of a list's items that are known."""
        match node:
            case ast.List(parts) | ast.Tuple(parts):
                return [flag for part in parts for flag in self._flags(part, depth + 1)]
            case ast.BinOp(left, ast.Add(), right) if not isinstance(left, ast.Constant):
                return self._flags(left, depth + 1) + self._flags(right, depth + 1)
            case ast.Name() if depth < _DEEPEST:
                return next((self._flags(value, depth + 1) for value in self._values(node)), [])
        with suppress(*_UNKNOWN):
            return [flag for flag in [self._fold(node)] if isinstance(flag, str)]
        return []

    def _values(self, name: ast.Name) -> list[ast.expr]:
        others = [each for each in self._assigned.get(name.id, ()) if name not in ast.walk(each)]
        return sorted(others, key=lambda each: (each.lineno > name.lineno, -each.lineno))

    def _fold(self, node: ast.expr, depth: int = 0) -> Any:
        if depth > _DEEPEST:
            raise ValueError("too deep")
        if node not in self._folded:
            self._folded[node] = self._evaluate(node, depth)
        return self._folded[node]

    def _evaluate(self, node: ast.expr, depth: int) -> Any:
        def fold(part: ast.expr) -> Any:
            return self._fold(part, depth + 1)

        match node:
            case ast.Constant(value):
                return value
            case ast.List(parts):
                return list(map(fold, parts))
            case ast.Tuple(parts):
                return tuple(map(fold, parts))
            case ast.JoinedStr(parts):
                return "".join(str(fold(part)) for part in parts)
            case ast.FormattedValue(part, _, None) | ast.Call(ast.Name("str"), [part], []):
                return str(fold(part))
            case ast.BinOp(left, ast.Add(), right):
                return fold(left) + fold(right)
            case ast.BinOp(left, ast.Mod(), right):
                return fold(left) % fold(right)
            case ast.Call(ast.Attribute(owner, method), arguments, keywords) if method in _TEXT_METHODS:
                named = {each.arg or "": fold(each.value) for each in keywords}
                return getattr(str, method)(fold(owner), *map(fold, arguments), **named)
            case ast.Name():
                return fold(self._values(node)[0])
        raise ValueError("not a literal")
