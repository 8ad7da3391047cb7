"""The inputs and the outputs of a run of calls, as the judge holds them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Self

import torch

from kaudit.auditor.devices.recycling import scratch_bytes
from kaudit.auditor.ipc.layout import (
    ALIGNMENT,
    CallLayout,
    TensorLayout,
    aligned,
    describe,
    dtype_named,
    holds_plain_floats,
)


def _scratch_like(data: torch.Tensor, size: int) -> torch.Tensor:
    return scratch_bytes(size) if data.is_cpu else data.new_empty(size)


@dataclass(frozen=True)
class Batch:
    layouts: tuple[CallLayout, ...]
    calls: tuple[tuple[int, int], ...]
    """For each call, its layout's index and its offset in `data`."""
    data: torch.Tensor

    @classmethod
    def of(cls, device: str, *values: str) -> Self:
        """One call on plain values."""
        tree = {"named": False, "arguments": list(enumerate(values))}
        layout = CallLayout(tree=tree, tensors=(), names=(), storages=(), size=ALIGNMENT)
        return cls((layout,), ((0, 0),), torch.zeros(ALIGNMENT, dtype=torch.uint8, device=device))

    @classmethod
    def joined(cls, singles: Sequence[Self]) -> Self:
        """One run of these calls."""
        offsets = accumulate((each.layout.size for each in singles), initial=0)
        calls = tuple(zip(range(len(singles)), offsets, strict=False))
        return cls(tuple(each.layout for each in singles), calls, torch.cat([each.data for each in singles]))

    def __len__(self) -> int:
        return len(self.calls)

    @property
    def layout(self) -> CallLayout:
        """Of the first call."""
        return self.layouts[self.calls[0][0]]

    def tensors(self) -> list[torch.Tensor]:
        """Views of the first call's tensors; writing to them edits the batch."""
        offset = self.calls[0][1]
        return [t.view(self.data, offset + self.layout.storages[t.storage][0]) for t in self.layout.tensors]

    def free_positions(self) -> list[int]:
        """The tensors whose values a probe may change. Broadcast ones are left out, since they cannot be written."""
        fixed = {*self.layout.outputs, *self.layout.constants}
        return [
            position
            for position, tensor in enumerate(self.layout.tensors)
            if position not in fixed and tensor.span >= math.prod(tensor.shape) * dtype_named(tensor.dtype).itemsize > 0
        ]

    def float_positions(self) -> list[int]:
        tensors = self.tensors()
        return [position for position in self.free_positions() if holds_plain_floats(tensors[position])]

    def free_floats(self) -> list[torch.Tensor]:
        tensors = self.tensors()
        return [tensors[position] for position in self.float_positions()]

    def single(self, call: int = 0) -> "Batch":
        """A private copy of one call."""
        index, offset = self.calls[call]
        layout = self.layouts[index]
        return Batch(
            (layout,), ((0, 0),), _scratch_like(self.data, layout.size).copy_(self.data[offset : offset + layout.size])
        )

    def copy(self) -> Self:
        return replace(self, data=self.data.clone())

    def with_argument(self, tensors: Sequence[torch.Tensor]) -> "Batch":
        """A private copy of the first call, with a list of these tensors as one more positional argument."""
        own, offset = self.layout, self.calls[0][1]
        dense = [tensor.resolve_conj().contiguous() for tensor in tensors]
        *starts, size = accumulate((aligned(tensor.nbytes) for tensor in dense), initial=own.size)
        numbers = range(len(own.tensors), len(own.tensors) + len(dense))
        argument = [len(own.tree["arguments"]), {"list": [{"tensor": number} for number in numbers]}]
        added = (TensorLayout(**describe(tensor), storage=len(own.storages) + n) for n, tensor in enumerate(dense))
        layout = CallLayout(
            tree=own.tree | {"arguments": [*own.tree["arguments"], argument]},
            tensors=(*own.tensors, *added),
            names=(*own.names, *(f"output {number}" for number in numbers)),
            storages=(*own.storages, *((start, tensor.nbytes) for start, tensor in zip(starts, dense, strict=True))),
            size=size,
        )
        batch = Batch((layout,), ((0, 0),), _scratch_like(self.data, size))
        batch.data[: own.size].copy_(self.data[offset : offset + own.size])
        for place, tensor in zip(batch.tensors()[len(own.tensors) :], dense, strict=True):
            place.copy_(tensor)
        return batch

    def repeated(self, count: int) -> "Batch":
        """The first call's values at `count` different addresses."""
        size, offset = self.layout.size, self.calls[0][1]
        data = _scratch_like(self.data, count * size)
        data.view(count, size).copy_(self.data[offset : offset + size])
        return Batch((self.layout,), tuple((0, n * size) for n in range(count)), data)

    def first_rows(self, positions: list[int], rows: int) -> Self:
        tensors = tuple(
            tensor.model_copy(update={"shape": (rows, *tensor.shape[1:])}) if position in positions else tensor
            for position, tensor in enumerate(self.layout.tensors)
        )
        return replace(self, layouts=(self.layout.model_copy(update={"tensors": tensors}),), calls=((0, 0),))


@dataclass(frozen=True)
class Outputs:
    layouts: tuple[tuple[TensorLayout, ...], ...]
    calls: tuple[tuple[int, tuple[int, ...]], ...]
    """For each call, its layout's index and each output's offset in `data`."""
    data: torch.Tensor

    def of_call(self, call: int = 0) -> list[torch.Tensor]:
        index, offsets = self.calls[call]
        return [tensor.view(self.data, offset) for tensor, offset in zip(self.layouts[index], offsets, strict=True)]

    def stacked(self) -> list[torch.Tensor] | None:
        """Each output over all calls, without a copy. None when the calls' outputs differ in layout."""
        starts = [offsets[0] if offsets else 0 for _, offsets in self.calls]
        steps = {after - before for before, after in pairwise(starts)}
        spacings = {tuple(offset - offsets[0] for offset in offsets) for _, offsets in self.calls}
        if len(self.layouts) != 1 or len(steps) > 1 or len(spacings) > 1 or min(steps, default=0) < 0:
            return None
        repeat = (len(self.calls), steps.pop() if steps else 0)
        return [t.view(self.data, offset, repeat) for t, offset in zip(self.layouts[0], self.calls[0][1], strict=True)]
