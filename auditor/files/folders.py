"""Walks a repo's folders, and leaves out hidden ones, virtual environments and the output of tools."""

import os
import posixpath
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

_FOREIGN = frozenset({"__pycache__", "node_modules", "kaudit-report", "site-packages"})
_ENVIRONMENT_MARKERS = frozenset({"pyvenv.cfg", "conda-meta"})
_BUILT = frozenset({"build", "dist", "CMakeFiles"})
_BUILD_MARKERS = frozenset({"CMakeCache.txt"})


class Folder(NamedTuple):
    path: str
    """Relative to the root, with forward slashes. Empty for the root."""
    entries: list[os.DirEntry[str]] | None
    """In order of name. None if it cannot be listed."""


def walk(root: Path, skip: Collection[Path] = (), *, for_reading: bool = False) -> Iterator[Folder]:
    """`for_reading` leaves out builds too, and enters a link to a folder inside the root that it would not reach."""
    names, markers = _FOREIGN, _ENVIRONMENT_MARKERS
    if for_reading:
        names, markers = names | _BUILT, markers | _BUILD_MARKERS
    top = root.resolve()
    seen = {path.resolve() for path in skip} - {top}
    pending, linked = [("", top)], list[tuple[str, Path]]()
    while pending or linked:
        folder, real = (pending or linked).pop()
        if real in seen or not real.is_relative_to(top):
            continue
        seen.add(real)
        try:
            entries = sorted(os.scandir(real), key=lambda entry: entry.name)
        except OSError:
            yield Folder(folder, None)
            continue
        if folder and any(entry.name in markers for entry in entries):
            continue
        yield Folder(folder, entries)
        for entry in reversed(entries):
            if is_folder(entry) and entry.name not in names and not entry.name.startswith("."):
                if not entry.is_symlink():
                    pending.append((posixpath.join(folder, entry.name), real / entry.name))
                elif for_reading:
                    linked.append((posixpath.join(folder, entry.name), Path(entry).resolve()))


def is_folder(entry: os.DirEntry[str]) -> bool:
    return os.path.isdir(entry)  # noqa: PTH112 (DirEntry.is_dir raises on a link to itself)


def checkout_around(root: Path) -> Path:
    """The top of the git checkout that holds `root`, or else `root` itself."""
    return next((folder for folder in (root, *root.parents) if (folder / ".git").exists()), root)


def is_visible_in(path: Path, top: Path) -> bool:
    """Whether `path` lies inside `top`, and is neither hidden nor in a hidden folder."""
    return path.is_relative_to(top) and not any(part.startswith(".") for part in path.relative_to(top).parts)
