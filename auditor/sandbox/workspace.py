"""Scratch copies of the audited repo, which also hold its build cache.

A copy is keyed by everything that could have written to it, so one candidate cannot poison another's.
"""

import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from kaudit.auditor.files import embedded
from kaudit.auditor.files.cache import cache_folder
from kaudit.auditor.ipc.failures import CannotCheck
from kaudit.auditor.tasks.task import Task

_KEPT_BUILDS = 64


@dataclass
class Workspace:
    folder: Path
    ready: bool
    """It holds a finished build. Only such a workspace is kept for the next audit."""
    _newest_seen: float = 0.0

    @property
    def repo(self) -> Path:
        return self.folder / "repo"

    @property
    def cache(self) -> Path:
        return self.folder / "cache"

    def cache_changed(self) -> bool:
        """Whether a compiler has added to the cache since the last look."""
        newest = 0.0
        for folder, _, _ in os.walk(self.cache):
            with suppress(OSError):
                newest = max(newest, Path(folder).stat().st_mtime)
        changed = newest > self._newest_seen and time.time() - newest < 5
        self._newest_seen = newest
        return changed


def copy_files(root: Path, files: list[Path], destination: Path) -> None:
    destination.mkdir(parents=True, exist_ok=True)
    for path in files:
        copy = destination / path.relative_to(root)
        copy.parent.mkdir(parents=True, exist_ok=True)
        if not path.is_symlink():
            with suppress(PermissionError):  # Whatever needs it will say so.
                shutil.copy2(path, copy)
                copy.chmod(copy.stat().st_mode | 0o600)
        elif (target := Path(os.path.realpath(path))).is_relative_to(root):
            copy.symlink_to(os.path.relpath(target, path.parent))
        else:
            copy.symlink_to(target)
    for document in (path for path in files if path.suffix == ".json" and path.resolve().is_relative_to(root)):
        for name, content in embedded.sources_in(document).items():
            _write(destination, embedded.inner_path(document.relative_to(root).as_posix(), name), content)


def place_files(task: Task, destination: Path) -> None:
    for path, source in task.placed.items():
        _write(destination, path, (task.root / source).read_bytes())


def _write(destination: Path, path: str, content: bytes) -> None:
    """Never through a link, which the repo could aim anywhere."""
    file = destination / path
    if file.parent.resolve() != destination.resolve() / Path(path).parent:
        raise CannotCheck(f"The task needs a file at {path}, and a link is in the way.")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.unlink(missing_ok=True)
        file.write_bytes(content)
    except OSError as error:
        raise CannotCheck(f"The task needs a file at {path}, which cannot be made: {error.strerror}.") from None


@contextmanager
def workspace(name: str, scratch: Path, *, use_cache: bool, keep_always: bool) -> Iterator[Workspace]:
    """The cached workspace of that name, or a temporary one if the cache is off, unusable or in use."""
    builds = cache_folder() / "builds"
    with _locked(builds / name) if use_cache else nullcontext(False) as locked:
        folder = (builds / name).resolve() if locked else Path(tempfile.mkdtemp(dir=scratch))
        # The marker lies outside the folder, where audited code cannot write.
        marker = folder.with_suffix(".ready")
        space = Workspace(folder, ready=marker.exists() and (folder / "repo").is_dir())
        marker.unlink(missing_ok=True)
        if not space.ready:
            shutil.rmtree(folder, ignore_errors=True)
        space.cache.mkdir(parents=True, exist_ok=True)
        for stale in space.cache.glob("extensions/*/lock"):  # torch waits for ever on one that a kill left.
            stale.unlink()
        try:
            yield space
        finally:
            if locked and space.ready and (keep_always or _holds_a_build(space)):
                marker.touch()
                _prune(builds)
            else:
                shutil.rmtree(folder, ignore_errors=True)


def _holds_a_build(space: Workspace) -> bool:
    return any(names for _, _, names in os.walk(space.cache)) or any(space.repo.rglob("*.so"))


@contextmanager
def _locked(folder: Path) -> Iterator[bool]:
    lock = folder.with_suffix(".lock")
    descriptor = None
    held = False
    with suppress(OSError):
        folder.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        descriptor = os.open(lock, os.O_CREAT | os.O_RDWR, 0o600)
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        held = os.path.samestat(os.fstat(descriptor), lock.stat())
    try:
        yield held
    finally:
        if held:
            lock.unlink()
        if descriptor is not None:
            os.close(descriptor)


def _prune(builds: Path) -> None:
    with suppress(OSError):
        for marker in sorted(builds.glob("*.ready"), key=lambda path: path.stat().st_mtime)[:-_KEPT_BUILDS]:
            with _locked(marker.with_suffix("")) as held:
                if held:
                    marker.unlink()
                    shutil.rmtree(marker.with_suffix(""), ignore_errors=True)
