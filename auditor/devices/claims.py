"""File locks that keep one user's audits from sharing a GPU or a core. A lock ends with its process."""

import fcntl
import os
import platform
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from kaudit.auditor.files.cache import cache_folder
from kaudit.auditor.ipc.failures import CannotCheck

WAITING = "waiting for another audit to leave the device"
_POLL_SECONDS = 0.2


class _Held(threading.local):
    names: frozenset[str] = frozenset()


_held = _Held()


def core_claim(core: int) -> str:
    return f"core-{core}"


@contextmanager
def exclusive(names: Iterable[str], on_wait: Callable[[], None] = lambda: None) -> Iterator[None]:
    with ExitStack() as stack:
        # Always in the same order, so that two audits cannot wait for each other.
        for name in sorted(set(names) - _held.names):
            if not _claim(name, stack, wait=False):
                on_wait()
                _claim(name, stack, wait=True)
        yield


@contextmanager
def free_cores(count: int) -> Iterator[list[int]]:
    """Claims any `count` of the cores that this process may use, as soon as so many are free."""
    allowed = sorted(os.sched_getaffinity(0))
    while True:
        with ExitStack() as stack:
            cores: list[int] = []
            for core in allowed:
                if len(cores) < count and _claim(core_claim(core), stack, wait=False):
                    cores.append(core)
            if len(cores) == min(count, len(allowed)):
                yield cores
                return
        time.sleep(_POLL_SECONDS)


@contextmanager
def on_cores(cores: Iterable[int]) -> Iterator[None]:
    """For this thread, and all that it starts meanwhile."""
    allowed, wanted = os.sched_getaffinity(0), set(cores)
    if not wanted or not wanted <= allowed:
        raise CannotCheck(f"Those cores are not there. This process may use {', '.join(map(str, sorted(allowed)))}.")
    os.sched_setaffinity(0, wanted)
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


def _claim(name: str, stack: ExitStack, *, wait: bool) -> bool:
    """Where the cache cannot be written, nothing is claimed, and only the telemetry shows a neighbour."""
    with suppress(OSError):
        folder = cache_folder() / "claims"
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        # Machines may have a home folder in common.
        file = stack.enter_context((folder / f"{platform.node()}-{name}").open("a"))
        try:
            fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        stack.callback(setattr, _held, "names", _held.names)
        _held.names |= {name}
    return True
