"""Keeps torch's threads on cores of their own.

A scheduler may wake them all on one core. They then spin at each barrier, and a call takes ten times as long.
"""

import ctypes
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch


def _physical(cores: list[int]) -> list[int]:
    first_of: dict[str, int] = {}
    for core in cores:
        with suppress(OSError):
            siblings = Path(f"/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list").read_text()
            first_of.setdefault(siblings, core)
    return list(first_of.values())


def bind_torch_threads() -> list[int]:
    """Returns their cores. The first is left for the main thread."""
    allowed, threads = sorted(os.sched_getaffinity(0)), torch.get_num_threads()
    cores = allowed if threads == len(allowed) else _physical(allowed)
    # With fewer threads than cores, the machine may be shared with other audits that would pick the same ones.
    if threads != len(cores) or threads == 1:
        return []
    openmp = ctypes.CDLL(None)
    if not hasattr(openmp, "GOMP_parallel"):
        return []

    # OMP_PROC_BIND would also bind the main thread for good, and with it every compiler that it starts.
    @ctypes.CFUNCTYPE(None, ctypes.c_void_p)  # type: ignore[untyped-decorator]
    def bind_own_thread(_: int) -> None:
        if number := openmp.omp_get_thread_num():
            os.sched_setaffinity(0, {cores[number]})

    openmp.GOMP_parallel(bind_own_thread, None, threads, 0)
    return cores


@contextmanager
def bound_to(cores: Collection[int]) -> Iterator[None]:
    """Never around a kernel, since the threads that it starts would inherit the bond. No cores leave it free."""
    if not cores:
        yield
        return
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)
