"""Copies outputs out of a frozen worker's main memory."""

import ctypes
import errno
import os
from collections.abc import Callable, Sequence
from functools import cache

import numpy
import torch

from kaudit.auditor.devices.base import OutputReader, Regions
from kaudit.auditor.devices.recycling import scratch_bytes

_MOST_VECTORS = 1024
_MOST_BYTES = 1 << 30  # One system call moves just under 2 GiB.


class ProcessReader(OutputReader):
    def __init__(self, pid: int) -> None:
        self._pid = pid

    def read(self, regions: Regions, offsets: Sequence[int], size: int) -> torch.Tensor | None:
        data = scratch_bytes(size)
        base = data.data_ptr()
        group: list[tuple[int, int, int]] = []
        held = 0
        for (address, length), offset in zip(regions, offsets, strict=True):
            for done in range(0, length, _MOST_BYTES):
                part = min(length - done, _MOST_BYTES)
                if len(group) == _MOST_VECTORS or held + part > _MOST_BYTES:
                    if not _read(self._pid, group):
                        return None
                    group, held = [], 0
                group.append((address + done, base + offset + done, part))
                held += part
        return data if not group or _read(self._pid, group) else None


@cache
def _process_vm_readv() -> Callable[..., int]:
    read = ctypes.CDLL(None, use_errno=True).process_vm_readv
    read.restype = ctypes.c_ssize_t
    read.argtypes = (ctypes.c_int, ctypes.c_void_p, ctypes.c_ulong, ctypes.c_void_p, ctypes.c_ulong, ctypes.c_ulong)
    return read


def _read(pid: int, pieces: list[tuple[int, int, int]]) -> bool:
    table = numpy.array(pieces, dtype=numpy.uint64)
    remote, local = numpy.ascontiguousarray(table[:, [0, 2]]), numpy.ascontiguousarray(table[:, [1, 2]])
    copied = _process_vm_readv()(pid, local.ctypes.data, len(pieces), remote.ctypes.data, len(pieces), 0)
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
