"""Files that live in memory. Through libc, since conda's Pythons are built without `os.memfd_create` and its seals."""

import ctypes
import fcntl
import os

_CLOSE_ON_EXEC, _ALLOW_SEALING = 1, 2
_ADD_SEALS, _SEAL_SEAL, _SEAL_SHRINK, _SEAL_GROW = 1033, 1, 2, 4


def memory_file(fixed_size: int | None = None) -> int:
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"kaudit", _CLOSE_ON_EXEC | _ALLOW_SEALING)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    if fixed_size is not None:
        os.ftruncate(descriptor, fixed_size)
        fcntl.fcntl(descriptor, _ADD_SEALS, _SEAL_SHRINK | _SEAL_GROW | _SEAL_SEAL)
    return descriptor
