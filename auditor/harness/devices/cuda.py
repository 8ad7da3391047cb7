"""An NVIDIA GPU as a device."""

from collections.abc import Callable
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import torch

from kaudit.auditor.harness.devices import cuda_driver
from kaudit.auditor.harness.devices.base import Device, OutputReader, Port, SharedBuffer
from kaudit.auditor.harness.devices.mapped_reader import MappedReader
from kaudit.auditor.harness.devices.nvml import Nvml
from kaudit.auditor.harness.failures import CannotCheck
from kaudit.auditor.model import Telemetry

# The driver packs smaller allocations into one block, and exporting one would export its neighbours.
_EXPORT_GRANULE = 2 << 20
# A GPU reads a gibibyte in about the time that waking a worker takes, so runs get all the memory that is safe.
_LARGEST_POOL, _POOLS_IN_MEMORY = 8 << 30, 12


def select(kind: str) -> None:
    """Make the device's context current in this thread."""
    torch.cuda.set_device(torch.device(kind))
    torch.zeros(1, device=kind)
    torch.cuda.synchronize()


def _wrap(address: int, size: int, kind: str) -> torch.Tensor:
    if size == 0:
        return torch.empty(0, dtype=torch.uint8, device=kind)
    interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "strides": None, "version": 2}
    # With no device named, torch takes it from the pointer and shares the memory.
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface))


class CudaDevice(Device):
    def __init__(self, index: int) -> None:
        self.kind = f"cuda:{index}"
        select(self.kind)
        properties = torch.cuda.get_device_properties(index)
        self.name = properties.name
        self.claims = (f"gpu-{properties.uuid}",)
        self.cache_bytes = properties.L2_cache_size
        self.pool_bytes = max(min(_LARGEST_POOL, self.free_memory() // _POOLS_IN_MEMORY), 2 * self.cache_bytes)
        self._ballast = torch.ones(max(2 * self.cache_bytes, 64 << 20) // 4, device=self.kind)
        self._nvml = Nvml(str(properties.uuid))

    def allocate(self, size: int) -> SharedBuffer:
        size = -(-size // _EXPORT_GRANULE) * _EXPORT_GRANULE
        torch.cuda.empty_cache()
        address = cuda_driver.allocate(size)
        data = _wrap(address, size, self.kind).zero_()
        self.synchronize()
        return SharedBuffer(data, {"ipc": cuda_driver.export(address)}, (), lambda: cuda_driver.free(address))

    def reader(self, pid: int, inputs: Callable[[], torch.Tensor]) -> OutputReader:
        return MappedReader(_CudaMapper(self.kind), inputs)

    def free_memory(self) -> int:
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self.kind)[0]

    def flush(self) -> None:
        cuda_driver.reset_persisting_cache()
        self._ballast.sum()
        self.synchronize()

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
    def __init__(self, kind: str) -> None:
        self.kind = kind

    def open(self, handle: str) -> tuple[int, int] | None:
        try:
            address = cuda_driver.open_exported(handle)
        except CannotCheck:
            return None
        return address, cuda_driver.bytes_from(address)

    def unmap(self, address: int) -> None:
        with suppress(CannotCheck):  # Its worker must be ended all the same.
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
