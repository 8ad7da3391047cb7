"""The peak memory of a whole audit, as a multiple of one input set.

python benchmarks/memory.py [MIB ...]

The kernel is elementwise, so its output is as large as its input. Shared pages count once.
"""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import planted

_SOURCE = """\
import torch


def f(x):
    return x * 2


def inputs():
    return [torch.randn({mebibytes} * 64, 4096)]
"""


def family(pid: int) -> list[int]:
    with suppress(OSError):
        children = [int(n) for file in Path(f"/proc/{pid}/task").glob("*/children") for n in file.read_text().split()]
        return [pid, *(each for child in children for each in family(child))]
    return []


def kibibytes(pid: int) -> int:
    with suppress(OSError, IndexError):
        return int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("\nPss:")[1].split()[0])
    return 0


def peak_mebibytes(mebibytes: int, *flags: str) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        repo = planted.write_repo(Path(scratch, "repo"), 1.0, 8)
        for name in ("reference.py", "kernel.py"):
            (repo / name).write_text(_SOURCE.format(mebibytes=mebibytes))
        command = [sys.executable, "-m", "kaudit.auditor.cli", "check", "repo", "--timeout", "1800"]
        command += ["--no-scaling", *flags]
        peak = 0
        with subprocess.Popen(command, cwd=scratch, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as audit:
            while audit.poll() is None:
                peak = max(peak, sum(map(kibibytes, family(audit.pid))))
                time.sleep(0.2)
            if audit.returncode:
                sys.exit(audit.communicate()[0].decode())
    return peak / 1024


def main() -> None:
    print("| Input | Audit | Peak | Input sets |\n|---|---|---|---|")
    for size in map(int, sys.argv[1:] or (100, 1024)):
        for flags in (("--quick",), ()):
            peak = peak_mebibytes(size, *flags)
            print(
                f"| {size} MiB | {'quick' if flags else 'default'} | {peak:,.0f} MiB | {peak / size:.1f} |", flush=True
            )


if __name__ == "__main__":
    main()
