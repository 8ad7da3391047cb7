"""One arm, as the judge drives it. `Arm.run` is the whole of a sample."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Literal, NoReturn

import torch

from kaudit.auditor.devices.base import Device
from kaudit.auditor.files import machine
from kaudit.auditor.ipc.failures import Outcome
from kaudit.auditor.ipc.layout import aligned
from kaudit.auditor.ipc.messages import Described, Finished, HeldTensor, Idled, Inspection, Op, Origin, Staged, Trace
from kaudit.auditor.judge.batch import Batch, Outputs
from kaudit.auditor.judge.buffers import GrowingBuffer, require_memory
from kaudit.auditor.model import CacheState
from kaudit.auditor.numerics.distance import same_bits
from kaudit.auditor.sandbox.process import CANDIDATE, TIMED_ROLES, WorkerProcess

Mode = Literal["graph", "poison", "trace", "origin", "ties", "state", "saved state"]
_IDLE_SECONDS = 0.25
_MOST_OF_STAND_IN = 0.6
_HEAD_BYTES, _OVERWRITTEN = 256, 0xA5


@dataclass(frozen=True)
class RunOptions:
    """How one run is made. Both arms of a sample get the same."""

    seed: int = 0
    cache: CacheState | None = None
    """None for a run whose time does not count."""
    copy_outputs: bool = False
    mode: Mode | None = None
    offset: int = 0
    """Where in the shared buffer the inputs go."""
    lap: int | None = None
    """The worker reads the inputs of so many calls into the cache, makes those calls, and goes on to the next lap."""
    output_bytes: int = 0
    """Of one call, if the worker should set memory aside for the whole run."""
    owned: tuple[int, ...] = ()
    """The outputs that the worker must copy into dense memory of its own."""


@dataclass(frozen=True)
class Clock:
    """What the judge's clock showed for one run."""

    seconds: float
    writing_seconds: float = 0.0
    """For writing the inputs and setting the cache, just before."""
    crowded: bool = False
    """The device was at work before that, although every worker was frozen."""


@dataclass(frozen=True)
class Run:
    clock: Clock
    outputs: Outputs
    changed_inputs: frozenset[str]
    """Of a trusted worker, they are looked for only in its first run."""
    reuses_output: bool
    """Two calls returned the same memory."""
    odd_types: tuple[str, ...]
    regions: list[tuple[int, int]]
    unfinished: bool
    """The outputs are not what they were when the clock stopped."""

    @property
    def seconds(self) -> float:
        return self.clock.seconds


