"""An NVIDIA GPU as a device."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from kaudit.auditor.devices import cuda_driver
from kaudit.auditor.devices.base import Backend, Device, OutputReader, Port, Rates, SharedBuffer
from kaudit.auditor.devices.mapped_reader import MappedReader
from kaudit.auditor.devices.nvml import Nvml
from kaudit.auditor.ipc.failures import CannotCheck
from kaudit.auditor.model import Telemetry

# The driver packs smaller allocations into one block, and exporting one would export its neighbours.
_EXPORT_GRANULE = 2 << 20
# A GPU reads a gibibyte in about the time that waking a worker takes, so runs get all the memory that is safe.
_LARGEST_POOL, _POOLS_IN_MEMORY = 8 << 30, 12
_CALIBRATIONS, _IDLE_TRIES = 20, 4
_TURN_SECONDS = 150e-6
"""Less than a switch to another context and back."""


class CudaBackend(Backend):
    queues_work = True
    peak_matrix_side, peak_ballast_elements = 8192, 256 << 20

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._allocated = 0

    def take_peak(self) -> int:
        peak = torch.cuda.max_memory_allocated() - self._allocated
        torch.cuda.reset_peak_memory_stats()
        self._allocated = torch.cuda.memory_allocated()
        return max(peak, 0)

    def enter(self) -> None:
        torch.cuda.set_device(torch.device(self._kind))
        torch.zeros(1, device=self._kind)
        torch.cuda.synchronize()
        cuda_driver.load()  # Before the audited repo is on the path.

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def pinned_cache_bytes(self) -> int:
        return cuda_driver.persisting_cache_bytes()

    def port(self, handle: dict[str, Any]) -> Port:
        return CudaPort(handle, self._kind)


def _wrap(address: int, size: int, kind: str) -> torch.Tensor:
    if size == 0:
        return torch.empty(0, dtype=torch.uint8, device=kind)
    interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "strides": None, "version": 2}
    # With no device named, torch takes it from the pointer and shares the memory.
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface))


class CudaDevice(Device):
    """It names its card in every call, and leaves the caller's current device as it is."""

    # Two switches between contexts take longer than this, so no work of another process fits in.
    writing_slack = 300e-6
    runs_gpu_code = starts_slowly = replays_graphs = True
    nominal_rates = Rates(flops=20e12, moved=1e12, handled=20e9)
    half_dtype = "float16"

    def __init__(self, index: int) -> None:
        self.kind = f"cuda:{index}"
        self._index = index
        properties = torch.cuda.get_device_properties(index)
        self.name = properties.name
        self.claims = (f"gpu-{properties.uuid}",)
        self.cache_bytes = properties.L2_cache_size
        self.pool_bytes = max(min(_LARGEST_POOL, self.free_memory() // _POOLS_IN_MEMORY), 2 * self.cache_bytes)
        self._ballast = torch.ones(max(2 * self.cache_bytes, 64 << 20) // 4, device=self.kind)
        self._nvml = Nvml(str(properties.uuid))
        self._idle_seconds = math.inf

    def allocate(self, size: int) -> SharedBuffer:
        size = -(-size // _EXPORT_GRANULE) * _EXPORT_GRANULE
        torch.cuda.empty_cache()
        with cuda_driver.on_device(self._index):
            address = cuda_driver.allocate(size)
            handle = cuda_driver.export(address)
        data = _wrap(address, size, self.kind).zero_()
        self.synchronize()
        return SharedBuffer(data, {"ipc": handle}, (), partial(self._free, address))

    def _free(self, address: int) -> None:
        with cuda_driver.on_device(self._index):
            cuda_driver.free(address)

    def reader(self, pid: int, inputs: Callable[[], torch.Tensor]) -> OutputReader:
        return MappedReader(_CudaMapper(self._index), inputs)

    def free_memory(self) -> int:
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self.kind)[0]

    def flush(self) -> None:
        with cuda_driver.on_device(self._index):
            cuda_driver.reset_persisting_cache()
        self._timed_read()

    def is_idle(self) -> bool:
        """Beside a resident kernel, ours waits for its turn. A first try also pays for switching to our context."""
        self._timed_read()
        if self._idle_seconds == math.inf:  # The control kernel asks first, before any audited code has run.
            self._idle_seconds = min(self._timed_read() for _ in range(_CALIBRATIONS))
        for _ in range(_IDLE_TRIES):
            seconds = self._timed_read()
            self._idle_seconds = min(self._idle_seconds, seconds)
            if seconds < self._idle_seconds + _TURN_SECONDS:
                return True
        return False

    def _timed_read(self) -> float:
        start = time.perf_counter()
        self._ballast.sum()
        self.synchronize()
        return time.perf_counter() - start

    def warm(self, data: torch.Tensor) -> None:
        data.view(torch.int64).sum()
        self.synchronize()

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.kind)

    def telemetry(self, workers: int) -> Telemetry:
        return self._nvml.read(own_processes=workers + 1)

    def close(self) -> None:
        self._nvml.close()


class _CudaMapper:
    def __init__(self, index: int) -> None:
        self.kind = f"cuda:{index}"
        self._index = index

    def open(self, handle: str) -> tuple[int, int] | None:
        with suppress(CannotCheck), cuda_driver.on_device(self._index):
            address = cuda_driver.open_exported(handle)
            return address, cuda_driver.bytes_from(address)
        return None

    def unmap(self, address: int) -> None:
        with suppress(CannotCheck), cuda_driver.on_device(self._index):  # Its worker must be ended all the same.
            cuda_driver.close_exported(address)

    def window(self, address: int, size: int) -> torch.Tensor:
        return _wrap(address, size, self.kind)

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.kind)


class CudaPort(Port):
    def __init__(self, handle: dict[str, Any], kind: str) -> None:
        self._kind = kind
        self._address = cuda_driver.open_exported(handle["ipc"])

    def window(self, offset: int, size: int) -> torch.Tensor:
        return _wrap(self._address + offset, size, self._kind)

    def close(self) -> None:
        torch.cuda.synchronize()
        cuda_driver.close_exported(self._address)
