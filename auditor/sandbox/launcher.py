"""Starts the process that workers fork from. This module needs no torch, so both processes import it in parallel."""

import json
import os
import site
import socket
import subprocess
import sys
import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Self

from kaudit.auditor.ipc import wire
from kaudit.auditor.ipc.failures import CannotCheck
from kaudit.auditor.sandbox import policy
from kaudit.auditor.sandbox.freezer import CgroupFreezer, Freezer, SignalFreezer, create_cgroup, remove_cgroup

# The collector would take a sixth of the imports' time. Each worker turns it on again.
_START = (
    "import gc, json, sys; gc.disable(); paths, *rest = json.loads(sys.argv[1]); sys.path[:0] = paths; "
    "from kaudit.auditor.worker.zygote import main; main(*rest)"
)
# Small cached chunks keep freed tensors from merging, so the heap would grow, and fault, during timed calls.
_MALLOC_TUNING = "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0:glibc.malloc.hugetlb=1"


class Launcher:
    def __init__(self, *, use_cgroup: bool = True, threads: int | None = None, backward: bool = False) -> None:
        self.scratch = Path(tempfile.mkdtemp(prefix="kaudit-")).resolve()
        self.cgroup = create_cgroup(self.scratch.name) if use_cgroup else None
        self._channel, theirs = socket.socketpair()
        self._importers: dict[str, set[int]] = {name: set() for name in wire.SLOW_IMPORTS}
        self._log = self.scratch / "launcher.log"
        # -I drops these too, and a worker must get the same kaudit and torch as this process.
        paths = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path.startswith("/")]
        paths += [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
        arguments = json.dumps([paths, theirs.fileno(), str(self.scratch), str(self.cgroup or ""), backward])
        usual = {} if threads is None else {"OMP_NUM_THREADS": str(threads)}
        with theirs, self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-B", "-c", _START, arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd="/",
                env=usual | policy.inherited_environment() | {"GLIBC_TUNABLES": _MALLOC_TUNING},
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def fork(self, channel: int, log: int) -> tuple[int, Freezer]:
        common = [name for name, workers in self._importers.items() if len(workers) > 1]
        pid = self._ask({"do": "fork", "preloaded": common}, [channel, log])
        return pid, CgroupFreezer(self.cgroup, pid) if self.cgroup else SignalFreezer(pid)

    def note_imports(self, worker: int, names: Collection[object]) -> None:
        """What two workers have needed is loaded once for all later ones."""
        for name, workers in self._importers.items():
            if len(workers) < 2 and name in names:
                workers.add(worker)

    def preload_triton(self) -> None:
        """Only for a real GPU, since a modelled one must switch on the interpreter before Triton is imported."""
        self._ask({"do": "preload_triton"})

    def end(self, pid: int) -> int:
        return self._ask({"do": "end", "pid": pid})

    def _ask(self, request: dict[str, object], descriptors: Sequence[int] = ()) -> int:
        try:
            wire.send(self._channel, request, descriptors)
            return int(wire.receive(self._channel)[0])
        except (EOFError, OSError):
            said = self._log.read_text(errors="replace").strip().splitlines() if self._log.exists() else []
            raise CannotCheck(f"The process that starts workers has ended: {said[-1] if said else 'killed'}") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._channel.close()
        self._process.wait()
        if self.cgroup:
            remove_cgroup(self.cgroup)
