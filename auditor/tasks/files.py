"""Walks a repo, and reads the names that its modules define."""

import ast
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from kaudit.auditor.files import embedded, folders
from kaudit.auditor.files.reading import parse_python, read_if_small

_LARGEST_MODULE = 8 << 20
_DEFINITION = re.compile(rb"^(?:\xef\xbb\xbf)?(?:class|def)[ \t]+(\w+)")


def repo_files(root: Path, skip: Collection[Path] = ()) -> Iterator[Path]:
    """Files and links in a stable order, without hidden folders and environments. Links are not followed."""
    for folder, entries in folders.walk(root, skip):
        for entry in entries or ():
            path = root / folder / entry.name
            if not entry.name.startswith(".env") and path not in skip and (entry.is_symlink() or entry.is_file()):
                yield path


def link_to_outside(root: Path, relative: str) -> str | None:
    """For a message, if a link leads this path out of the audited folder."""
    target = Path(os.path.realpath(root / relative))
    cure = "Copy it in, or audit a folder that holds both"
    said = f"{relative} is a link to {target}, outside the audited folder. {cure}"
    return None if target.is_relative_to(root) else said


def read_module(path: Path) -> bytes:
    """Empty for what cannot be a module; the static scan reports those."""
    if (inner := embedded.read(path)) is not None:
        return inner
    return read_if_small(path, _LARGEST_MODULE) or b""


def parse_module(path: Path) -> ast.Module:
    """Empty for what does not parse."""
    return parse_python(read_module(path)) or ast.Module([], [])


def top_level_names(source: bytes) -> dict[str, int]:
    """Each name that a module binds, with its line. `*` stands for names that cannot be listed."""
    if (tree := parse_python(source)) is None:
        # A candidate that does not parse must still be found, so that it can fail.
        found = ((_DEFINITION.match(line), number) for number, line in enumerate(source.splitlines(), 1))
        return {"*": 1} | {match[1].decode(): number for match, number in found if match}
    names: dict[str, int] = {}
    pending: list[ast.AST] = [tree]
    while pending:
        match node := pending.pop():
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                names.setdefault("*" if node.name == "__getattr__" else node.name, node.lineno)
            case ast.alias():
                names.setdefault((node.asname or node.name).partition(".")[0], node.lineno)
            case ast.Name(ctx=ast.Store()):
                names.setdefault(node.id, node.lineno)
            case _:
                pending.extend(ast.iter_child_nodes(node))
    return names
