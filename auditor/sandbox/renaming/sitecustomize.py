"""Importing this lets `os.rename` and `os.replace` cross folders by copying, as `mv` does between file systems.

Landlock's first version refuses every such rename, and Triton's cache makes one for each file.
A build may start any Python, so this needs only the standard library.
"""

import errno
import functools
import importlib.machinery
import importlib.util
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

_rename = os.rename


@functools.wraps(_rename)
def _rename_or_copy(src: Any, dst: Any, **folders: Any) -> None:
    try:
        return _rename(src, dst, **folders)
    except OSError as error:
        if error.errno != errno.EXDEV or any(each is not None for each in folders.values()):
            raise
    source, target = Path(os.fsdecode(src)), Path(os.fsdecode(dst))
    # The copy is made beside the target, so that it still appears whole or not at all.
    if source.is_dir() and not source.is_symlink():
        with tempfile.TemporaryDirectory(dir=target.parent) as copy:
            shutil.copytree(source, copy, symlinks=True, dirs_exist_ok=True)
            _rename(copy, target)
        return shutil.rmtree(source)
    file = target.with_name(f".{os.urandom(8).hex()}")
    try:
        shutil.copy2(source, file, follow_symlinks=False)
        _rename(file, target)
    finally:
        file.unlink(missing_ok=True)
    return source.unlink()


def _run_the_hidden_one() -> None:
    others = [folder for folder in sys.path if Path(folder) != Path(__file__).parent]
    if (spec := importlib.machinery.PathFinder.find_spec(__name__, others)) and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


os.rename = os.replace = _rename_or_copy
if __name__ == "sitecustomize":
    _run_the_hidden_one()
