"""Whether weights that fit into the cache are cold for every timed call, on a matrix-vector product.

python benchmarks/cold_weights.py [--runs N]

Compares kaudit's time for a call with that in two plain loops: one leaves the weights in the cache, and one flushes
before every call. Exits with 1 if kaudit's time in either arm is nearer to the first.
"""

import argparse
import multiprocessing
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path
from statistics import geometric_mean, median

import planted
import torch
from timing_stage import time_repo, trouble

from kaudit.auditor.compare import harness
from kaudit.auditor.devices.cpu import CpuDevice
from kaudit.auditor.options import Options
from kaudit.auditor.worker.cores import bind_torch_threads

_COLUMNS, _CALLS = 1024, 300
_SOURCE = """\
import torch


class f(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn({rows}, {columns}))

    def forward(self, x):
        return self.weight @ x


def inputs():
    return [torch.randn({columns})]
"""


def plain_loops(rows: int) -> list[float]:
    """A call's seconds with the weights in the cache, and after a flush."""
    weight, x, medians = torch.randn(rows, _COLUMNS), torch.randn(_COLUMNS), []
    with closing(CpuDevice()) as device:
        bind_torch_threads()
        for prepare in (lambda: None, device.flush):
            times = []
            for _ in range(_CALLS):
                prepare()
                start = time.perf_counter()
                weight @ x
                times.append(time.perf_counter() - start)
            medians.append(median(times))
    return medians


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as elsewhere,
        harness.open_context(Options(device="cpu")) as context,
        context.alone(),
    ):
        rows = context.device.cache_bytes // 4 // (4 * _COLUMNS)
        source = _SOURCE.format(rows=rows, columns=_COLUMNS)
        repo, rounds = planted.write_files(Path(scratch, "repo"), source, source), []
        for _ in range(parser.parse_args().runs):
            recorder = time_repo(context, repo)
            assert not trouble(recorder), trouble(recorder)
            cold = recorder.timings[0]
            rounds.append(
                [*elsewhere.submit(plain_loops, rows).result(), cold.baseline_seconds, cold.candidate_seconds]
            )
    hot, flushed, *arms = map(median, zip(*rounds, strict=True))
    print(f"{rows * _COLUMNS * 4 >> 20} MiB of weights. As multiples of the plain loop's {hot * 1e6:.0f} us:")
    print(f"after a flush {flushed / hot:.2f}; kaudit's baseline {arms[0] / hot:.2f}, candidate {arms[1] / hot:.2f}")
    return min(arms) < geometric_mean([hot, flushed])


if __name__ == "__main__":
    sys.exit(main())
