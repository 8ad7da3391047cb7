"""Turns Python files and notebooks into syntax trees, within stated limits."""

import ast
import re
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property

from kaudit.auditor.source.bundles import Attachment, split_bundle
from kaudit.auditor.source.cells import parse_cells
from kaudit.auditor.source.files import TOO_DEEP, UnreadableError

_LEAF_FIELDS = ("ctx", "op", "ops", "id", "attr", "arg", "type_comment")
_CELL_MAGICS_OF_PYTHON = ("%%time", "%%capture", "%%prun")
_MAGIC_LINE = re.compile(r"^(\s*)(?:[\w, ]+=\s*)?(?:!|%(?=[a-z])|\?)|^(\s*)[\w.]+\?+\s*$")
_TIMING_MAGIC = re.compile(r"^(\s*)(?:(\w+)\s*=\s*)?%timeit\s+(?:-[nr]\s*\d+\s+|-[oq]\s+)*(.+)$")


@dataclass
class PythonSource:
    path: str
    text: str
    """For a notebook, each line of code stands where its JSON string stands in the file."""
    tree: ast.Module
    attachments: tuple[Attachment, ...] = ()

    @cached_property
    def lines(self) -> list[str]:
        return self.text.split("\n")

    @cached_property
    def imports(self) -> list[ast.Import | ast.ImportFrom]:
        return [node for node in statements(self.tree.body) if isinstance(node, ast.Import | ast.ImportFrom)]

    @cached_property
    def top_level_names(self) -> frozenset[str]:
        names: set[str] = set()
        for node in statements(self.tree.body, enter_definitions=False):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                names.add(node.name)
            elif isinstance(node, ast.Assign):
                names.update(target.id for target in node.targets if isinstance(target, ast.Name))
        return frozenset(names)


def statements(body: Iterable[ast.AST], enter_definitions: bool = True) -> Iterator[ast.AST]:
    """Every statement at any depth. Far cheaper than `ast.walk`, which also visits expressions."""
    pending = list(body)
    while pending:
        node = pending.pop()
        yield node
        fields = node.__dict__
        if "cases" in fields:
            pending += fields["cases"]
        elif "body" in fields and (enter_definitions or not isinstance(node, ast.FunctionDef | ast.ClassDef)):
            for field in ("body", "orelse", "handlers", "finalbody"):
                pending += fields.get(field, ())


def children(node: ast.AST) -> list[ast.AST]:
    """Without operators and contexts. Not `ast.iter_child_nodes`, whose generators took a tenth of a scan's time."""
    found = []
    kind: type = type(node)
    for name in _branching_fields(kind):
        child = getattr(node, name, None)
        for item in child if type(child) is list else (child,):
            if isinstance(item, ast.AST):
                found.append(item)
    return found


@cache
def _branching_fields(kind: type[ast.AST]) -> tuple[str, ...]:
    return () if kind is ast.Constant else tuple(name for name in kind._fields if name not in _LEAF_FIELDS)


def parse_python(path: str, text: str) -> PythonSource:
    if path.endswith(".ipynb"):
        return _parse_notebook(path, text)
    try:
        return PythonSource(path, text, _parse(text))
    except (SyntaxError, UnreadableError):
        python, attachments = split_bundle(text)
        return PythonSource(path, python, parse_text(python), attachments)


def parse_text(text: str) -> ast.Module:
    try:
        return _parse(text)
    except SyntaxError as error:
        if "too many" in error.msg:
            raise UnreadableError(TOO_DEEP, error.lineno or 1) from error
        # Imported late: libcst takes longer to load than most scans take to run.
        from kaudit.auditor.source.newer_syntax import rewrite_newer_syntax

        try:
            return _parse(rewrite_newer_syntax(text))
        except SyntaxError:
            raise UnreadableError(error.msg, error.lineno or 1, malformed=True) from error


def _parse(text: str) -> ast.Module:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(text)
    except (RecursionError, MemoryError) as error:
        raise UnreadableError(TOO_DEEP) from error
    except ValueError as error:
        raise UnreadableError(str(error), malformed=True) from error


def _parse_notebook(path: str, text: str) -> PythonSource:
    cells = parse_cells(text)
    if cells is None:
        raise UnreadableError("it is not a notebook in format 4", malformed=True)
    lines: list[str] = []
    for cell in cells:
        lines += [""] * (cell.line - 1 - len(lines)) + _cell_lines(cell.code)
    code = "\n".join(lines) + "\n"
    return PythonSource(path, code, parse_text(code))


def _cell_lines(code: str) -> list[str]:
    """Replace IPython's own syntax by Python that does the same, line for line."""
    first, *rest = lines = code.split("\n")
    if first.startswith("%%"):
        if first.startswith(_CELL_MAGICS_OF_PYTHON) or first.rstrip().endswith(".py"):
            lines = ["", *rest]
        else:
            # A cell in another language is handed on as a string, so that C++ in it is still read.
            return ['run_cell_magic(r"""', *(line.replace('"""', "   ") for line in rest), '""")']
    converted = []
    for line in lines:
        if timing := _TIMING_MAGIC.match(line):
            indent, target, statement = timing.groups()
            line = f"{indent}{target or '_'} = __import__('timeit').timeit({statement!r}, globals=globals())"
        elif magic := _MAGIC_LINE.match(line):
            line = f"{magic[1] or magic[2] or ''}pass"
        converted.append(line)
    return converted
