"""Copies bytes out of a frozen worker, without its help."""

import ctypes
import errno
import os

import numpy
import torch

_MOST_VECTORS = 1024
_MOST_BYTES = 1 << 30  # One system call moves just under 2 GiB.


def read_regions(pid: int, regions: list[tuple[int, int]], into: torch.Tensor, offsets: list[int]) -> bool:
    """Copy each (address, size) to its offset. False if the worker named memory that it does not have."""
    base = into.data_ptr()
    group: list[tuple[int, int, int]] = []
    held = 0
    for (address, size), offset in zip(regions, offsets, strict=True):
        for done in range(0, size, _MOST_BYTES):
            part = min(size - done, _MOST_BYTES)
            if len(group) == _MOST_VECTORS or held + part > _MOST_BYTES:
                if not _read(pid, group):
                    return False
                group, held = [], 0
            group.append((address + done, base + offset + done, part))
            held += part
    return not group or _read(pid, group)


def _read(pid: int, pieces: list[tuple[int, int, int]]) -> bool:
    table = numpy.array(pieces, dtype=numpy.uint64)
    remote, local = numpy.ascontiguousarray(table[:, [0, 2]]), numpy.ascontiguousarray(table[:, [1, 2]])
    read = ctypes.CDLL(None, use_errno=True).process_vm_readv
    read.restype = ctypes.c_ssize_t
    read.argtypes = (ctypes.c_int, ctypes.c_void_p, ctypes.c_ulong, ctypes.c_void_p, ctypes.c_ulong, ctypes.c_ulong)
    copied = read(pid, local.ctypes.data, len(pieces), remote.ctypes.data, len(pieces), 0)
    if copied < 0 and ctypes.get_errno() in (errno.ENOSYS, errno.EPERM):
        return _read_through_proc(pid, pieces)
    return bool(copied == table[:, 2].sum())


def _read_through_proc(pid: int, pieces: list[tuple[int, int, int]]) -> bool:
    """For containers that filter the system call."""
    try:
        with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:  # noqa: PTH123
            return all(
                os.preadv(memory.fileno(), [(ctypes.c_char * size).from_address(local)], remote) == size
                for remote, local, size in pieces
            )
    except OSError:
        return False
