"""A way to a GPU whose memory cannot be shared between processes: the tensors travel through main memory.

The copies are made while the clock runs. So results are checked as ever, but the speedup is only a lower bound.
"""

from collections.abc import Callable

import torch
from torch.utils.dlpack import from_dlpack

from kaudit.auditor.devices.base import Device, OutputReader, Port, SharedBuffer
from kaudit.auditor.devices.cpu import shared_memory
from kaudit.auditor.devices.process_reader import ProcessReader
from kaudit.auditor.files import machine
from kaudit.auditor.model import Telemetry

_LARGEST_POOL = 256 << 20


class ThroughHost(Device):
    through_host = True

    def __init__(self, device: Device) -> None:
        self._device = device
        self.kind, self.name, self.claims = device.kind, device.name, device.claims
        self.cache_bytes, self.starts_slowly = device.cache_bytes, device.starts_slowly
        self.runs_builds, self.runs_gpu_code = device.runs_builds, device.runs_gpu_code
        self.nominal_rates, self.half_dtype = device.nominal_rates, device.half_dtype
        self.pool_bytes = min(device.pool_bytes, _LARGEST_POOL)

    def allocate(self, size: int) -> SharedBuffer:
        return shared_memory(size)

    def reader(self, pid: int, inputs: Callable[[], torch.Tensor]) -> OutputReader:
        return ProcessReader(pid)

    def free_memory(self) -> int:
        return min(self._device.free_memory(), machine.available_memory())

    def flush(self) -> None:
        self._device.flush()

    def is_idle(self) -> bool:
        return self._device.is_idle()

    def warm(self, data: torch.Tensor) -> None:
        """The worker's own copy brings the inputs into the cache."""

    def synchronize(self) -> None:
        self._device.synchronize()

    def telemetry(self, workers: int) -> Telemetry:
        return self._device.telemetry(workers)

    def close(self) -> None:
        """Whoever opened the device closes it."""


class MirroredPort(Port):
    """Its windows show a copy, on the worker's device, of a buffer in main memory."""

    def __init__(self, port: Port, size: int, kind: str) -> None:
        self._host = port.window(0, size)
        self._mirror = torch.empty(size, dtype=torch.uint8, device=kind)

    def window(self, offset: int, size: int) -> torch.Tensor:
        # By way of DLPack, a slice gets a storage of its own.
        return from_dlpack(self._mirror[offset : offset + size])

    def fetch(self, size: int) -> None:
        self._mirror[:size].copy_(self._host[:size])

    def publish(self, size: int) -> None:
        self._host[:size].copy_(self._mirror[:size])
