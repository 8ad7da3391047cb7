"""Keeps page faults out of the timed calls, as a GPU's caching allocator does. They would be most of the time."""

import ctypes

_TRIM_THRESHOLD, _MMAP_MAX = -1, -4
_POPULATE_WRITE = 23
_PAGE = 4096
_SPARE = 1 << 20
_SMALL_HEAP = 320 << 20


class Heap:
    """glibc's. With another C library this does nothing."""

    def __init__(self) -> None:
        libc = self._libc = ctypes.CDLL(None)
        libc.sbrk.restype = libc.malloc.restype = ctypes.c_void_p
        self._tuned = hasattr(libc, "gnu_get_libc_version")
        self._needed = 0
        self._start = libc.sbrk(ctypes.c_ssize_t(0))
        self._end: int | None = None
        if self._tuned:
            libc.mallopt(_MMAP_MAX, 0)
            libc.mallopt(_TRIM_THRESHOLD, -1)

    def before_run(self) -> None:
        """Make sure of one free, touched block that is as large as all that earlier runs had to add."""
        libc = self._libc
        if self._tuned and self._needed and (block := libc.malloc(ctypes.c_size_t(self._needed + _SPARE))):
            libc.madvise(ctypes.c_void_p(block - block % _PAGE), ctypes.c_size_t(self._needed), _POPULATE_WRITE)
            libc.free(ctypes.c_void_p(block))
        self._end = libc.sbrk(ctypes.c_ssize_t(0))

    def after_run(self) -> None:
        if self._end is not None:
            self._needed += max(self._libc.sbrk(ctypes.c_ssize_t(0)) - self._end, 0)
        self._end = None

    def give_back(self) -> None:
        """For a worker that is never timed. A small heap stays, since new pages cost more than they save."""
        if self._tuned and self._libc.sbrk(ctypes.c_ssize_t(0)) - self._start > _SMALL_HEAP:
            self._libc.malloc_trim(ctypes.c_size_t(0))
        self._needed = 0
