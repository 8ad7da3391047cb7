"""The few CUDA driver calls that torch does not offer. Each acts in the calling thread's current context."""

import ctypes
import importlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from kaudit.auditor.ipc.failures import CannotCheck

_HANDLE_BYTES = 64


@cache
def load() -> Any:
    """Imported late: without a GPU, the name `cuda` stays free for a package of the audited repo."""
    return importlib.import_module("cuda.bindings.driver")


def _call(name: str, *arguments: object) -> list[Any]:
    status, *results = getattr(load(), name)(*arguments)
    if int(status):
        raise CannotCheck(f"The CUDA driver refused {name}: {status.name} (error {int(status)}).")
    return list(results)


@cache
def _primary_context(index: int) -> Any:
    _call("cuInit", 0)
    return _call("cuDevicePrimaryCtxRetain", *_call("cuDeviceGet", index))[0]


@contextmanager
def on_device(index: int) -> Iterator[None]:
    """For the judge, which may be a thread of a program that works on another GPU."""
    _call("cuCtxPushCurrent", _primary_context(index))
    try:
        yield
    finally:
        _call("cuCtxPopCurrent")


def allocate(size: int) -> int:
    """Not from torch's allocator: a handle exports a whole allocation, and torch's hold other tensors too."""
    return int(_call("cuMemAlloc", size)[0])


def free(address: int) -> None:
    _call("cuMemFree", address)


def export(address: int) -> str:
    (handle,) = _call("cuIpcGetMemHandle", address)
    return ctypes.string_at(handle.getPtr(), _HANDLE_BYTES).hex()


def open_exported(exported: str) -> int:
    handle = load().CUipcMemHandle()
    ctypes.memmove(handle.getPtr(), bytes.fromhex(exported), _HANDLE_BYTES)
    flags = load().CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
    return int(_call("cuIpcOpenMemHandle", handle, int(flags))[0])


def bytes_from(address: int) -> int:
    """To the end of the allocation that holds it."""
    base, size = _call("cuMemGetAddressRange", address)
    return int(base) + int(size) - address


def close_exported(address: int) -> None:
    _call("cuIpcCloseMemHandle", address)


def reset_persisting_cache() -> None:
    with suppress(CannotCheck):  # Cards before Ampere have no persisting lines.
        _call("cuCtxResetPersistingL2Cache")


def persisting_cache_bytes() -> int:
    try:
        return int(_call("cuCtxGetLimit", load().CUlimit.CU_LIMIT_PERSISTING_L2_CACHE_SIZE)[0])
    except CannotCheck:
        return 0
