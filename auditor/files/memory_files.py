"""Files that live in memory. Through libc, since conda's Pythons are built without `os.memfd_create` and its seals."""

import ctypes
import fcntl
import mmap
import os
from contextlib import suppress

_CLOSE_ON_EXEC, _ALLOW_SEALING = 1, 2
_ADD_SEALS, _SEAL_SEAL, _SEAL_SHRINK, _SEAL_GROW = 1033, 1, 2, 4
_HUGE_PAGE, _MAP_FIXED, _COLLAPSE = 2 << 20, 0x10, 25


def memory_file(fixed_size: int | None = None) -> int:
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"kaudit", _CLOSE_ON_EXEC | _ALLOW_SEALING)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    if fixed_size is not None:
        os.ftruncate(descriptor, fixed_size)
        fcntl.fcntl(descriptor, _ADD_SEALS, _SEAL_SHRINK | _SEAL_GROW | _SEAL_SEAL)
    return descriptor


def in_huge_pages(size: int) -> int:
    return size + -size % _HUGE_PAGE


class Mapping:
    """A memory file in huge pages, where Linux allows it. A small kernel would pay a page walk for each cold input."""

    def __init__(self, descriptor: int, size: int, *, is_new: bool = False) -> None:
        # Python's mmap takes no address, so it only reserves the room, in which the file goes to a huge page's start.
        self._room = mmap.mmap(-1, in_huge_pages(size) + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
        first = ctypes.addressof(ctypes.c_char.from_buffer(self._room))
        self._span = start, length = -first % _HUGE_PAGE, in_huge_pages(size)
        self.memory = memoryview(self._room)[start : start + size]
        if is_new:
            _map_at(first + start, length, descriptor, 0)
            self.memory[::_HUGE_PAGE] = bytes(length // _HUGE_PAGE)  # Linux collapses no range that is empty.
            with suppress(OSError):
                self._room.madvise(_COLLAPSE, *self._span)
        # Populated, so that no timed call pays for the first touch of a page.
        _map_at(first + start, length, descriptor, mmap.MAP_POPULATE)

    def discard(self) -> None:
        self._room.madvise(mmap.MADV_REMOVE, *self._span)


def _map_at(address: int, length: int, descriptor: int, flags: int) -> None:
    call = ctypes.CDLL(None, use_errno=True).mmap
    call.restype, call.argtypes = (
        ctypes.c_void_p,
        (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long),
    )
    access = mmap.PROT_READ | mmap.PROT_WRITE
    if call(address, length, access, mmap.MAP_SHARED | _MAP_FIXED | flags, descriptor, 0) != address:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
