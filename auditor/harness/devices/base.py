"""What the judge and a worker each need of a device."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from kaudit.auditor.model import Telemetry


@dataclass(frozen=True)
class SharedBuffer:
    """Memory that the judge owns and one worker may map."""

    data: torch.Tensor
    handle: dict[str, Any]
    descriptors: tuple[int, ...]
    release: Callable[[], None]
    discard: Callable[[], None] = lambda: None
    """Gives up the contents, and their memory where the device can, until the next write."""


class Device(ABC):
    """The judge's side."""

    kind: str
    """As torch spells it: `cpu` or `cuda:0`."""
    name: str
    claims: tuple[str, ...]
    """The parts of the machine that no other audit may use while this one times."""
    cache_bytes: int
    pool_bytes: int
    """The most that the inputs and outputs of one run may take, unless a single call needs more."""
    asynchronous: bool
    """Freezing a worker does not stop its work, so results must be handed over before the clock stops."""

    @abstractmethod
    def allocate(self, size: int) -> SharedBuffer: ...

    @abstractmethod
    def free_memory(self) -> int: ...

    @abstractmethod
    def flush(self) -> None:
        """Push everything out of the caches."""

    @abstractmethod
    def warm(self, data: torch.Tensor) -> None:
        """Bring `data` into the last-level cache, as far as it fits."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for the judge's own work."""

    @abstractmethod
    def telemetry(self, workers: int) -> Telemetry:
        """Read while all our `workers` are frozen."""

    @abstractmethod
    def close(self) -> None: ...


class Port(ABC):
    """A worker's side: one mapping of a `SharedBuffer`."""

    @abstractmethod
    def window(self, offset: int, size: int) -> torch.Tensor:
        """Those bytes, as a tensor with a storage of its own."""

    @abstractmethod
    def close(self) -> None: ...
