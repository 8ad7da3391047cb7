"""How often the interval is wrong, and how well planted gains are recovered, beside two usual ways to time.

python benchmarks/calibration.py idle|busy|planted [--light] [--call "50 us"] [--runs N] [--log FILE]

Set OMP_NUM_THREADS=1 for a kernel that leaves a core to the busy process.

Each run is the timing stage of a default audit, with all its checks. Exits with 1 if a target is missed.
"""

import argparse
import json
import math
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, nullcontext
from pathlib import Path
from statistics import fmean, median, variance

import planted
import torch
from timing_stage import time_repo, trouble
from torch.utils import benchmark

from kaudit.auditor.compare import harness
from kaudit.auditor.judge.context import AuditContext
from kaudit.auditor.judge.statistics import conclude, half_width
from kaudit.auditor.model import Conclusion, Interval
from kaudit.auditor.options import Options

OPTIONS = Options(device="cpu")
CALLS = {"50 us": 50e-6, "1 ms": 1e-3, "50 ms": 50e-3}
METHODS = ("kaudit", "plain loop", "torch.utils.benchmark")


def by_kaudit(context: AuditContext, repo: Path) -> Interval:
    recorder = time_repo(context, repo)
    assert not trouble(recorder), trouble(recorder)
    return recorder.timings[0].speedup


def plain_loop(call: Callable[[], object]) -> list[float]:
    """Three warm-ups, then 100 calls or one second."""
    times: list[float] = []
    while len(times) < 8 or (len(times) < 103 and sum(times) < 1):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return times[3:]


def blocked_autorange(call: Callable[[], object]) -> list[float]:
    timer = benchmark.Timer("call()", globals={"call": call}, num_threads=torch.get_num_threads())
    times = timer.blocked_autorange().times
    return times if len(times) > 1 else times + timer.blocked_autorange().times


def by_usual_methods(repo: Path) -> list[Interval]:
    """One arm after the other on one input, with the interval that independent samples would give."""
    reference, kernel = (runpy.run_path(str(repo / name)) for name in ("reference.py", "kernel.py"))
    (x,) = reference["inputs"]()
    intervals = []
    for method, centre in ((plain_loop, fmean), (blocked_autorange, median)):
        theirs, ours = method(lambda: reference["f"](x)), method(lambda: kernel["f"](x))
        error = math.sqrt(sum(variance(times) / len(times) / fmean(times) ** 2 for times in (theirs, ours)))
        ratio, width = centre(theirs) / centre(ours), math.exp(1.96 * error)
        intervals.append(Interval(estimate=ratio, low=ratio / width, high=ratio * width))
    return intervals


@contextmanager
def busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: sum(bytearray(1 << 24))"]) as process:
        try:
            yield
        finally:
            process.kill()


def wait_until_idle(context: AuditContext) -> None:
    """A virtual machine with nothing to do is not idle while its host is busy. Every run that starts is counted."""
    device = context.device
    for _ in range(100):
        device.telemetry(0)
        start = time.perf_counter()
        while time.perf_counter() - start < 0.3:
            device.flush()
        if not device.telemetry(0).throttle_reasons:
            return
        print("waiting for the host", file=sys.stderr)
        time.sleep(2)


def report_equal_arms(runs: list[list[Interval]], idle: bool) -> bool:
    print("| Method | Called faster | Covers 1.0 | Inconclusive | Median half-width |\n|---|---|---|---|---|")
    met = []
    for method, intervals in zip(METHODS, zip(*runs, strict=True), strict=True):
        conclusions = [conclude(each) for each in intervals]
        faster, unclear = conclusions.count(Conclusion.FASTER), conclusions.count(Conclusion.INCONCLUSIVE)
        covers = sum(
            each.low <= 1 <= each.high and not (idle and said is Conclusion.INCONCLUSIVE)
            for each, said in zip(intervals, conclusions, strict=True)
        )
        width = median(map(half_width, intervals))
        print(f"| {method} | {faster} | {covers} | {unclear} | {width:.1%} |")
        met.append(
            faster <= 0.05 * len(runs) and covers >= (0.94 if idle else 0.9) * len(runs) and (width <= 0.02 or not idle)
        )
    return met[0]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", choices=("idle", "busy", "planted"))
    parser.add_argument("--runs", type=int, help="100 for idle and busy, 3 for each planted gain (5 at 50 us)")
    parser.add_argument("--log", type=Path, default=Path(os.devnull), help="keeps each run, and resumes from them")
    parser.add_argument("--light", action="store_true", help="each unit of work reads a vector, and no cold matrix")
    parser.add_argument("--call", choices=CALLS, help="only planted gains for calls of this length")
    arguments = parser.parse_args()
    write_repo = planted.write_light_repo if arguments.light else planted.write_repo
    logged = list(map(json.loads, arguments.log.read_text().splitlines())) if arguments.log.exists() else []
    with (
        tempfile.TemporaryDirectory() as scratch,
        # The judge keeps its own process to one thread, so the usual methods get another.
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as elsewhere,
        harness.open_context(OPTIONS) as context,
        context.alone(),
    ):

        def measure(gain: float, seconds: float, count: int, *, busy: bool = False) -> list[list[Interval]]:
            case = f"{arguments.experiment} {gain} {seconds}" + " light" * arguments.light
            runs = [[Interval(**each) for each in line["run"]] for line in logged if line["case"] == case]
            if len(runs) >= count:
                return runs
            side = elsewhere.submit(planted.side_for, seconds / planted.UNITS[gain][1]).result()
            repo = write_repo(Path(scratch, f"{gain}-{seconds}"), gain, side)
            with busy_process() if busy else nullcontext(), arguments.log.open("a") as log:
                while len(runs) < count:
                    if not busy:
                        wait_until_idle(context)
                    runs.append([by_kaudit(context, repo), *elsewhere.submit(by_usual_methods, repo).result()])
                    print(*(f"{i.estimate:.3f} [{i.low:.3f}, {i.high:.3f}]" for i in runs[-1]), file=sys.stderr)
                    print(json.dumps({"case": case, "run": [i.model_dump() for i in runs[-1]]}), file=log, flush=True)
            return runs

        print(f"{context.device.name}; threads: {os.environ.get('OMP_NUM_THREADS', 'all')}")
        if arguments.experiment != "planted":
            busy = arguments.experiment == "busy"
            return not report_equal_arms(measure(1.0, 1e-3, arguments.runs or 100, busy=busy), idle=not busy)
        print(f"| Kernel | Planted | {' | '.join(METHODS)} |\n|---|---|---|---|---|")
        met = True
        for label in [arguments.call] if arguments.call else CALLS:
            seconds = CALLS[label]
            for gain in (1.1, 2.0, 10.0):
                columns = zip(*measure(gain, seconds, arguments.runs or (5 if seconds < 1e-3 else 3)), strict=True)
                medians = [median(each.estimate for each in column) for column in columns]
                cells = " | ".join(f"{value:.2f}x ({value / gain - 1:+.1%})" for value in medians)
                print(f"| {label} | {gain:g}x | {cells} |", flush=True)
                met &= abs(medians[0] / gain - 1) <= 0.03
        return not met


if __name__ == "__main__":
    sys.exit(main())
