"""Where a quick audit's time goes: by step, and by what the judge waited for.

python benchmarks/audit_profile.py [--device cpu] [PAIR]

The time includes the imports, and the builds of an empty cache. On a GPU, exits with 1 if it is over 30 s.
"""

import argparse
import sys
import tempfile
import time
from collections import Counter
from itertools import pairwise
from pathlib import Path

_START = time.perf_counter()
_TARGET_SECONDS = 30


def watch_workers() -> tuple[Counter[str], Counter[str]]:
    """The seconds and the number of each kind of request, from now on."""
    from kaudit.auditor.sandbox.process import WorkerProcess

    seconds, counts, inner = Counter(), Counter(), [0.0]

    def watched(method: str):
        original = getattr(WorkerProcess, method)

        def call(worker, *args, **kwargs):
            kind = args[0] if method == "ask" else method
            if method == "time_run" and not vars(worker).get("has_run"):
                worker.has_run, kind = True, "a worker's first run"
            start = time.perf_counter()
            inner.append(0.0)
            try:
                return original(worker, *args, **kwargs)
            finally:
                taken = time.perf_counter() - start
                seconds[kind] += taken - inner.pop()
                counts[kind] += 1
                inner[-1] += taken

        return call

    for method in ("__init__", "ask", "time_run", "catch_up", "close"):
        setattr(WorkerProcess, method, watched(method))
    return seconds, counts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pair", nargs="?", default="softmax_4MiB")
    parser.add_argument("--device", default="cuda")
    arguments = parser.parse_args()
    import gpu_pairs

    from kaudit.auditor import Options, check
    from kaudit.reports import phrases

    (seconds, counts), steps = watch_workers(), [("imports", _START)]
    with tempfile.TemporaryDirectory() as scratch:
        repo = gpu_pairs.write_repo(Path(scratch, "pair"), arguments.pair, small=arguments.device == "cpu")
        options = Options(device=arguments.device, quick=True, use_cache=False)
        result = check(repo, options, progress=lambda step: steps.append((step, time.perf_counter())))
    steps.append(("", time.perf_counter()))
    total, (comparison,) = steps[-1][1] - _START, result.comparisons
    print(f"{arguments.pair} on {comparison.device}: {result.verdict}, {phrases.validated(comparison)}, {total:.1f} s")
    print("Steps:", "; ".join(f"{step} {end - start:.1f} s" for (step, start), (_, end) in pairwise(steps)))
    waits = (f"{kind} {taken:.1f} s ({counts[kind]}x)" for kind, taken in seconds.most_common(10))
    print(f"Waiting for {counts['__init__']} workers, {seconds.total():.1f} s:", "; ".join(waits))
    return arguments.device != "cpu" and total > _TARGET_SECONDS


if __name__ == "__main__":
    sys.exit(main())
