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


Parcel = dict[str, File | str]
"""By relative path. A string is the target of a link."""


def pack(task: Task, files: Iterable[Path]) -> Parcel:
    parcel: Parcel = {}
    for path in files:
        name = os.path.relpath(path, task.root)
        if not path.is_symlink():
            with suppress(PermissionError):  # Whatever needs it will say so.
                parcel[name] = File(path.read_bytes(), path.stat().st_mode & 0o777)
        elif (target := Path(os.path.realpath(path))).is_relative_to(task.root):
            parcel[name] = os.path.relpath(target, path.parent)
        else:
            parcel[name] = str(target)
    return parcel


def placed_files(task: Task) -> Parcel:
    """Once these are unpacked, the task needs no `placed`."""
    return {path: File((task.root / source).read_bytes(), 0o644) for path, source in task.placed.items()}


def unpack(parcel: Parcel, root: Path) -> None:
    """Into a new folder. Links come last, so that nothing is written through one."""
    for name in parcel:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
    for name, item in sorted(parcel.items(), key=lambda pair: isinstance(pair[1], str)):
        if isinstance(item, File):
            (root / name).write_bytes(item.content)
            (root / name).chmod(item.mode | 0o600)
        elif not os.path.lexists(root / name):
            (root / name).symlink_to(item)
