"""Stops a worker, with all that it started, whenever it is not its turn."""

import math
import os
import signal
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path

from kaudit.auditor.files import machine

_LONGEST_WAIT_SECONDS = 10.0
_CHARGE_SECONDS = 200e-6


class Freezer(ABC):
    @abstractmethod
    def freeze(self) -> None:
        """Give the order. `settle` waits for it to hold."""

    @abstractmethod
    def thaw(self) -> None: ...

    @abstractmethod
    def members(self) -> list[int]: ...

    @abstractmethod
    def _is_frozen(self) -> bool: ...

    def take_hold(self) -> None:  # noqa: B027
        """Before the worker starts a process that lasts. It can take a hundredth of a second, all of it waiting."""

    def has_escaped(self) -> bool:
        """Whether anything ran since `settle`."""
        return False

    def settle(self) -> float | None:
        """For how many seconds something was still seen running. None if it never stopped."""
        start, running = time.monotonic(), 0.0
        while not self._is_frozen():
            if (running := time.monotonic() - start) > _LONGEST_WAIT_SECONDS:
                return None
            time.sleep(10e-6)
        return running

    def close(self) -> None:  # noqa: B027
        """Called once the worker has ended."""


class SignalFreezer(Freezer):
    """A timer can undo SIGSTOP, so the judge also watches the CPU time of what should be frozen."""

    def __init__(self, leader: int) -> None:
        self._leader = leader
        self._cpu_when_frozen = math.inf

    def freeze(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._leader, signal.SIGSTOP)

    def settle(self) -> float | None:
        settled = super().settle()
        # A thread is charged for its last time slice a moment after it shows as stopped.
        time.sleep(_CHARGE_SECONDS)
        self._cpu_when_frozen = self._cpu_seconds()
        return settled

    def has_escaped(self) -> bool:
        return self._cpu_seconds() - self._cpu_when_frozen > _CHARGE_SECONDS

    def _cpu_seconds(self) -> float:
        total = 0.0
        for pid in self.members():
            with suppress(OSError):
                total += time.clock_gettime((~pid << 3) | 2)  # The id that clock_getcpuclockid(pid) gives.
        return total

    def thaw(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._leader, signal.SIGCONT)

    def members(self) -> list[int]:
        return machine.group_members(self._leader)

    def _is_frozen(self) -> bool:
        for pid in self.members():
            states = {machine.name_and_state(pid, tid)[1] for tid in machine.numbered_entries(f"/proc/{pid}/task")}
            if not states <= set("TtZX"):
                self.freeze()
                return False
        return True


class CgroupFreezer(Freezer):
    def __init__(self, parent: Path, leader: int) -> None:
        self._folder = parent / str(leader)
        self._folder.mkdir()
        self._outside: int | None = leader
        self._switch = os.open(self._folder / "cgroup.freeze", os.O_WRONLY)
        self._events = os.open(self._folder / "cgroup.events", os.O_RDONLY)

    def take_hold(self) -> None:
        if self._outside is not None:
            (self._folder / "cgroup.procs").write_text(str(self._outside))
        self._outside = None

    def freeze(self) -> None:
        os.pwrite(self._switch, b"1", 0)

    def thaw(self) -> None:
        os.pwrite(self._switch, b"0", 0)

    def members(self) -> list[int]:
        return _cgroup_members(self._folder)

    def _is_frozen(self) -> bool:
        events = os.pread(self._events, 256, 0)
        return b"frozen 1" in events or b"populated 0" in events

    def close(self) -> None:
        os.close(self._switch)
        os.close(self._events)
        remove_cgroup(self._folder)


def _cgroup_members(folder: Path) -> list[int]:
    return [int(pid) for pid in (folder / "cgroup.procs").read_text().split()]


def create_cgroup(name: str) -> Path | None:
    """A version 2 cgroup below our own, or None where this user may not make one."""
    try:
        mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
        mount = next(fields[1] for fields in mounts if fields[2] == "cgroup2")
        own = next(line[3:] for line in Path("/proc/self/cgroup").read_text().splitlines() if line.startswith("0::"))
        folder = Path(mount + own, name)
        folder.mkdir()
    except (OSError, StopIteration):
        return None
    if (folder / "cgroup.freeze").exists() and os.access(folder.parent / "cgroup.procs", os.W_OK):
        return folder
    folder.rmdir()
    return None


def remove_cgroup(folder: Path) -> None:
    """End whatever our workers left in a cgroup that we made, and remove it."""
    deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
    while folder.exists() and time.monotonic() < deadline:
        try:
            for child in folder.iterdir():
                if child.is_dir():
                    remove_cgroup(child)
            for pid in _cgroup_members(folder):
                os.kill(pid, signal.SIGKILL)
            folder.rmdir()
        except OSError:
            time.sleep(0.002)
