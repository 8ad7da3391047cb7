"""What all comparisons of an audit share."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import torch

from kaudit.auditor.devices.base import Device
from kaudit.auditor.devices.claims import WAITING, exclusive, on_cores
from kaudit.auditor.devices.names import cores_named
from kaudit.auditor.ipc.messages import Peaks
from kaudit.auditor.model import SandboxLayer
from kaudit.auditor.options import Options
from kaudit.auditor.sandbox.launcher import Launcher


@dataclass(frozen=True)
class AuditContext:
    launcher: Launcher
    device: Device
    options: Options
    seed: int
    sandbox: tuple[SandboxLayer, ...] = ()
    left_out: tuple[str, ...] = ()
    """The parts of the sandbox with which the control kernel fails on this machine."""
    detour: str | None = None
    """For the report: what does not work on this machine, and is done without."""
    modelled_gpu: str | None = None
    """Set where workers map `cuda` to the CPU, and answer as this card would."""
    is_cut_short: bool = False
    """--budget leaves less than --timeout, so a worker that does not answer in time has not hung."""
    for_rewards: bool = False
    """Nobody reads the interval, so more pairs of workers are taken until it is tight."""
    peaks: dict[str, Peaks] = field(default_factory=dict)
    cores: frozenset[int] = field(default_factory=lambda: frozenset(os.sched_getaffinity(0)))

    def with_options(self, **changes: Any) -> Self:
        return replace(self, options=replace(self.options, **changes))

    def environment(self) -> dict[str, Any]:
        return {
            "seed": self.seed,
            "torch": str(torch.__version__),
            "device": self.options.device if cores_named(self.options.device) else self.device.kind,
            "device_name": self.device.name,
            "cache_bytes": self.device.cache_bytes,
            "sandbox": self.sandbox,
        }

    @contextmanager
    def alone(self, progress: Callable[[str], None] = lambda _: None, *, claim: bool = True) -> Iterator[None]:
        """No other audit uses the device meanwhile, and this process keeps to one thread on the audit's cores."""
        threads = torch.get_num_threads()
        # Our own idle threads would go on spinning while a worker is timed.
        torch.set_num_threads(1)
        try:
            with exclusive(self.device.claims if claim else (), partial(progress, WAITING)), on_cores(self.cores):
                yield
        finally:
            torch.set_num_threads(threads)