class Arm:
    def __init__(
        self,
        worker: WorkerProcess,
        device: Device,
        inputs: GrowingBuffer,
        held: tuple[HeldTensor, ...] = (),
        alone: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        """Within `alone`, no other worker runs."""
        self.worker = worker
        self._alone = alone
        self.held = held
        self.parameters = [each for each in held if each.role == "parameter"]
        self.unanswered: Batch | None = None
        """The inputs of the last run, if that failed."""
        self._device = device
        self._inputs = inputs
        self._reader = device.reader(worker.pid, inputs.data)
        worker.before_close = self._reader.release
        self._runs = 0
        self.first_peak: int | None = None
        """The memory that its first run added. Later ones reuse that."""
        self._last: tuple[list[tuple[int, int]], torch.Tensor] | None = None

    def run(self, batch: Batch, options: RunOptions) -> Run:
        self.unanswered, self._last = batch, None
        worker, reader = self.worker, self._reader
        spot_checks = reader.asynchronous and options.cache is not None
        place = self._place(batch, options)
        before = machine.private_memory(worker.pid) if not self._runs else None
        clock, finished = self._time(batch, place, options, control=False)
        self._runs += 1
        # 7. We take the outputs ourselves, and look at the inputs, before it runs again.
        regions = _regions(finished)
        data, offsets = self._read(regions)
        unfinished = spot_checks and not reader.passes_spot_check(data, offsets)
        is_watched = worker.role == CANDIDATE or self._runs == 1
        changed = _changed_inputs(batch, place) if is_watched else frozenset()
        if worker.role == CANDIDATE:
            self._last = regions, data
        if not spot_checks or worker.role not in TIMED_ROLES or options.mode == "graph":
            reader.release()  # It is about to free memory.

        described = worker.ask("describe", Described)
        if before is not None and len(batch) == 1:
            grown = max(machine.private_memory(worker.pid) - before, 0)
            self.first_peak = grown if self._device.uses_main_memory else described.peak_bytes
        self.unanswered = None
        outputs = self._outputs(described, len(batch), regions, offsets, data)
        return Run(clock, outputs, changed, _overlap(outputs, regions), described.odd_types, regions, unfinished)

    def control(self, batch: Batch, options: RunOptions) -> Clock:
        """Repeats this trusted worker's last run with no kernel in it, which leaves the harness's own cost."""
        return self._time(batch, self._place(batch, options), options, control=True)[0]

    def _place(self, batch: Batch, options: RunOptions) -> torch.Tensor:
        end = options.offset + len(batch.data)
        return self._inputs.shared_with(self.worker, end)[options.offset : end]

    def _time(self, batch: Batch, place: torch.Tensor, options: RunOptions, *, control: bool) -> tuple[Clock, Finished]:
        device, reader, timed = self._device, self._reader, options.cache is not None
        spot_checks = reader.asynchronous and timed

        def learn(said: Staged) -> None:
            if said.blocks is not None:
                reader.learn(said.blocks)

        def spot_check(said: Finished) -> None:
            learn(said)
            reader.spot_check(_regions(said))

        # 1. The worker learns the shapes and is frozen, with all that it started.
        learn(staged := self._stage(batch, options, control=control))
        if spot_checks:
            reader.prepare()
        crowded = timed and not device.is_idle()
        # 2. Only now do the values exist.
        start = time.perf_counter()
        if not control:
            place.copy_(batch.data)
        device.synchronize()
        with self._alone():
            # 3. The cache state, last of all.
            if options.cache == "cold":
                device.flush()
            elif options.cache == "hot":
                device.warm(place)
            writing = time.perf_counter() - start
            # 4 to 6. Our clock runs from its release until it is frozen again. A first call may compile or tune.
            seconds, finished = self.worker.time_run(
                Finished, spot_check if spot_checks else None, may_build=self._runs < 2 or not timed
            )
        learn(finished)
        if control:  # Only a trusted worker makes one, so its word counts.
            seconds -= min(staged.own_seconds, _MOST_OF_STAND_IN * seconds)
        return Clock(seconds, writing, crowded), finished

    def views_of_inputs(self, batch: Batch, run: Run, call: int) -> set[int]:
        """The outputs of one call of the last run that change when we overwrite its inputs. Only for a timed worker."""
        (index, offset), first = batch.calls[call], sum(len(offsets) for _, offsets in run.outputs.calls[:call])
        starts = run.outputs.calls[call][1]
        heads = [(address, min(size, _HEAD_BYTES)) for address, size in run.regions[first : first + len(starts)]]
        inputs = self._place(batch, RunOptions())[offset : offset + batch.layouts[index].size].fill_(_OVERWRITTEN)
        self._device.synchronize()
        now, offsets = self._read(heads)
        spans = zip(offsets, starts, (size for _, size in heads), strict=True)
        # An output that is still being written changes too, but not into our bytes.
        views = {
            n
            for n, (at, was, size) in enumerate(spans)
            if _is_overwritten(now[at : at + size], run.outputs.data[was : was + size])
        }
        if views:
            inputs.copy_(batch.data[offset : offset + len(inputs)])
        return views

    def changes_late(self) -> bool:
        """Whether the last run's outputs go on changing when the worker is left to idle."""
        idled = self.worker.ask("idle", Idled, seconds=_IDLE_SECONDS)
        if self._last is None or idled.changed:
            return idled.changed
        regions, before = self._last
        after, offsets = self._read(regions)
        spans = [slice(offset, offset + size) for offset, (_, size) in zip(offsets, regions, strict=True)]
        return not all(torch.equal(before[span], after[span]) for span in spans)

    def inspect(self) -> Inspection:
        return self.worker.ask("inspect", Inspection)

    def trace(self, batch: Batch) -> tuple[Op, ...]:
        self.run(batch, RunOptions(mode="trace"))
        return self.worker.ask("traced", Trace).ops

    def runs_own_kernel(self, two_calls: Batch) -> bool | None:
        self.run(two_calls, RunOptions(mode="origin"))
        return self.worker.ask("origin", Origin).own_kernel

    def close(self) -> None:
        self._last = None
        self.worker.close()

    def _stage(self, batch: Batch, options: RunOptions, *, control: bool) -> Staged:
        if options.mode == "graph" and not control:
            self._reader.release()  # A capture empties the allocator's cache.
        return self.worker.ask(
            "stage",
            Staged,
            layouts=[layout.model_dump() for layout in batch.layouts],
            places=[(index, options.offset + offset) for index, offset in batch.calls],
            seed=options.seed,
            # A copy on the caller's stream sees what a caller would, and so misses what another stream writes later.
            copies=options.copy_outputs or (self._reader.asynchronous and options.cache is None),
            mode=options.mode,
            control=control,
            lap=options.lap,
            output_bytes=options.output_bytes,
            owned=options.owned,
        )

    def _read(self, regions: list[tuple[int, int]]) -> tuple[torch.Tensor, list[int]]:
        *offsets, total = accumulate((aligned(size) for _, size in regions), initial=0)
        if total > self.worker.memory_limit:
            self.worker.fail(Outcome.OUT_OF_MEMORY, f"returned {total / 2**30:.1f} GiB of outputs")
        if total > 1 << 28 and self._device.uses_main_memory:  # A GPU's allocator says so itself.
            require_memory(self._device, total)
        if (data := self._reader.read(regions, offsets, total)) is None:
            self._garbled()
        return data, offsets

    def _outputs(
        self, described: Described, calls: int, regions: list[tuple[int, int]], offsets: list[int], data: torch.Tensor
    ) -> Outputs:
        """The description comes after the clock, so it may only say how to read the bytes that we hold."""
        if len(described.calls) != calls or max(described.calls) >= len(described.layouts):
            self._garbled()
        spans = [[tensor.span for tensor in layout] for layout in described.layouts]
        sizes = [size for _, size in regions]
        if (
            [span for index in described.calls for span in spans[index]] != sizes
            or any(tensor.start for layout in described.layouts for tensor in layout)
            or any(offset % 16 or offset + size > len(data) for offset, size in zip(offsets, sizes, strict=True))
        ):
            self._garbled()
        ends = accumulate((len(spans[index]) for index in described.calls), initial=0)
        places = (tuple(offsets[start:end]) for start, end in pairwise(ends))
        return Outputs(described.layouts, tuple(zip(described.calls, places, strict=True)), data)

    def _garbled(self) -> NoReturn:
        self.worker.fail(Outcome.GARBLED, "returned outputs that do not lie where it said they would")


def _is_overwritten(now: torch.Tensor, before: torch.Tensor) -> bool:
    return bool((now == _OVERWRITTEN).all()) and not torch.equal(now, before)


def _regions(said: Finished) -> list[tuple[int, int]]:
    return list(zip(said.regions[::2], said.regions[1::2], strict=False))


def _changed_inputs(batch: Batch, now: torch.Tensor) -> frozenset[str]:
    before, after = batch.data.to(now.device).view(torch.int64), now.view(torch.int64)
    if not batch.layout.outputs and same_bits([before], [after]):
        return frozenset()
    changed: set[str] = set()
    for index, offset in batch.calls:
        layout = batch.layouts[index]
        writable = {layout.tensors[position].storage for position in layout.outputs}
        for storage, (start, size) in enumerate(layout.storages):
            words = slice((offset + start) // 8, (offset + start + size + 7) // 8)
            if storage not in writable and not same_bits([before[words]], [after[words]]):
                tensors = zip(layout.names, layout.tensors, strict=True)
                changed.update(name for name, tensor in tensors if tensor.storage == storage)
    return frozenset(changed)


def _overlap(outputs: Outputs, regions: list[tuple[int, int]]) -> bool:
    owners = (call for call, (_, offsets) in enumerate(outputs.calls) for _ in offsets)
    first_owner: dict[int, int] = {}
    return any(
        size and first_owner.setdefault(address, call) != call
        for (address, size), call in zip(regions, owners, strict=True)
    )
