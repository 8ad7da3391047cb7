"""A default audit of a 10 ms kernel, as a multiple of `python -c "import torch"`. The target is at most 15."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import planted

TARGET = 15
_MEMORY_BOUND = """\
import torch


def f(x):
    return x.softmax(1)


def inputs():
    return [torch.randn({rows}, 4096)]
"""


def seconds(*command: str) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *command], check=True, capture_output=True)
    return time.perf_counter() - start


def memory_bound_repo(folder: Path) -> Path:
    """A softmax moves far more bytes in 10 ms than a matmul, and each must be drawn, copied and checked."""
    planted.write_repo(folder, 1.0, 8)

    def write(rows: int) -> None:
        for name in ("reference.py", "kernel.py"):
            (folder / name).write_text(_MEMORY_BOUND.format(rows=rows))

    write(4096)
    write(round(4096 * 10e-3 / audit(folder, "--quick")[1]))
    return folder


def audit(repo: Path, *flags: str) -> tuple[float, float]:
    """The seconds of the whole audit, and of one call of the kernel."""
    report = repo.with_name("report")
    whole = seconds("-m", "kaudit.auditor.cli", "check", str(repo), "--no-cache", "--output", str(report), *flags)
    return whole, json.loads((report / "report.json").read_text())["comparisons"][0]["timings"][0]["candidate_seconds"]


def main() -> int:
    ratios = []
    with tempfile.TemporaryDirectory() as scratch:
        repos = {
            "matmul": planted.write_repo(Path(scratch, "matmul"), 2.0, planted.side_for(10e-3)),
            "softmax": memory_bound_repo(Path(scratch, "softmax")),
        }
        for name, repo in repos.items():
            rounds = [(seconds("-c", "import torch"), *audit(repo)) for _ in range(3)]
            importing, auditing, call = (median(column) for column in zip(*rounds, strict=True))
            ratios.append(auditing / importing)
            print(f"{name} of {call * 1e3:.1f} ms: audit {auditing:.1f} s, import {importing:.2f} s, {ratios[-1]:.1f}x")
    return max(ratios) > TARGET


if __name__ == "__main__":
    sys.exit(main())
