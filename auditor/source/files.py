"""The audited tree: which files it holds, their text, and what an import refers to."""

import hashlib
import os
import posixpath
import stat
from collections.abc import Iterator
from importlib.util import decode_source
from pathlib import Path

from kaudit.auditor.config.packages import PACKAGING_FILES, read_project
from kaudit.auditor.files import embedded, folders

MAX_FILE_BYTES = 4 * 2**20
MAX_NOTEBOOK_BYTES = 64 * 2**20
TOO_DEEP = "it is nested too deeply to analyse"
PYTHON_SUFFIXES = (".py", ".ipynb", ".py.txt")
NATIVE_SUFFIXES = (".cu", ".cuh", ".cpp", ".cc", ".cxx", ".c", ".h", ".hpp", ".hh", ".hip", ".inl")
SOURCE_SUFFIXES = PYTHON_SUFFIXES + NATIVE_SUFFIXES
_COMPILED_SUFFIXES = (".so", ".pyd", ".pyc")
Question = tuple[str, str, str]
"""The arguments of `SourceTree.look_up`."""


class UnreadableError(Exception):
    """A file that cannot be analysed. `malformed` means that the fault is the file's, not a limit of ours."""

    def __init__(self, reason: str, line: int = 1, malformed: bool = False) -> None:
        super().__init__(reason)
        self.reason, self.line, self.malformed = reason, line, malformed


def is_python(path: str) -> bool:
    return path.endswith(PYTHON_SUFFIXES)


