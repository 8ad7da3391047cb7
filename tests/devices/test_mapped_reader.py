"""The judge's reading of a worker's GPU memory, with main memory in its place."""

import pytest
import torch

from kaudit.auditor.devices.mapped_reader import MappedReader
from kaudit.auditor.ipc.messages import Block

SIZE = 1 << 20
FIRST, SECOND, FORGED, INPUTS = (number << 30 for number in range(1, 5))
"""Where the worker says that its blocks are."""


def block(address):
    return Block(address=address, handle=None if address == INPUTS else f"{address:0128x}")


class Memory:
    kind = "cpu"

    def __init__(self):
        self.bytes = torch.randint(256, (6 * SIZE,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
        self.second, _, self.first, _, self.inputs, self.larger_inputs = self.bytes.split(SIZE)
        self.mapped = set()

    def open(self, handle):
        if (found := {block(FIRST).handle: self.first, block(SECOND).handle: self.second}.get(handle)) is None:
            return None
        self.mapped.add(found.data_ptr())
        return found.data_ptr(), SIZE

    def unmap(self, address):
        self.mapped.remove(address)

    def window(self, address, size):
        return self.bytes[address - self.bytes.data_ptr() :][:size]

    def synchronize(self):
        pass


@pytest.fixture
def memory():
    return Memory()


@pytest.fixture
def reader(memory):
    reader = MappedReader(memory, lambda: memory.inputs)
    reader.learn([block(address) for address in (INPUTS, SECOND, FORGED, FIRST)])
    return reader


def test_outputs_come_from_their_blocks(reader, memory):
    data = reader.read([(SECOND + 8, 4), (0, 0), (INPUTS + SIZE - 4, 4), (FIRST, 4)], [0, 4, 4, 8], 12)
    assert torch.equal(data, torch.cat([memory.second[8:12], memory.inputs[-4:], memory.first[:4]]))


@pytest.mark.parametrize("region", [(FIRST + SIZE - 3, 4), (FIRST - 1, 1), (FORGED, 1), (2**63 - 1, 2**63 - 1)])
def test_memory_outside_the_blocks_is_refused(reader, region):
    reader.spot_check([region])
    assert reader.read([(SECOND, 4), region], [0, 4], 8) is None


def test_inputs_are_followed_to_a_new_buffer(reader, memory):
    reader.prepare()
    memory.inputs = memory.larger_inputs
    assert torch.equal(reader.read([(INPUTS, 16)], [0], 16), memory.larger_inputs[:16])


def test_only_what_is_needed_stays_mapped(reader, memory):
    reader.read([(FIRST, 4)], [0], 4)
    assert memory.mapped == {memory.first.data_ptr()}
    reader.prepare()
    reader.learn([block(SECOND)])
    assert memory.mapped == {memory.second.data_ptr()}
    reader.release()
    assert not memory.mapped


@pytest.mark.parametrize(
    ("late", "matches"),
    [
        pytest.param(lambda memory: memory.second[4:], True, id="beside the outputs"),
        pytest.param(lambda memory: memory.second[2:3], False, id="a byte of a scalar beside a large output"),
        pytest.param(lambda memory: memory.first[-SIZE // 1000 :], False, id="a thousandth of a large output"),
    ],
)
def test_seal_shows_what_was_written_late(reader, memory, late, matches):
    regions, offsets = [(FIRST, SIZE), (0, 0), (SECOND, 4)], [0, SIZE, SIZE]
    reader.spot_check(regions)
    late(memory).add_(1)
    assert reader.passes_spot_check(reader.read(regions, offsets, SIZE + 4), offsets) == matches


def test_run_without_outputs_is_sealed(reader):
    reader.spot_check([])
    assert reader.passes_spot_check(reader.read([], [], 0), [])
