"""Measures what this device can do at best."""

import time
from collections.abc import Callable

import torch

from kaudit.auditor.devices.choice import backend_for

_TRIES, _ENOUGH_SECONDS = 5, 0.1


def measure_peaks(device: str, dtype: torch.dtype, cache_bytes: int) -> dict[str, float]:
    backend = backend_for(device)

    def best_seconds(work: Callable[[], object]) -> float:
        times: list[float] = []
        while len(times) < _TRIES and sum(times[1:]) < _ENOUGH_SECONDS:
            start = time.perf_counter()
            work()
            backend.synchronize()
            times.append(time.perf_counter() - start)
        return min(times)

    # Most CPUs only emulate float16, and a kernel is free to compute in float32.
    dtype = dtype if backend.queues_work or dtype is not torch.float16 else torch.float32
    side = backend.peak_matrix_side
    matrix = torch.ones(side, side, dtype=dtype, device=device)
    ballast = torch.ones(max(cache_bytes, backend.peak_ballast_elements), device=device)
    return {
        "flops_per_second": 2 * side**3 / best_seconds(lambda: matrix @ matrix),
        "bytes_per_second": ballast.nbytes / best_seconds(ballast.sum),
    }
