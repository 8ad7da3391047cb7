"""Resolves imports and includes for the analysis of one file, and records what was read, for the scan's cache."""

import ast
import posixpath
import re
import sys
from functools import lru_cache

from kaudit.auditor.source.files import NATIVE_SUFFIXES, Question, SourceTree, UnreadableError, is_python
from kaudit.auditor.source.parsing import PythonSource, parse_python

_FRAMEWORKS = frozenset({"torch", "triton", "numpy", "jax", "cupy"})
_QUOTED = re.compile(r"""["']([\w./*-]+)["']""")
_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*["<]([^">\n]+)[">]', re.MULTILINE)


@lru_cache(maxsize=64)
def _imported(tree: SourceTree, path: str) -> PythonSource:
    return parse_python(path, tree.read_text(path))


@lru_cache(maxsize=16)
def _paths(folder: str, listing: str) -> tuple[str, ...]:
    return tuple(posixpath.join(folder, name) for name in listing.split("/") if name)


class Project:
    def __init__(self, tree: SourceTree) -> None:
        self.tree = tree
        self._own: PythonSource | None = None
        self.search_folders: list[str] = []
        """Folders that the code adds to `sys.path`."""
        self.held_scripts: set[tuple[str, range]] = set()
        """The lines of strings that were followed as scripts."""
        self.digests: dict[str, str] = {}
        self.questions: set[Question] = set()

    def text(self, path: str) -> str:
        self.digests[path] = self.tree.digest(path)
        return self.tree.read_text(path)

    def python(self, path: str) -> PythonSource:
        self.digests[path] = self.tree.digest(path)
        if not is_python(path):
            raise UnreadableError("it is compiled, so its source cannot be read")
        # The first file is the one under analysis. Only the modules that it imports are likely to be needed again.
        self._own = self._own or parse_python(path, self.tree.read_text(path))
        return self._own if path == self._own.path else _imported(self.tree, path)

    def _ask(self, question: str, folder: str, name: str) -> str | None:
        self.questions.add((question, folder, name))
        return self.tree.look_up(question, folder, name)

    def find_module(self, importer: str, dotted: str, level: int = 0) -> str | None:
        folder = posixpath.dirname(importer)
        if level:
            for _ in range(level - 1):
                folder = posixpath.dirname(folder)
            return self._ask("relative", folder, dotted)
        top = dotted.partition(".")[0]
        if top in sys.stdlib_module_names or top in _FRAMEWORKS:
            return None
        added = (self._ask("relative", each, dotted) for each in self.search_folders)
        found = self._ask("module", folder, dotted) or next(filter(None, added), None)
        return None if found == importer else found

    def find_file(self, importer: str, name: str) -> str | None:
        return self._ask("file", posixpath.dirname(importer), name)

    def find_sources(self, importer: str, name: str) -> list[str]:
        """The files that a path, the end of a path, or a pattern such as `*.cu` may stand for."""
        if "*" in name:
            return [path for path in self.files_beside(importer, name.rpartition("*")[2]) if path != importer]
        found = self.find_file(importer, name) or self.find_file(importer, posixpath.basename(name))
        return [found] if found else []

    def sources_of_binary(self, importer: str, name: str) -> list[str]:
        """What a shared library or an extension module is built from: a file of its name, or what `setup.py` lists."""
        stem = posixpath.basename(name).removesuffix(".so").rpartition(".")[2]
        stems = dict.fromkeys((stem, stem.removeprefix("lib")))
        suffixes = (".cu", ".cpp", ".cc", ".c", ".hip")
        found = [self.find_file(importer, each + suffix) for each in stems for suffix in suffixes]
        setup = self.find_file(importer, "setup.py")
        try:
            strings = _QUOTED.findall(self.text(setup)) if setup else []
        except UnreadableError:
            strings = []
        if setup and any(text.rpartition(".")[2] == stem for text in strings):
            listed = (text for text in strings if text.endswith(NATIVE_SUFFIXES))
            found += [path for text in listed for path in self.find_sources(setup, text)]
        return [path for path in found if path]

    def files_beside(self, path: str, suffix: str) -> tuple[str, ...]:
        """The file itself is among them, so that all files of a folder share one answer."""
        folder = posixpath.dirname(path)
        return _paths(folder, self._ask("listing", folder, suffix) or "")

    def shadowed_modules(self, source: PythonSource) -> list[str]:
        """Files beside a script that Python would import in place of a framework or a standard module."""
        folder = posixpath.dirname(source.path)
        if self._ask("relative", folder, "") not in (None, f"{folder}/"):
            return []
        names = {name.partition(".")[0] for name, level in imported_names(source) if not level}
        shadowable = names & (_FRAMEWORKS | sys.stdlib_module_names)
        found = (self._ask("relative", folder, name) for name in sorted(shadowable))
        return [path for path in found if path and not path.endswith("/") and path != source.path]

    def included(self, path: str, text: str) -> list[str]:
        found = (self.find_file(path, name) for name in _INCLUDE.findall(text))
        return [header for header in found if header]

    def reach(self, starts: list[str]) -> tuple[set[str], dict[str, UnreadableError]]:
        """The files that these import or include, at any depth and on any branch, and those that cannot be read."""
        reached: set[str] = set()
        unreadable: dict[str, UnreadableError] = {}
        pending = list(starts)
        while pending:
            path = pending.pop()
            if path in reached or path.endswith("/"):
                continue
            reached.add(path)
            try:
                if not path.endswith((".py", ".txt", ".ipynb", ".so", ".pyc", ".pyd")):
                    pending += self.included(path, self.text(path))
                else:
                    found = (self.find_module(path, *name) for name in imported_names(self.python(path)))
                    pending += [module for module in found if module]
            except UnreadableError as error:
                unreadable[path] = error
        return reached, unreadable


def imported_names(source: PythonSource) -> set[tuple[str, int]]:
    """Each module that an import statement may load, with its packages, as (dotted name, leading dots)."""
    names = set()
    for node in source.imports:
        level, prefix = (node.level, node.module or "") if isinstance(node, ast.ImportFrom) else (0, "")
        for alias in node.names:
            parts = f"{prefix}.{alias.name}".strip(".*").split(".")
            names |= {(".".join(parts[:length]), level) for length in range(0 if level else 1, len(parts) + 1)}
    return names