class SourceTree:
    """Paths are relative to `root`, with forward slashes."""

    def __init__(self, root: Path, lone_file: str | None = None) -> None:
        self.root = root
        self.lone_file = lone_file
        """The file that the user named, when the target is not a folder."""
        self._listings: dict[str, frozenset[str]] = {}
        self._roots: dict[str, list[str]] = {}
        self._digests: dict[str, str] = {}
        self._answers: dict[Question, str | None] = {}
        self._answer_digests: dict[Question, str] = {}
        self.unlistable: list[str] = []

    def walk(self, skip: tuple[Path, ...] = ()) -> Iterator[str]:
        """Yield the source files, those inside JSON included."""
        for folder, entries in folders.walk(self.root, skip, for_reading=True):
            if entries is None:
                self.unlistable.append(folder or ".")
                continue
            names = self._listings[folder] = frozenset(entry.name for entry in entries)
            inner = self._embedded(folder, names)
            yield from (path for path in inner if path.endswith(SOURCE_SUFFIXES))
            copies = {(embedded.split(path)[1], content) for path, content in inner.items()}
            for entry in entries:
                if entry.name.endswith(SOURCE_SUFFIXES) and entry.name[:2] != "._" and not folders.is_folder(entry):
                    path = posixpath.join(folder, entry.name)
                    if not (copies and self._is_among(path, copies)):
                        yield path

    def _embedded(self, folder: str, names: frozenset[str]) -> dict[str, bytes]:
        documents = (posixpath.join(folder, name) for name in sorted(names) if name.endswith(".json"))
        return {
            embedded.inner_path(document, name): content
            for document in documents
            for name, content in embedded.sources_in(self.root / document).items()
        }

    def _is_among(self, path: str, copies: set[tuple[str | None, bytes]]) -> bool:
        """A loose copy of what a document beside it holds never runs, so no run could refute a finding in it."""
        try:
            return (posixpath.basename(path), self.read_bytes(path)) in copies
        except UnreadableError:
            return False

    def listing(self, folder: str) -> frozenset[str]:
        document, inner = embedded.split(folder)
        if inner is not None and folder not in self._listings:
            start = f"{inner}/" if inner else ""
            names = (name for name in embedded.sources_in(self.root / document) if name.startswith(start))
            self._listings[folder] = frozenset(name.removeprefix(start).partition("/")[0] for name in names)
        if folder not in self._listings:
            try:
                self._listings[folder] = frozenset(entry.name for entry in os.scandir(self.root / folder))
            except (OSError, ValueError):
                self._listings[folder] = frozenset()
        return self._listings[folder]

    def read_bytes(self, path: str) -> bytes:
        limit = MAX_NOTEBOOK_BYTES if path.endswith(".ipynb") else MAX_FILE_BYTES
        file = self.root / path
        try:
            if (data := embedded.read(file)) is None:
                if not stat.S_ISREG(file.stat().st_mode):
                    raise UnreadableError("it is not a regular file")
                with file.open("rb") as stream:
                    data = stream.read(limit + 1)
        except OSError as error:
            raise UnreadableError(f"it cannot be opened ({error.strerror})") from error
        if len(data) > limit:
            raise UnreadableError(f"it is larger than the limit of {limit // 2**20} MiB")
        return data

    def read_text(self, path: str) -> str:
        """Decode as Python or a compiler would, with every line ending turned into a line feed."""
        data = self.read_bytes(path)
        if not is_python(path):
            text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", "replace")
            return text.replace("\r\n", "\n").replace("\r", "\n")
        try:
            return decode_source(data)
        except (SyntaxError, UnicodeError, LookupError) as error:
            reason = "it is neither UTF-8 nor in an encoding that it declares in plain ASCII lines; save it as UTF-8"
            raise UnreadableError(reason, malformed=True) from error

    def digest(self, path: str) -> str:
        if path not in self._digests:
            try:
                self._digests[path] = hashlib.sha256(self.read_bytes(path)).hexdigest()
            except UnreadableError as error:
                self._digests[path] = error.reason
        return self._digests[path]

    def look_up(self, question: str, folder: str, name: str) -> str | None:
        """Answer a question about the layout. One entry point, so that a cache can ask again."""
        if (key := (question, folder, name)) not in self._answers:
            self._answers[key] = self._answer(*key)
        return self._answers[key]

    def answer_digest(self, question: Question) -> str:
        """A cache keeps this, since each file of a folder may ask for the folder's whole listing."""
        if question not in self._answer_digests:
            self._answer_digests[question] = hashlib.sha256(ascii(self.look_up(*question)).encode()).hexdigest()[:16]
        return self._answer_digests[question]

    def _answer(self, question: str, folder: str, name: str) -> str | None:
        if question == "module":
            return self._find_module(folder, name)
        if question == "relative":
            return self._module_at(folder, name)
        if question == "file":
            return self._find_file(folder, name)
        return "/".join(sorted(entry for entry in self.listing(folder) if entry.endswith(name)))

    def _find_module(self, folder: str, dotted: str) -> str | None:
        for base in _ancestors(folder):
            for candidate in (base, *(posixpath.join(base, sub) for sub in self._import_roots(base))):
                if found := self._module_at(candidate, dotted):
                    return found
        top, _, rest = dotted.partition(".")
        if top == self.root.name and "__init__.py" in self.listing(""):
            return self._module_at("", rest)
        return None

    def _import_roots(self, folder: str) -> list[str]:
        if folder not in self._roots:
            names = self.listing(folder)
            declared = read_project(self.root / folder).roots if names & {*PACKAGING_FILES} else ()
            # A script may well put these on the path itself, in a way that reading does not follow.
            self._roots[folder] = [*declared, *(sub for sub in ("src", "python") if sub in names)]
        return self._roots[folder]

    def _module_at(self, folder: str, dotted: str) -> str | None:
        """A module's file, or a folder with a closing slash for a package without `__init__.py`."""
        *packages, last = dotted.split(".")
        for package in packages:
            if package not in self.listing(folder):
                return None
            folder = posixpath.join(folder, package)
        names, path = self.listing(folder), posixpath.join(folder, last).rstrip("/")
        inside = self.listing(path) if last in names or not last else frozenset()
        if "__init__.py" in inside:
            return posixpath.join(path, "__init__.py")
        if f"{last}.py" in names:
            return f"{path}.py"
        for suffix in _COMPILED_SUFFIXES:
            if last + suffix in names:
                return path + suffix
        return f"{path}/" if inside else None

    def _find_file(self, folder: str, name: str) -> str | None:
        for base in _ancestors(folder):
            for sub in ("", "include", "csrc", "src"):
                path = posixpath.normpath(posixpath.join(base, sub, name.lstrip("/")))
                parent, leaf = posixpath.split(path)
                if not path.startswith("..") and leaf in self.listing(parent):
                    return path
        return None


def _ancestors(folder: str) -> Iterator[str]:
    while folder:
        yield folder
        folder = posixpath.dirname(folder)
    yield ""
