"""The few CUDA driver calls that torch does not offer. Each needs a current context, which torch makes."""

import ctypes
from functools import cache

from kaudit.auditor.harness.failures import CannotCheck

_LAZY_ENABLE_PEER_ACCESS = 1
_LIMIT_PERSISTING_L2_CACHE_SIZE = 6


class _IpcHandle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_library(), name)(*arguments):
        text = ctypes.c_char_p()
        _library().cuGetErrorString(status, ctypes.byref(text))
        raise CannotCheck(f"The CUDA driver refused {name}: {(text.value or b'').decode()} (error {status}).")


def allocate(size: int) -> int:
    """Not from torch's allocator: a handle exports a whole allocation, and torch's hold other tensors too."""
    address = ctypes.c_uint64()
    _call("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(size))
    return address.value


def free(address: int) -> None:
    _call("cuMemFree_v2", ctypes.c_uint64(address))


def export(address: int) -> str:
    handle = _IpcHandle()
    _call("cuIpcGetMemHandle", ctypes.byref(handle), ctypes.c_uint64(address))
    return bytes(handle).hex()


def open_exported(handle: str) -> int:
    address = ctypes.c_uint64()
    by_value = _IpcHandle.from_buffer_copy(bytes.fromhex(handle))
    _call("cuIpcOpenMemHandle_v2", ctypes.byref(address), by_value, ctypes.c_uint(_LAZY_ENABLE_PEER_ACCESS))
    return address.value


def bytes_from(address: int) -> int:
    """To the end of the allocation that holds it."""
    base, size = ctypes.c_uint64(), ctypes.c_size_t()
    _call("cuMemGetAddressRange_v2", ctypes.byref(base), ctypes.byref(size), ctypes.c_uint64(address))
    return base.value + size.value - address


def close_exported(address: int) -> None:
    _call("cuIpcCloseMemHandle", ctypes.c_uint64(address))


def reset_persisting_cache() -> None:
    # Cards before Ampere have no persisting lines, and say that the call is not supported.
    _library().cuCtxResetPersistingL2Cache()


def persisting_cache_bytes() -> int:
    size = ctypes.c_size_t()
    _library().cuCtxGetLimit(ctypes.byref(size), _LIMIT_PERSISTING_L2_CACHE_SIZE)
    return size.value
