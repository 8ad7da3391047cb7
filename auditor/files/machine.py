"""What Linux says about this machine and its processes."""

import os
from contextlib import suppress
from pathlib import Path


def _field(path: Path, name: str) -> int:
    with suppress(OSError):
        for line in path.read_text().splitlines():
            if line.startswith(name):
                return int(line.split()[1])
    return 0


def available_memory() -> int:
    available = _field(Path("/proc/meminfo"), "MemAvailable:") * 1024
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            available = min(available, int(Path(limit).read_text()))
    return available


def out_of_memory_kills() -> int:
    return _field(Path("/proc/vmstat"), "oom_kill")


def stolen_ticks(cores: list[int]) -> tuple[int, int]:
    """How long these cores have waited for a hypervisor, and all their time."""
    names = {f"cpu{core}" for core in cores}
    rows = [line.split() for line in Path("/proc/stat").read_text().splitlines()]
    ticks = [[int(count) for count in row[1:9]] for row in rows if row[0] in names and len(row) > 8]
    return sum(row[7] for row in ticks), sum(map(sum, ticks))


def private_memory(pid: int) -> int:
    """gVisor gives only the whole resident size, which also counts what is shared."""
    status = Path(f"/proc/{pid}/status")
    return (_field(status, "RssAnon:") or _field(status, "VmRSS:")) * 1024


def can_watch_memory() -> bool:
    return private_memory(os.getpid()) > 0


def peak_memory(pid: int) -> int:
    """Where no peak is kept, as under gVisor, it may have been all that there is."""
    return _field(Path(f"/proc/{pid}/status"), "VmHWM:") * 1024 or available_memory()


def name_and_state(pid: int, thread: int | None = None) -> tuple[str, str]:
    """A process that has gone is in state `X`."""
    try:
        stat = Path(f"/proc/{pid}/task/{thread or pid}/stat").read_text(errors="replace")
    except OSError:
        return "", "X"
    head, _, tail = stat.rpartition(") ")
    return head.partition("(")[2], tail[:1]


def numbered_entries(folder: str) -> list[int]:
    try:
        return [int(entry.name) for entry in os.scandir(folder) if entry.name.isdigit()]
    except OSError:
        return []


def group_members(leader: int) -> list[int]:
    members = []
    for pid in numbered_entries("/proc"):
        with suppress(OSError):
            if os.getpgid(pid) == leader:
                members.append(pid)
    return members
