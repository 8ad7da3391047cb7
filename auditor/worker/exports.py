"""Lets the judge map this worker's GPU memory, so that outputs stay where the kernel put them."""

from contextlib import suppress
from typing import Any

import numpy
import torch

from kaudit.auditor.devices import cuda_driver
from kaudit.auditor.ipc.failures import CannotCheck

_SMALL_CACHE = 1 << 30
_SMALL_TENSOR = 1 << 20
"""Torch keeps tensors up to this size in blocks of their own."""


class Exports:
    """The blocks of torch's allocator, and the inputs."""

    def __init__(self) -> None:
        self._inputs = (0, 0)
        self._handles: dict[int, tuple[int, str]] = {}
        self._counts: tuple[int, int] | None = None
        """Of the blocks that had been made, and freed, when they were last listed."""
        self._untold: list[dict[str, Any]] | None = None

    def set_inputs(self, inputs: torch.Tensor) -> None:
        self._inputs, self._counts = (inputs.data_ptr(), len(inputs)), None

    def news(self) -> list[dict[str, Any]] | None:
        """All blocks, if the judge has not heard of them as they were at the last `refresh`."""
        untold, self._untold = self._untold, None
        return untold

    def reserve(self, output_bytes: int, calls: int) -> None:
        """One large block for the outputs of a run, since the judge has to map each block by itself."""
        missing = output_bytes * calls - (torch.cuda.memory_reserved() - torch.cuda.memory_allocated())
        if output_bytes > _SMALL_TENSOR and missing > output_bytes:
            with suppress(torch.OutOfMemoryError):
                torch.empty(missing, dtype=torch.uint8, device="cuda")

    def refresh(self) -> None:
        segments = torch.cuda.memory_stats_as_nested_dict()["segment"]["all"]
        counts = segments["allocated"], segments["freed"]
        if counts == self._counts:
            return
        # Once a block has been freed, its address may be another's.
        known = self._handles if self._counts and self._counts[1] == counts[1] else {}
        self._handles, self._counts = {}, counts
        for segment in torch.cuda.memory_snapshot():
            address, size = segment["address"], segment["total_size"]
            if segment["device"] == torch.cuda.current_device():
                with suppress(CannotCheck):  # An expandable segment has no such handle.
                    self._handles[address] = known.get(address) or (size, cuda_driver.export(address))
        blocks = {self._inputs[0]: (self._inputs[1], None), **self._handles}
        self._untold = [{"address": address, "handle": handle} for address, (_, handle) in blocks.items()]
        bounds = sorted((address, address + size) for address, (size, _) in blocks.items())
        self._starts, self._ends = numpy.array([(0, 0), *bounds], dtype=numpy.int64).T.copy()

    def cover(self, regions: list[int]) -> numpy.ndarray:
        """For each address and size in turn, whether the judge can read it."""
        self.refresh()
        addresses, sizes = numpy.array(regions, dtype=numpy.int64).reshape(-1, 2).T
        ends = self._ends[numpy.searchsorted(self._starts, addresses, side="right") - 1]
        return numpy.asarray((addresses + sizes <= ends) | (sizes == 0))

    def give_back(self) -> None:
        """For a worker that is never timed."""
        if torch.cuda.memory_reserved() > _SMALL_CACHE:
            torch.cuda.empty_cache()
