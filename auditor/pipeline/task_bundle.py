"""A task's files as plain data, for a machine or a folder that does not have the repo."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from kaudit.auditor.tasks.task import Task


class File(NamedTuple):
    content: bytes
    mode: int


Bundle = dict[str, File | str]
"""By relative path. A string is the target of a link."""


def pack(task: Task, files: Iterable[Path]) -> Bundle:
    bundle: Bundle = {}
    for path in files:
        name = os.path.relpath(path, task.root)
        if not path.is_symlink():
            with suppress(PermissionError):  # Whatever needs it will say so.
                bundle[name] = File(path.read_bytes(), path.stat().st_mode & 0o777)
        elif (target := Path(os.path.realpath(path))).is_relative_to(task.root):
            bundle[name] = os.path.relpath(target, path.parent)
        else:
            bundle[name] = str(target)
    return bundle


def placed_files(task: Task) -> Bundle:
    """Once these are unpacked, the task needs no `placed`."""
    return {path: File((task.root / source).read_bytes(), 0o644) for path, source in task.placed.items()}


def unpack(bundle: Bundle, root: Path) -> None:
    """Into a new folder. Links come last, so that nothing is written through one."""
    for name in bundle:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
    for name, item in sorted(bundle.items(), key=lambda pair: isinstance(pair[1], str)):
        if isinstance(item, File):
            (root / name).write_bytes(item.content)
            (root / name).chmod(item.mode | 0o600)
        elif not os.path.lexists(root / name):
            (root / name).symlink_to(item)
