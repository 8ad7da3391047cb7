"""Copies outputs out of a worker's GPU memory, which the judge maps.

Freezing a process does not stop its queued kernels, and a copy of every output on the clock would cost as much as a
memory-bound kernel does. So only bytes at secret places are taken on the clock, and the whole copy must match them.
"""

import secrets
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy
import torch

from kaudit.auditor.devices.base import OutputReader, Regions
from kaudit.auditor.ipc.messages import Block

SEALED_BYTES = 1 << 16
"""Of one run. Each output gets an equal share, however small it is."""
_LEAST_OF_EACH = 16


class Mapper(Protocol):
    kind: str

    def open(self, handle: str) -> tuple[int, int] | None:
        """The address and the true size of the block, in this process. None if there is no such block."""

    def unmap(self, address: int) -> None: ...

    def window(self, address: int, size: int) -> torch.Tensor: ...

    def synchronize(self) -> None: ...


class MappedReader(OutputReader):
    asynchronous = True

    def __init__(self, mapper: Mapper, inputs: Callable[[], torch.Tensor]) -> None:
        self._mapper = mapper
        self._inputs = inputs
        self._secret = torch.Generator(mapper.kind).manual_seed(secrets.randbits(63))
        self._opened: dict[str, tuple[int, int]] = {}
        self._blocks: list[Block] = []
        self._sealed: tuple[numpy.ndarray, torch.Tensor, torch.Tensor] | None = None
        self._indexed_inputs: tuple[int, int] | None = None
        """The buffer that `_table` was made for. None once the blocks have changed."""

    def learn(self, blocks: Sequence[Block]) -> None:
        self._blocks = sorted(blocks, key=lambda block: block.address)
        self._close(self._opened.keys() - {block.handle for block in blocks})

    def prepare(self) -> None:
        self._open(self._blocks)
        # A rehearsal, since Python and torch are several times slower on a path that has left the CPU's caches.
        self.spot_check([(block.address, 1) for block in self._blocks if block.handle is None])

    def release(self) -> None:
        self._close(set(self._opened))

    def spot_check(self, regions: Regions) -> None:
        self._sealed = None
        if (located := self._locate(regions)) is None:
            return
        kept = numpy.flatnonzero(located[1])
        starts, sizes = torch.from_numpy(located[:, kept]).to(self._mapper.kind)
        shape = max(SEALED_BYTES // max(len(kept), 1), _LEAST_OF_EACH), len(kept)
        places = torch.randint(1 << 62, shape, generator=self._secret, device=self._mapper.kind).remainder_(sizes)
        self._sealed = kept, places, self._whole.take(places + starts)
        self._mapper.synchronize()

    def passes_spot_check(self, data: torch.Tensor, offsets: Sequence[int]) -> bool:
        if self._sealed is None:
            return False
        kept, places, taken = self._sealed
        starts = torch.from_numpy(numpy.array(offsets, dtype=numpy.int64)[kept]).to(data.device)
        return torch.equal(data.take(places + starts), taken)

    def read(self, regions: Regions, offsets: Sequence[int], size: int) -> torch.Tensor | None:
        if (located := self._locate(regions)) is None:
            return None
        data = torch.empty(size, dtype=torch.uint8, device=self._mapper.kind)
        for (start, length), offset in zip(located.T.tolist(), offsets, strict=True):
            if length:
                data[offset : offset + length].copy_(self._whole[start : start + length])
        self._mapper.synchronize()
        return data

    def _locate(self, regions: Regions) -> numpy.ndarray | None:
        """A row of starts in `_whole`, and one of sizes. None unless every region lies within one block."""
        addresses, sizes = numpy.array(regions, dtype=numpy.int64).reshape(-1, 2).T
        self._index()
        # Column 0 is an empty block at address 0, so that every address has one at or below it.
        columns = numpy.searchsorted(self._table[0], addresses, side="right") - 1
        if unmapped := columns[(self._table[2, columns] == 0) & (columns > 0) & (sizes > 0)].tolist():
            self._open([self._blocks[column - 1] for column in set(unmapped)])
            self._index()
        theirs, ours, room = self._table[:, columns]
        within = addresses - theirs
        if ((sizes > room - within) & (sizes > 0)).any():
            return None
        return numpy.stack([ours + within, sizes])

    def _open(self, blocks: Sequence[Block]) -> None:
        for handle in {block.handle for block in blocks if block.handle} - self._opened.keys():
            if opened := self._mapper.open(handle):
                self._opened[handle], self._indexed_inputs = opened, None

    def _close(self, handles: set[str]) -> None:
        for handle in handles:
            self._mapper.unmap(self._opened.pop(handle)[0])
        self._indexed_inputs = None

    def _index(self) -> None:
        """One tensor spans all blocks, and the gaps between them, so that one launch can take bytes from each."""
        buffer = self._inputs()
        if (inputs := (buffer.data_ptr(), len(buffer))) == self._indexed_inputs:
            return
        self._indexed_inputs = inputs
        ours = [self._opened.get(block.handle, (0, 0)) if block.handle else inputs for block in self._blocks]
        first = min((address for address, size in ours if size), default=0)
        end = max((address + size for address, size in ours if size), default=0)
        self._whole = self._mapper.window(first, end - first)
        rows = ((block.address, at - first, size) for block, (at, size) in zip(self._blocks, ours, strict=True))
        self._table = numpy.array([(0, 0, 0), *rows], dtype=numpy.int64).T.copy()
