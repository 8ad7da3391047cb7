"""The process that workers fork from.

It has imported torch, holds no seed or buffer, and has neither run a parallel op nor touched CUDA.
When the judge goes, however it goes, this process ends the workers and removes what they used.
"""

import ctypes
import faulthandler
import gc
import importlib
import os
import shutil
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from itertools import cycle
from pathlib import Path
from types import ModuleType

from kaudit.auditor.devices.torch_settings import backend_flags
from kaudit.auditor.ipc import wire
from kaudit.auditor.sandbox import confinement
from kaudit.auditor.sandbox.freezer import remove_cgroup
from kaudit.auditor.worker.cores import bound_to
from kaudit.auditor.worker.observation import untouched_attributes
from kaudit.auditor.worker.server import serve

_SET_PARENT_DEATH_SIGNAL = 1
_SET_CHILD_SUBREAPER = 36


def main(descriptor: int, scratch: str, cgroup: str, backward: bool) -> None:
    _do_once_for_all_workers()
    if backward:  # A first backward pass imports this, which would cost each worker most of a second.
        _preload("torch.fx.experimental.symbolic_shapes")
    judge = socket.socket(fileno=descriptor)
    ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    gc.freeze()  # Or each worker's first collection would copy every page that it shares with us.
    workers: set[int] = set()
    tried: set[str] = set()
    cores = cycle(sorted(os.sched_getaffinity(0)))
    try:
        while True:
            request, descriptors = wire.receive(judge)
            if request["do"] == "fork":
                for name in set(request["preloaded"]) - tried:
                    tried.add(name)
                    _preload(name)
                pid = _fork(judge, next(cores), *descriptors)
                workers.add(pid)
                wire.send(judge, pid)
            elif request["do"] == "preload_triton":
                # Hashing its library for the cache's keys would cost each worker a second or more.
                _preload("triton.runtime.cache", lambda cache: cache.triton_key())
                wire.send(judge, 0)
            else:
                workers.remove(request["pid"])
                wire.send(judge, _end(request["pid"]))
    except (EOFError, ConnectionError):
        pass
    finally:
        for pid in workers:
            _end(pid)
        if cgroup:
            remove_cgroup(Path(cgroup))
        shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)


def _do_once_for_all_workers() -> None:
    """Each would otherwise repeat these, and copy every page that they touch."""
    importlib.import_module("numpy.random")
    backend_flags()  # The first question for the threads makes torch survey the CPU.
    confinement.prepare()
    untouched_attributes()


def _preload(name: str, prepare: Callable[[ModuleType], object] = lambda _: None) -> None:
    with suppress(Exception):  # Each worker then does it, or fails to, by itself.
        prepare(importlib.import_module(name))
    gc.freeze()


def _fork(judge: socket.socket, core: int, channel: int, log: int) -> int:
    if pid := os.fork():
        os.setpgid(pid, pid)
        os.close(channel)
        os.close(log)
        return pid
    try:
        with bound_to([core]):  # A scheduler may leave workers that start together on one core.
            judge.close()
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL, 0, 0, 0)
        os.dup2(log, 1)
        os.dup2(log, 2)
        os.close(log)
        faulthandler.enable(2)  # The judge reads from the log where a fatal signal struck.
        os.set_inheritable(channel, False)
        serve(socket.socket(fileno=channel))
    finally:
        os._exit(1)


def _end(leader: int) -> int:
    """End a worker's whole process group, and return the worker's exit code."""
    with suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)
    os.kill(leader, signal.SIGKILL)
    _, status = os.waitpid(leader, 0)
    with suppress(ChildProcessError):
        while True:
            os.waitpid(-leader, 0)
    return os.waitstatus_to_exitcode(status)
