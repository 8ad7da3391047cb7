"""The interfaces of a device: `Device` in the judge's process, and `Backend` and `Port` in a worker's."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kaudit.auditor.ipc.messages import Block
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


Regions = Sequence[tuple[int, int]]
"""The address and the size of each output, in its worker's memory."""


class OutputReader(ABC):
    """Takes outputs from one frozen worker, without its help."""

    asynchronous = False
    """Freezing the worker does not stop its work, so the outputs must be sealed before the clock stops."""

    @abstractmethod
    def read(self, regions: Regions, offsets: Sequence[int], size: int) -> torch.Tensor | None:
        """`size` bytes with each region at its offset. None if the worker named memory that it does not have."""

    def learn(self, blocks: Sequence[Block]) -> None:  # noqa: B027
        """Where the worker's memory is."""

    def prepare(self) -> None:  # noqa: B027
        """Does before the clock starts what `spot_check` would otherwise have to."""

    def spot_check(self, regions: Regions) -> None:  # noqa: B027
        """Takes enough of the outputs to notice if they change later."""

    def passes_spot_check(self, data: torch.Tensor, offsets: Sequence[int]) -> bool:
        return True

    def release(self) -> None:  # noqa: B027
        """Lets go of the worker's memory, so that it may free it."""


@dataclass(frozen=True)
class Rates:
    """Nominal, for each second, so that a task is usually scaled to the same shape from run to run."""

    flops: float
    moved: float
    handled: float
    """Bytes that are drawn, copied to both arms and compared."""
    is_for_one_core: bool = False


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
    nominal_rates: Rates
    runs_gpu_code = False
    uses_main_memory = False
    half_dtype = "bfloat16"
    """For the baseline at half precision."""
    writing_slack = math.inf
    """The seconds by which writing the inputs may take longer for one arm. More shows work that was queued ahead."""
    starts_slowly = False
    """A worker takes so long to reach this device that the next one is started before it is needed."""
    draws_ahead = False
    """The next inputs can be drawn beside the judge's own work, and freezing stops that at once."""
    runs_builds = False
    """Compilers use this device too, so an audit must hold it while it builds."""
    replays_graphs = False
    """Both arms can also be timed under a CUDA graph."""
    through_host = False
    """Workers cannot map the judge's memory on this device, so tensors travel through main memory."""

    @abstractmethod
    def allocate(self, size: int) -> SharedBuffer: ...

    @abstractmethod
    def reader(self, pid: int, inputs: Callable[[], torch.Tensor]) -> OutputReader:
        """For a worker whose input buffer is `inputs()` at any time. An output may lie in there."""

    @abstractmethod
    def free_memory(self) -> int: ...

    @abstractmethod
    def flush(self) -> None:
        """Push everything out of the caches."""

    def is_idle(self) -> bool:
        """Whether nothing runs there while the workers are frozen. Only for a device that freezing does not stop."""
        return True

    @abstractmethod
    def warm(self, data: torch.Tensor) -> None:
        """Bring `data` into the last-level cache, as far as it fits."""

    def synchronize(self) -> None:  # noqa: B027
        """Wait for the judge's own work, on a device that queues it."""

    @abstractmethod
    def telemetry(self, workers: int) -> Telemetry:
        """Read while all our `workers` are frozen."""

    @abstractmethod
    def close(self) -> None: ...


class Backend:
    """A worker's side of its device. The defaults suit a device that works only while it is called."""

    queues_work = False
    peak_matrix_side, peak_ballast_elements = 768, 0
    """Enough to reach the device's peak rates."""

    def enter(self) -> None:
        """Makes the device current for good, before any audited code is loaded."""

    def synchronize(self) -> None:
        """Waits for all of this process's work."""

    def is_capturing(self) -> bool:
        return False

    def take_peak(self) -> int | None:
        """The most memory that was added since the last time. None where the judge can see that itself."""
        return None

    def pinned_cache_bytes(self) -> int:
        return 0

    def port(self, handle: dict[str, Any]) -> "Port":
        """For a buffer that does not lie in main memory."""
        raise NotImplementedError


class Port(ABC):
    """A worker's side: one mapping of a `SharedBuffer`."""

    @abstractmethod
    def window(self, offset: int, size: int) -> torch.Tensor:
        """Those bytes, as a tensor with a storage of its own."""

    def fetch(self, size: int) -> None:  # noqa: B027
        """Brings the first `size` bytes up to date, where the windows show a copy of the buffer."""

    def publish(self, size: int) -> None:  # noqa: B027
        """Writes the first `size` bytes of such a copy back to the buffer."""

    def close(self) -> None:  # noqa: B027
        """By default the memory goes with the last tensor that uses it."""
