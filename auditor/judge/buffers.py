"""A buffer that the judge shares with one role's workers, and that grows on demand."""

import torch

from kaudit.auditor.devices.base import Device, SharedBuffer
from kaudit.auditor.ipc.failures import CannotCheck
from kaudit.auditor.ipc.layout import aligned
from kaudit.auditor.ipc.messages import Done
from kaudit.auditor.sandbox.process import WorkerProcess


def require_memory(device: Device, size: int) -> None:
    if size > (free := device.free_memory()):
        raise CannotCheck(
            f"This needs about {size / 2**30:.1f} GiB more, and {free / 2**30:.1f} GiB are free. "
            "Set smaller `shapes` in kaudit.toml, or use a larger machine."
        )


class GrowingBuffer:
    def __init__(self, device: Device) -> None:
        self.device = device
        self._buffer: SharedBuffer | None = None
        self._attached: list[WorkerProcess] = []

    def shared_with(self, worker: WorkerProcess, size: int) -> torch.Tensor:
        """The whole buffer: at least `size` bytes that `worker` has mapped."""
        previous, stale = None, []
        if self._buffer is None or len(self._buffer.data) < size:
            size = aligned(max(size, 1 << 20))
            require_memory(self.device, size)
            previous, stale = self._buffer, self._attached
            self._buffer, self._attached = self.device.allocate(size), []
        buffer = self._buffer
        self._attached = [each for each in self._attached if each.alive]
        try:
            # CUDA forbids freeing memory that another process still maps, so every worker moves now.
            for each in (*stale, worker):
                if each.alive and each not in self._attached:
                    each.ask("attach", Done, buffer.descriptors, handle=buffer.handle, size=len(buffer.data))
                    self._attached.append(each)
        finally:
            if previous is not None:
                previous.release()
        return buffer.data

    def data(self) -> torch.Tensor:
        return torch.empty(0, dtype=torch.uint8) if self._buffer is None else self._buffer.data

    def discard(self) -> None:
        """Only for a buffer that no timed call reads, since its pages must be faulted in again."""
        if self._buffer is not None:
            self._buffer.discard()

    def close(self) -> None:
        if self._buffer is not None:
            self._buffer.release()
        self._buffer = None
