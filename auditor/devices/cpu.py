"""The CPU as a device."""

import os
import platform
import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy
import torch

from kaudit.auditor.devices.base import Device, OutputReader, Port, Rates, Regions, SharedBuffer
from kaudit.auditor.devices.claims import core_claim
from kaudit.auditor.devices.process_reader import ProcessReader
from kaudit.auditor.files import machine
from kaudit.auditor.files.memory_files import Mapping, in_huge_pages, memory_file
from kaudit.auditor.model import Telemetry

_ASSUMED_CACHE = 64 << 20
_STOLEN_SHARE = 0.1
_JITTER = 0.2
_UNITS = {"K": 1 << 10, "M": 1 << 20, "G": 1 << 30}


def _caches(core: int) -> list[tuple[int, str]]:
    """Size and sharing cores of each cache that a core uses, the last level last."""
    caches = []
    for index in sorted(Path(f"/sys/devices/system/cpu/cpu{core}/cache").glob("index*")):
        with suppress(OSError, ValueError, KeyError):
            size = (index / "size").read_text().strip()
            caches.append((int(size[:-1]) * _UNITS[size[-1]], (index / "shared_cpu_list").read_text()))
    return caches or [(_ASSUMED_CACHE, "all")]


def _cpu_information(field: str) -> str | None:
    with Path("/proc/cpuinfo").open() as lines:
        return next((line.partition(":")[2].strip() for line in lines if line.startswith(field)), None)


class CpuDevice(Device):
    kind = "cpu"
    runs_builds = uses_main_memory = True
    nominal_rates = Rates(flops=60e9, moved=8e9, handled=0.6e9, is_for_one_core=True)

    def __init__(self, added_seconds: float = 0.0) -> None:
        """`added_seconds` is for tests: each timed run costs about so much more, as it does on a GPU."""
        self._added_seconds = added_seconds
        self._cores = sorted(os.sched_getaffinity(0))
        self._ticks = machine.stolen_ticks(self._cores)
        caches = [_caches(core) for core in self._cores]
        last_levels = [own[-1] for own in caches]
        count = "1 core" if len(self._cores) == 1 else f"{len(self._cores)} cores"
        self.name = f"{_cpu_information('model name') or platform.machine()}, {count}"
        if added_seconds:
            self.name += f", with {added_seconds * 1e3:g} ms added to each run"
        self.draws_ahead = len(self._cores) > 1
        self.claims = tuple(map(core_claim, self._cores))
        self.cache_bytes = sum(size for size, _ in set(last_levels))
        self.pool_bytes = max(128 << 20, 2 * self.cache_bytes)
        # Each core clears its own caches, and its share of the one that it has in common with others.
        shares = [
            max([2 * own[-1][0] // last_levels.count(own[-1]), *(2 * size for size, _ in own[:-1])]) for own in caches
        ]
        self._ballast = [numpy.ones(share // 8, dtype=numpy.uint64) for share in shares]
        self._threads = [
            ThreadPoolExecutor(1, initializer=os.sched_setaffinity, initargs=(0, {core})) for core in self._cores
        ]

    def allocate(self, size: int) -> SharedBuffer:
        return shared_memory(size)

    def reader(self, pid: int, inputs: Callable[[], torch.Tensor]) -> OutputReader:
        return _DelayedReader(pid, self._added_seconds) if self._added_seconds else ProcessReader(pid)

    def free_memory(self) -> int:
        return machine.available_memory()

    def flush(self) -> None:
        # Reading leaves clean lines, so no arm pays for writing the flush back.
        self._on_every_core([ballast.max for ballast in self._ballast])

    def warm(self, data: torch.Tensor) -> None:
        parts = numpy.array_split(data.numpy().view(numpy.uint64), len(self._cores))
        self._on_every_core([part.sum for part in parts])

    def _on_every_core(self, jobs: list[Callable[[], Any]]) -> None:
        for future in [thread.submit(job) for thread, job in zip(self._threads, jobs, strict=True)]:
            future.result()

    def telemetry(self, workers: int) -> Telemetry:
        runnable = int(Path("/proc/loadavg").read_text().split()[3].partition("/")[0])
        spare_cores = (os.cpu_count() or 0) - len(self._cores)
        before, self._ticks = self._ticks, machine.stolen_ticks(self._cores)
        stolen, total = (now - then for now, then in zip(self._ticks, before, strict=True))
        # One tick can be the rounding of a much shorter loss.
        throttled = stolen > 1 and stolen > _STOLEN_SHARE * total
        reasons = ("the hypervisor ran other machines",) * throttled
        return Telemetry(other_processes=max(runnable - 1 - spare_cores, 0), throttle_reasons=reasons)

    def close(self) -> None:
        for thread in self._threads:
            thread.shutdown()


class _DelayedReader(ProcessReader):
    asynchronous = True

    def __init__(self, pid: int, seconds: float) -> None:
        super().__init__(pid)
        self._seconds = seconds

    def spot_check(self, regions: Regions) -> None:
        time.sleep(self._seconds * random.uniform(1 - _JITTER, 1 + _JITTER))


def shared_memory(size: int) -> SharedBuffer:
    # A worker that shrank the file would crash the judge on its next write.
    descriptor = memory_file(fixed_size=in_huge_pages(size))
    mapping = Mapping(descriptor, size, is_new=True)
    data = torch.frombuffer(mapping.memory, dtype=torch.uint8)
    return SharedBuffer(data, {"size": size}, (descriptor,), partial(os.close, descriptor), mapping.discard)


class CpuPort(Port):
    def __init__(self, handle: dict[str, Any], descriptors: list[int]) -> None:
        self._memory = Mapping(descriptors[0], handle["size"]).memory
        os.close(descriptors[0])

    def window(self, offset: int, size: int) -> torch.Tensor:
        if size == 0:
            return torch.empty(0, dtype=torch.uint8)
        return torch.frombuffer(self._memory, dtype=torch.uint8, count=size, offset=offset)
