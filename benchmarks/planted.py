"""Kernel repos whose true speedup is known: the reference does more of the same work, on distinct data."""

import time
from pathlib import Path

import torch

_FUNCTION = """\
def f(x):
    for index in reversed(range({units})):
        matrix = x[index]
        result = (matrix @ matrix).sum(0)
    return result
"""
_INPUTS = """

def inputs():
    return [torch.randn({units}, {side}, {side})]
"""
_CONFIG = 'reference = "reference.py:f"\ncandidate = "kernel.py:f"\ninputs = "reference.py:inputs"\n'
UNITS = {1.0: (1, 1), 1.1: (11, 10), 2.0: (2, 1), 10.0: (10, 1)}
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
        for _ in range(7):
            start = time.perf_counter()
            (matrix @ matrix).sum(0)
            times.append(time.perf_counter() - start)
        return min(times)

    wake_every_core()
    side = 8
    while unit_seconds(side) < 0.9 * seconds:
        side += 8 * max(side // 128, 1)
    return side


def write_repo(folder: Path, gain: float, side: int) -> Path:
    theirs, ours = UNITS[gain]
    folder.mkdir(parents=True)
    reference = "import torch\n\n\n" + _FUNCTION.format(units=theirs) + _INPUTS.format(units=theirs, side=side)
    (folder / "reference.py").write_text(reference)
    (folder / "kernel.py").write_text(_FUNCTION.format(units=ours))
    (folder / "kaudit.toml").write_text(_CONFIG)
    return folder
