"""Replaces a file in one step, so that no reader sees half of it."""

import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path


def replace_atomically(file: Path, content: bytes, *, only_if: bytes | None = None) -> bool:
    """Keeps the file's mode and owner. With `only_if`, a file that no longer holds that is left alone."""
    descriptor, name = tempfile.mkstemp(dir=file.parent, prefix=".kaudit-")
    draft = Path(name)
    try:
        with os.fdopen(descriptor, "wb") as stream:
            stream.write(content)
            stream.flush()
            os.fsync(descriptor)
        with suppress(FileNotFoundError, PermissionError):
            shutil.copymode(file, draft)
            os.chown(draft, file.stat().st_uid, file.stat().st_gid)
        if only_if is not None and (file.is_symlink() or not file.is_file() or file.read_bytes() != only_if):
            return False
        draft.replace(file)
        return True
    finally:
        draft.unlink(missing_ok=True)
