"""A GPU's telemetry. kaudit only ever reads the card's settings."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import pynvml

from kaudit.auditor.model.timing import POWER_CAP, Telemetry

# An idle card or a fixed clock is no disturbance, so those bits are left out.
_THROTTLE_REASONS = {0x4: POWER_CAP, 0x8: "hardware slowdown", 0x20: "thermal", 0x40: "overheat", 0x80: "power brake"}


class Nvml:
    def __init__(self, uuid: str) -> None:
        """By UUID, since NVML's numbering ignores CUDA_VISIBLE_DEVICES."""
        self._handle = None
        with suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            self._handle = pynvml.nvmlDeviceGetHandleByUUID(uuid if uuid.startswith("GPU-") else f"GPU-{uuid}")

    def read(self, own_processes: int) -> Telemetry:
        milliwatts = self._query(pynvml.nvmlDeviceGetPowerUsage)
        reasons = self._query(pynvml.nvmlDeviceGetCurrentClocksEventReasons)
        if reasons is None:  # The name before driver 535.
            reasons = self._query(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons)
        # Counted, not matched: in a container NVML gives the host's process ids.
        processes = self._query(pynvml.nvmlDeviceGetComputeRunningProcesses)
        return Telemetry(
            clock_mhz=self._query(pynvml.nvmlDeviceGetClockInfo, pynvml.NVML_CLOCK_SM),
            memory_clock_mhz=self._query(pynvml.nvmlDeviceGetClockInfo, pynvml.NVML_CLOCK_MEM),
            temperature_c=self._query(pynvml.nvmlDeviceGetTemperature, pynvml.NVML_TEMPERATURE_GPU),
            power_w=None if milliwatts is None else milliwatts / 1000,
            throttle_reasons=tuple(name for bit, name in _THROTTLE_REASONS.items() if (reasons or 0) & bit),
            other_processes=None if processes is None else max(len(processes) - own_processes, 0),
        )

    def _query(self, function: Callable[..., Any], *arguments: int) -> Any:
        if self._handle is None:
            return None
        try:
            return function(self._handle, *arguments)
        except pynvml.NVMLError:
            return None

    def close(self) -> None:
        with suppress(pynvml.NVMLError):
            pynvml.nvmlShutdown()
