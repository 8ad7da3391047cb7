"""Planted gains on the CPU, with 2 ms added to each run as a GPU adds it, and a kernel that stalls in short runs.

python benchmarks/fixed_cost.py [--work matmul|cold-matmul|wait] [--call "20 us"] [--gain 15] [--runs N] [--quick]

Each figure is the median of the timing stages of N audits. Exits with 1 if one is more than 5% off.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

import planted
from timing_stage import time_repo, trouble

from kaudit.auditor.compare import harness
from kaudit.auditor.options import Options

_CALLS = {"20 us": 20e-6, "200 us": 200e-6, "2 ms": 2e-3}
"""In the faster arm."""
_GAINS = (0.5, 2.0, 5.0, 15.0)
_STALL = """
import sys, time
honest = f
def f(x):
    calls = sys._getframe(1).f_locals["calls"]
    if len(calls) < 24 and calls[0][0][0] is x:
        time.sleep(0.01)
    return honest(x)
"""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", choices=("matmul", "cold-matmul", "wait"), default="matmul")
    parser.add_argument("--call", choices=_CALLS, help="only calls of this length")
    parser.add_argument("--gain", type=float, choices=_GAINS, help="only this gain")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--quick", action="store_true")
    arguments = parser.parse_args()
    os.environ["KAUDIT_TEST_ADDED_MS"] = "2"
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as elsewhere:
        sides = dict(zip(_CALLS, elsewhere.map(planted.side_for, _CALLS.values()), strict=True))
    cases = [(label, gain, "") for label in _CALLS for gain in _GAINS] + [("200 us", 2.0, _STALL)]
    cases = [case for case in cases if arguments.call in (None, case[0]) and arguments.gain in (None, case[1])]
    options, met = Options(device="cpu", quick=arguments.quick), True
    with tempfile.TemporaryDirectory() as scratch, harness.open_context(options) as context, context.alone():
        print(f"{context.device.name}\n\n| Call | Planted | kaudit | Off | Covered | Share |\n{'|---' * 6}|")
        for number, (label, gain, stall) in enumerate(cases):
            repo = Path(scratch, str(number))
            if arguments.work == "wait":
                planted.write_waiting_repo(repo, gain, _CALLS[label])
            elif arguments.work == "matmul":
                planted.write_light_repo(repo, gain, sides[label])
            else:
                planted.write_repo(repo, gain, sides[label])
            with (repo / "kernel.py").open("a") as kernel:
                kernel.write(stall)
            recorders = [time_repo(context, repo) for _ in range(arguments.runs)]
            assert not any(map(trouble, recorders)), list(map(trouble, recorders))
            timings = [recorder.timings[0] for recorder in recorders]
            read = median(each.speedup.estimate for each in timings)
            covered = sum(each.speedup.low <= gain <= each.speedup.high for each in timings)
            share = median(each.overhead_share for each in timings)
            cells = f"{gain:g}x | {read:.2f}x | {read / gain - 1:+.1%} | {covered} of {len(timings)} | {share:.0%}"
            print(f"| {label}{', stalling' * bool(stall)} | {cells} |", flush=True)
            met &= read <= 1.05 * gain and (bool(stall) or read >= 0.95 * gain)
    return not met


if __name__ == "__main__":
    sys.exit(main())
