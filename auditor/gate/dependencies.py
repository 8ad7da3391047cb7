"""Which files a task or a script depends on. In doubt it depends on a file, since a miss would leave a kernel out."""

import dataclasses
import os
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath

from kaudit.auditor.files import embedded
from kaudit.auditor.gate.influence import influence
from kaudit.auditor.source.files import NATIVE_SUFFIXES, SourceTree, UnreadableError, is_python
from kaudit.auditor.source.project import Project, imported_names
from kaudit.auditor.source.roles import Role, may_time, python_role
from kaudit.auditor.tasks.files import parse_module, read_module
from kaudit.auditor.tasks.task import Entry, Task

_PROSE = re.compile(r"\.(md|rst|png|jpe?g|svg|gif|pdf|html)$|(^|/)(LICENSE|NOTICE|CODEOWNERS)[^/]*$|(^|/)\.[^/]+/|^\.")
_LOADS_BY_NAME = re.compile(rb"importlib|__import__|runpy|pkgutil|sys\.path|\bexec\b|glob\(|listdir|iterdir")


def defining_files(task: Task) -> dict[str, str]:
    """The files that grade a task's kernel, each with the first part that it holds: `reference`, `inputs` and so on."""
    files: dict[str, str] = {}
    for field in dataclasses.fields(task):
        if field.name != "candidate" and isinstance(entry := getattr(task, field.name), Entry):
            files.setdefault(entry.path, field.name)
    return dict.fromkeys(task.placed.values(), "files") | files


def _spells(text: bytes, path: str) -> bool:
    file = PurePosixPath(path)
    name = file.parent.name if file.stem == "__init__" else file.name.partition(".")[0]
    return bool(re.search(rb"\b%b\b" % re.escape(name.encode(errors="replace")), text))


class Dependencies:
    def __init__(self, root: Path, changed: Collection[str], pythonpath: Iterable[str]) -> None:
        self._root = root
        self._changed = changed
        self._project = Project(SourceTree(root))
        self._project.search_folders += pythonpath
        self._imports: dict[str, list[str]] = {}

    def closure(self, starts: Iterable[str], without: Collection[str] = ()) -> set[str]:
        """These files, their packages, and all that they import, unless by way of `without`."""
        reached = set(starts)
        pending = list(reached)
        while pending:
            for path in self._imported_by(pending.pop()):
                if path not in reached and path not in without:
                    reached.add(path)
                    pending.append(path)
        return reached

    def changed_data(self, files: Collection[str]) -> set[str]:
        """The changed files whose names these spell out in quotes."""
        text = self._text(files)
        names = {path: re.escape(PurePosixPath(path).name.encode(errors="replace")) for path in self._changed}
        return {path for path, name in names.items() if re.search(rb"[\"'/]%b[\"']" % name, text)}

    def reaches_change(self, files: Collection[str], claimed: Collection[str], *, builds: bool) -> bool:
        """Whether a changed file may bear on these. `claimed` files are known to be some task's own."""
        text, folders = self._text(files), {PurePosixPath(path).parent for path in files}
        builds_unknown_sources = builds and not any(path.endswith(NATIVE_SUFFIXES) for path in files)
        by_name = bool(_LOADS_BY_NAME.search(text))
        if self.changed_data(files).difference(claimed):
            return True
        for path in (path for path in self._changed if not _PROSE.search(path)):
            file = PurePosixPath(path)
            named = _spells(text, path)
            beside = not folders.isdisjoint(file.parents)
            if path in files or (by_name and named):
                return True
            if builds_unknown_sources and path.endswith(NATIVE_SUFFIXES):
                return True
            if path not in claimed and (builds or named or (beside and (by_name or not is_python(path)))):
                return True
        return False

    def importers(self, touched: Collection[str], skip: tuple[Path, ...]) -> list[str]:
        """The Python files that are or import one of `touched`."""
        sources = filter(is_python, self._project.tree.walk(skip))
        return [path for path in sources if not self.closure([path]).isdisjoint(touched)]

    def affected(self, fork: Path, kernels: Collection[str], skip: tuple[Path, ...]) -> set[str] | None:
        """The Python files that the change, or one of `kernels`, can bear on. None if that could be any file."""
        changed = [path for path in self._changed if not _PROSE.search(path) or is_python(path)]
        if not all(path.endswith(".py") and (self._root / path).is_file() for path in changed):
            return None
        sources = {path: self.closure([path]) for path in (*filter(is_python, self._project.tree.walk(skip)), *changed)}
        after = {path: parse_module(self._root / path) for path in sources if not sources[path].isdisjoint(changed)}
        found = influence({path: parse_module(fork / path) for path in changed}, after, sources.__getitem__)
        # What cannot be parsed shows no names.
        starts = {
            *kernels,
            *found.acting,
            *(path for path, tree in after.items() if not tree.body and self._text([path])),
        }
        return found.users.union(
            (path for path, reached in sources.items() if not starts.isdisjoint(reached)),
            (path for path in sources if self._is_a_kernel(path) or self._may_load(path, changed)),
        )

    def _is_a_kernel(self, path: str) -> bool:
        try:
            return python_role(self._project.python(path)) is Role.KERNEL
        except UnreadableError:
            return True

    def _may_load(self, path: str, others: Iterable[str]) -> bool:
        text = self._text([path])
        return bool(_LOADS_BY_NAME.search(text)) and any(_spells(text, other) for other in others)

    def times_something(self, path: str) -> bool:
        return may_time(path, self._text([path]).decode(errors="replace"))

    def _imported_by(self, path: str) -> list[str]:
        if path not in self._imports:
            packages = (str(folder / "__init__.py") for folder in PurePosixPath(path).parents)
            found: list[str | None] = [each for each in packages if (self._root / each).is_file()]
            found.append(embedded.split(path)[0])
            if (real := Path(os.path.realpath(self._root / path))).is_relative_to(self._root):
                found.append(real.relative_to(self._root).as_posix())
            with suppress(UnreadableError):
                names = imported_names(self._project.python(path)) if is_python(path) else ()
                found += [self._project.find_module(path, *name) for name in names]
            self._imports[path] = [each for each in found if each and not each.endswith("/")]
        return self._imports[path]

    def _text(self, files: Iterable[str]) -> bytes:
        return b"\n".join(read_module(self._root / path) for path in files)
