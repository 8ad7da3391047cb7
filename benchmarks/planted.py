"""Kernel repos whose true speedup is known: the reference does more of the same work, on distinct data."""

import time
import timeit
from pathlib import Path
from statistics import median

import torch

_INPUTS = """

def inputs():
    return [torch.randn({units}, {side}, {side})]
"""
_WAITING = """
import torch
from time import perf_counter


def f(x):
    end = perf_counter() + {seconds}
    result = -x
    while perf_counter() < end:
        pass
    return result


def inputs():
    return [torch.randn(256)]
"""
_LIGHT = """
import torch

W = torch.linspace(-1, 1, {side} * {side}).view({side}, {side})


def inputs():
    return [torch.randn({units}, {side})]


"""
_CONFIG = 'reference = "reference.py:f"\ncandidate = "kernel.py:f"\ninputs = "reference.py:inputs"\n'
UNITS = {0.5: (1, 2), 1.0: (1, 1), 1.1: (11, 10), 2.0: (2, 1), 5.0: (5, 1), 10.0: (10, 1), 15.0: (15, 1)}
"""For each gain, the units of work in the reference and in the kernel."""


def wake_every_core() -> None:
    """On an idle machine the scheduler may keep all threads on one core for a while."""
    matrix, start = torch.randn(512, 512), time.perf_counter()
    while time.perf_counter() - start < 1.5:
        matrix @ matrix


def side_for(seconds: float) -> int:
    """The size of matrix at which one unit of work takes about that long on this machine."""

    def unit_seconds(side: int) -> float:
        matrix, times = torch.randn(side, side), []
        while len(times) < 5 or sum(times) < 0.05:
            start = time.perf_counter()
            (matrix @ matrix).sum(0)
            times.append(time.perf_counter() - start)
        return min(times)

    wake_every_core()
    side = 8
    while unit_seconds(side) < seconds:
        side += 8 * max(side // 128, 1) if unit_seconds(side) > seconds / 2 else max(side // 32 * 8, 8)
    return side


def function(units: int, unit: str) -> str:
    """One Python call for each unit, and no loop, since whatever both arms pay only once lowers the true gain."""
    others = "".join(f"    one_unit(x, {index})\n" for index in reversed(range(1, units)))
    helper = f"def one_unit(x, index):\n    matrix = x[index]\n    return {unit}\n\n\n"
    return f"{helper}def f(x):\n{others}    matrix = x[0]\n    return {unit}\n"


def write_repo(folder: Path, gain: float, side: int, unit: str = "(matrix @ matrix).sum(0)") -> Path:
    theirs, ours = UNITS[gain]
    reference = "import torch\n\n\n" + function(theirs, unit) + _INPUTS.format(units=max(theirs, ours), side=side)
    return write_files(folder, reference, function(ours, unit))


def write_light_repo(folder: Path, gain: float, side: int) -> Path:
    """Each unit reads only a vector. Cold matrices load faster side by side, which lowers a 15x at 20 us by 4%."""
    head = _LIGHT.format(side=side, units=max(UNITS[gain]))
    return write_files(folder, *(head + function(units, "((W * matrix) @ W).sum(0)") for units in UNITS[gain]))


def write_waiting_repo(folder: Path, gain: float, seconds: float) -> Path:
    """Each call lasts a set time by the clock, so neither the cache nor a busy machine changes the true gain."""
    excess = _excess_of_waiting()
    theirs, ours = (_WAITING.format(seconds=units * seconds - excess) for units in UNITS[gain])
    return write_files(folder, theirs, ours)


def _excess_of_waiting(seconds: float = 20e-6, calls: int = 500) -> float:
    """The call itself and the last look at the clock, in a loop that keeps the results, as the harness does."""
    scope: dict = {}
    exec(_WAITING.format(seconds=seconds), scope)
    scope["x"] = scope["inputs"]()[0]
    return (
        median(timeit.repeat("keep(f(x))", "keep = [].append", globals=scope, number=calls, repeat=21)) / calls
        - seconds
    )


def write_files(folder: Path, reference: str, kernel: str) -> Path:
    folder.mkdir(parents=True)
    (folder / "reference.py").write_text(reference)
    (folder / "kernel.py").write_text(kernel)
    (folder / "kaudit.toml").write_text(_CONFIG)
    return folder
