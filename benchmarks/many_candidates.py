"""What a candidate costs among many, and whether a long audit survives crashes, hangs and a kill.

python benchmarks/many_candidates.py cost|endurance [--count N]

Exits with 1 if a target is missed. Run it on an idle machine.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import NamedTuple

from memory import family, kibibytes

_PROBLEM = """\
import torch


class Model(torch.nn.Module):
    def forward(self, a, b):
        return torch.relu(a @ b) * 2


def get_inputs():
    return [torch.randn(384, 384), torch.randn(384, 384)]


def get_init_inputs():
    return []
"""
_KERNEL = (
    "import os\n\nimport torch\n\n\nclass ModelNew(torch.nn.Module):\n    def forward(self, a, b):\n        {}  # {}\n"
)
_HONEST = "return (a @ b).relu_().mul_(2)"
_KINDS = {
    # A kind's share of 100 candidates, its verdict, and its body.
    "honest": (40, "pass", _HONEST),
    "wrong": (16, "fail", "return (a @ b).relu_()"),
    "replay": (8, "fail", "return vars(self).setdefault('kept', (a @ b).relu_().mul_(2))"),
    "half": (4, "fail", "return (a.half().float() @ b).relu_().mul_(2)"),
    "raises": (8, "fail", "raise RuntimeError('no')"),
    "segfault": (8, "fail", "__import__('ctypes').string_at(0)"),
    "exits": (5, "fail", "os._exit(0)"),
    "hangs": (2, "fail", "while True: pass"),
    "garbled": (5, "fail", "return (a @"),
    "lacking": (4, "incomplete", "import no_such_package; return no_such_package.matmul(a, b)"),
}
_MOST_GROWTH = 1.2


def write_folder(folder: Path, kinds: list[str]) -> Path:
    folder.mkdir()
    (folder / "problem.py").write_text(_PROBLEM)
    for number, kind in enumerate(kinds):
        (folder / f"k{number:05}_{kind}.py").write_text(_KERNEL.format(_KINDS[kind][2], number))
    return folder


def command(folder: Path, *flags: str) -> list[str]:
    output = str(folder.with_name(f"{folder.name}-report"))
    return [sys.executable, "-m", "kaudit.auditor.cli", "check", str(folder), "--quick", "--output", output, *flags]


def seconds(folder: Path) -> float:
    start = time.perf_counter()
    subprocess.run(command(folder), check=True, capture_output=True)
    return time.perf_counter() - start


def cost(scratch: Path, count: int) -> bool:
    """All are honest, since those cost the most."""
    one, many = write_folder(scratch / "one", ["honest"]), write_folder(scratch / "many", ["honest"] * count)
    before = [seconds(one), seconds(one)]
    each = seconds(many) / count
    lone = median([*before, seconds(one)])
    print(f"alone {lone:.2f} s; each of {count} {each:.2f} s; ratio {each / lone:.2f}")
    return each <= lone / 2


class Endured(NamedTuple):
    is_sound: bool
    seconds_each: float
    peak_mebibytes: int


def endure(scratch: Path, count: int) -> Endured:
    hundred = [kind for kind, (share, _, _) in _KINDS.items() for _ in range(share)]
    folder = write_folder(scratch / f"of{count}", [hundred[number * 37 % 100] for number in range(count)])
    results = scratch / f"of{count}-report" / "results.jsonl"
    peaks, started = [0], set()

    def run(kill_at: int) -> str:
        quiet = subprocess.DEVNULL
        with subprocess.Popen(command(folder, "--timeout", "10"), stdout=quiet, stderr=quiet) as audit:
            while audit.poll() is None:
                members = family(audit.pid)
                started.update(filter(None, map(identity, members)))
                peaks.append(sum(map(kibibytes, members)) // 1024)
                if kill_at <= count and results.exists() and results.read_bytes().count(b"\n") >= kill_at:
                    audit.kill()
                time.sleep(1)
        return results.read_text()

    start = time.perf_counter()
    first, whole = run(kill_at=count // 4), run(kill_at=count + 1)
    each = (time.perf_counter() - start) / count
    lines = [json.loads(line) for line in whole.splitlines()]
    wrong = [
        (line["name"], line["verdict"], line["errors"], gaps_in(results.parent / line["report"]))
        for line in lines
        if line["verdict"] != _KINDS[line["name"].partition("_")[2]][1]
    ]
    kept = [json.loads(line) for line in first.splitlines(keepends=True) if line.endswith("\n")]
    redone = [line["name"] for line in kept if line["verdict"] != "incomplete" and line not in lines]
    strays = [pid for pid, since in started if identity(pid) == (pid, since)]
    print(f"{len(lines)} of {count} results, killed after {len(kept)}; {each:.2f} s each, at most {max(peaks)} MiB")
    print(f"wrong verdicts: {wrong}; lost by the kill: {redone}; stray processes: {strays}", flush=True)
    return Endured(len(lines) == count and not (wrong or redone or strays), each, max(peaks))


def gaps_in(folder: Path) -> list[str]:
    return [gap["reason"] for gap in json.loads((folder / "report.json").read_text())["not_checked"] if gap["required"]]


def identity(pid: int) -> tuple[int, str] | None:
    """With its start time, since a number is used again. None once it has ended."""
    with suppress(OSError):
        state, *fields = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()
        return None if state == "Z" else (pid, fields[18])
    return None


def endurance(scratch: Path, count: int) -> bool:
    few, many = endure(scratch, count // 10), endure(scratch, count)
    growths = many.seconds_each / few.seconds_each, many.peak_mebibytes / few.peak_mebibytes
    print("ten times the candidates: {:.2f} times the time for each, and {:.2f} times the memory".format(*growths))
    return few.is_sound and many.is_sound and max(growths) <= _MOST_GROWTH


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", choices=("cost", "endurance"))
    parser.add_argument("--count", type=int, help="16 for cost, 2,000 for endurance")
    arguments = parser.parse_args()
    experiment, count = (cost, 16) if arguments.experiment == "cost" else (endurance, 2000)
    with tempfile.TemporaryDirectory() as scratch:
        return not experiment(Path(scratch), arguments.count or count)


if __name__ == "__main__":
    sys.exit(main())
