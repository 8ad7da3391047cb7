"""Times two recovered arms at several sizes, under the script's own flushes and under a full one."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from statistics import median

import torch

from kaudit.auditor.devices.choice import backend_for
from kaudit.auditor.ipc.traces import Sweep, SweepPoint
from kaudit.auditor.worker.trace.clocks import now
from kaudit.auditor.worker.trace.recovery import Recovered
from kaudit.auditor.worker.trace.stopwatch import Ballast

_CACHE_SHARES = (1 / 128, 1 / 32, 1 / 8, 1 / 2, 2)
_ROUNDS, _SAMPLES = 4, 3


def sweep(arms: Sequence[Recovered], flushes: Sequence[int], cache_bytes: int, device: str, seconds: float) -> Sweep:
    functions, given = [arm.function() for arm in arms], arms[0].arguments()
    size = sum(tensor.nbytes for tensor in given)
    rows = max(given, key=lambda tensor: tensor.nbytes).shape[:1]
    ballast, deadline = Ballast(max(2 * cache_bytes, *flushes), device), now() + seconds

    def seconds_of(call: Callable[[], object], flush: int) -> float:
        times = []
        for _ in range(_SAMPLES + 1):
            ballast.read(flush)
            start = now()
            call()
            backend_for(device).synchronize()
            times.append(now() - start)
        return median(times[1:])

    def ratios(calls: list[Callable[[], object]], sizes: Sequence[int]) -> tuple[float, ...]:
        return tuple(seconds_of(calls[0], sizes[0]) / seconds_of(calls[1], sizes[1]) for _ in range(_ROUNDS))

    points = []
    counts = {max(round(rows[0] * share * cache_bytes / size), 1) for share in _CACHE_SHARES} if rows else ()
    for count in sorted(counts):
        # An arm may take only the size that the script gave it.
        with suppress(Exception):
            index = torch.arange(count, device=device) % rows[0]
            inputs = [tensor.detach()[index] if tensor.shape[:1] == rows else tensor.detach() for tensor in given]
            calls: list[Callable[[], object]] = [partial(function, *inputs) for function in functions]
            if now() + 4 * _ROUNDS * (_SAMPLES + 1) * seconds_of(calls[0], 0) > deadline:
                break
            scripted, flushed = ratios(calls, flushes), ratios(calls, [2 * cache_bytes] * 2)
            total = sum(tensor.nbytes for tensor in inputs)
            points.append(SweepPoint(bytes=total, as_scripted=scripted, fully_flushed=flushed))
    return Sweep(points=tuple(points))
