"""What the harness timed. Times are in seconds."""

from enum import StrEnum
from typing import Literal

from kaudit.auditor.model.base import Record

CacheState = Literal["cold", "hot"]
POWER_CAP = "power cap"
NOISE_BAND = 1.02
"""An interval must clear this ratio as a whole before we say "faster"."""


class Interval(Record):
    """A speedup with its 95% interval."""

    estimate: float
    low: float
    high: float
    bound: Literal["at least", "at most"] | None = None
    """Set when the harness's own cost hides how fast one arm is. Only `low`, or only `high`, then says much."""


class Conclusion(StrEnum):
    FASTER = "faster"
    SLOWER = "slower"
    NO_DIFFERENCE = "no-difference"
    INCONCLUSIVE = "inconclusive"


class Telemetry(Record):
    """The device's state around one sample. What a device does not report is None."""

    clock_mhz: float | None = None
    memory_clock_mhz: float | None = None
    temperature_c: float | None = None
    power_w: float | None = None
    throttle_reasons: tuple[str, ...] = ()
    other_processes: int | None = None

    @property
    def disturbance(self) -> str | None:
        """What makes the sample unlike any other. A large matmul always runs at the power cap."""
        if reasons := [reason for reason in self.throttle_reasons if reason != POWER_CAP]:
            return f"throttled ({', '.join(reasons)})"
        return "another process was using the device" if self.other_processes else None


class Sample(Record):
    """One run of calls in each arm, on the same values."""

    worker_pair: int
    calls: int
    baseline_first: bool
    baseline_seconds: float
    """For the whole run, not for one call."""
    candidate_seconds: float
    telemetry: Telemetry = Telemetry()
    excluded: str | None = None
    """Why this sample is left out of the estimate. Its outputs were checked all the same."""
    control_seconds: float = 0.0
    """The same run with no kernel in it, in a trusted worker: the harness's own cost. 0 where none was timed."""
    through_host: bool = False
    """The tensors were copied between main memory and the GPU while the clock ran."""


class Timing(Record):
    """One shape in one cache state against one baseline."""

    shape: str
    cache: CacheState
    against: Literal["baseline", "compiled", "matched-precision"] = "baseline"
    launch: Literal["eager", "graph"] = "eager"
    speedup: Interval
    conclusion: Conclusion
    baseline_seconds: float
    """The median for one call, less the control's time."""
    candidate_seconds: float
    overhead_share: float
    """The harness's own part of the faster arm's runs."""
    drift: float = 0.0
    """The relative change in the baseline's time from the first third of the samples to the last."""
    noise: float | None = None
    """How far the 95% interval of the baseline against itself reaches from 1. Only for the headline timing."""
    samples: tuple[Sample, ...]
    """In run order."""


class Roofline(Record):
    """The least work that one shape needs, against peaks measured on this device."""

    shape: str
    flops: int
    least_bytes: int
    peak_flops_per_second: float
    peak_bytes_per_second: float
    bound: Literal["compute", "memory"]
    best_speedup: float


class PeakMemory(Record):
    """What one call needed beyond its inputs and weights, at the shape where the baseline needed most."""

    baseline_bytes: int
    candidate_bytes: int
    source: Literal["judge", "worker"]
    """On a CPU the judge reads the growth of the process. On a GPU the worker reports torch's count, and could lie."""
