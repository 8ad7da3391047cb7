"""Large scratch tensors for the judge. New memory costs a page fault every 4 KiB, which is most of a copy's time."""

import weakref

import numpy
import torch

from kaudit.auditor.ipc.layout import ALIGNMENT

_SMALLEST = 1 << 20
_KEPT_BLOCKS = 3
_KEPT_BYTES = 384 << 20
_free: list[numpy.ndarray] = []


def scratch_bytes(size: int) -> torch.Tensor:
    """Uninitialised. Its memory is used again once the tensor and all its views have gone."""
    if size < _SMALLEST:
        return torch.empty(size, dtype=torch.uint8)
    fitting = [index for index, block in enumerate(_free) if size + ALIGNMENT <= len(block) <= 4 * size]
    # A little spare, since the lengths of runs vary. numpy asks for huge pages.
    block = _free.pop(fitting[-1]) if fitting else numpy.empty(size + size // 3, dtype=numpy.uint8)
    start = -block.ctypes.data % ALIGNMENT
    lent = block[start : start + size]
    weakref.finalize(lent, _take_back, block)
    return torch.from_numpy(lent)


def _take_back(block: numpy.ndarray) -> None:
    _free.append(block)
    while sum(map(len, _free)) > _KEPT_BYTES or len(_free) > _KEPT_BLOCKS:
        del _free[0]


def release_scratch() -> None:
    _free.clear()
