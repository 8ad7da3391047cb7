"""Selects the files of a repo that a comparison needs, and hashes their content for use as a cache key."""

import hashlib
import os
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from kaudit.auditor.files import embedded
from kaudit.auditor.ipc.failures import CannotCheck
from kaudit.auditor.tasks.files import read_module, repo_files
from kaudit.auditor.tasks.task import Task

_LARGEST_REPO = 4 << 30
_LARGE_FILE = 1 << 20


class Needed(NamedTuple):
    trusted: list[Path]
    own: list[Path]
    """What only the candidate's worker gets."""


def needed_files(task: Task, skip: Collection[Path]) -> Needed:
    """Without rival candidates, so that editing one rebuilds no other, and all can share the trusted side."""
    global _last
    own = embedded.split(task.candidate.path)[0]
    graders = task.grader_paths | ({own} if task.settings.build else set())
    # The candidates that were found together share one `rivals`, and then one listing.
    if not (
        _last and len(task.rivals) > 1 and _last.rivals is task.rivals and _last.key == (task.root, [*skip], graders)
    ):
        _last = _Listing(task, skip, graders)
    listing = _last
    extra = _with_imported(task.root, {own} & listing.stems.keys(), listing.stems)
    if listing.size + sum(listing.files[path].lstat().st_size for path in extra) > _LARGEST_REPO:
        raise CannotCheck(f"{task.root} holds more than {_LARGEST_REPO >> 30} GiB. Audit the folder with the kernel.")
    return Needed(*([listing.files[path] for path in sorted(paths)] for paths in (listing.trusted, extra)))


class _Listing:
    def __init__(self, task: Task, skip: Collection[Path], graders: set[str]) -> None:
        root, start = task.root, len(str(task.root).rstrip("/")) + 1
        self.rivals, self.key = task.rivals, (root, [*skip], graders)
        self.files = {str(path)[start:]: path for path in repo_files(root, skip)}
        left = self.files.keys() & set(task.rivals) - graders
        stems = {path: os.fsencode(path.rpartition("/")[2].rpartition(".")[0]) for path in left}
        self.trusted = _with_imported(root, self.files.keys() - left, stems)
        self.stems = {path: stem for path, stem in stems.items() if path not in self.trusted}
        """Of the files that only some candidates get."""
        self.size = sum(self.files[path].lstat().st_size for path in self.trusted)


_last: _Listing | None = None


def _with_imported(root: Path, paths: set[str], stems: dict[str, bytes]) -> set[str]:
    found, readers = set(paths), [path for path in paths if path.endswith(".py")]
    while stems and readers:
        lines = read_module(root / readers.pop()).splitlines()
        imports = b"\n".join(line for line in lines if b"import" in line or b".py" in line)
        named = [path for path, stem in stems.items() if stem in imports and path not in found]
        found.update(named)
        readers += named
    return found


def content_key(root: Path, files: Iterable[Path], *facts: object) -> str:
    digest = hashlib.sha256(ascii(facts).encode())
    for path in files:
        digest.update(os.fsencode(os.path.relpath(path, root)) + b"\0")
        with suppress(OSError):
            if path.is_file():
                state = path.stat()
                # A small file can be written twice within one tick of the file system's clock.
                read = _kept_digest if state.st_size > _LARGE_FILE else _file_digest
                digest.update(read(path, (state.st_ino, state.st_size, state.st_mtime_ns, state.st_ctime_ns)))
    return digest.hexdigest()[:24]


def source_key(root: Path, paths: Iterable[str], *facts: object) -> str:
    """For source that may lie inside JSON documents."""
    return content_key(root, (root / each for each in sorted({embedded.split(path)[0] for path in paths})), *facts)


def _file_digest(path: Path, _state: tuple[int, ...]) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


_kept_digest = lru_cache(1024)(_file_digest)
