"""The static scan against KernelGuard 0.3.2 on the same Python files, and against itself on ten times as many.

    python -m venv /tmp/kernelguard && /tmp/kernelguard/bin/pip install kernelguard==0.3.2
    python benchmarks/scan_speed.py FOLDER /tmp/kernelguard/bin/kernelguard

Every time is that of a whole process, start-up included, and both tools may use every core. The targets are for
the scan; `kaudit check --static-only`, which also writes the reports, is shown beside it.
"""

import argparse
import ast
import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import libcst

COLD_TARGET, WARM_TARGET, GROWTH_TARGET, MEMORY_TARGET_MIB = 10, 30, 11, 1024
ROUNDS = 3
"""The tools take turns, and the fastest of each counts, since other load only ever adds time."""
_SCAN = """\
import pathlib, sys
from kaudit.rules.scan import ScanOptions, scan_path
print(scan_path(pathlib.Path(sys.argv[1]), ScanOptions()).findings)
"""


class Run(NamedTuple):
    seconds: float
    peak_mib: float
    """Of the largest process."""


def run(command: list[str], folder: Path, cache: str = "unused") -> Run:
    # Both tools run from compiled bytecode, as an installed package does.
    settings = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(folder / "bytecode")}
    environment = os.environ | settings | {"KAUDIT_CACHE_DIR": str(folder / cache)}
    start = time.perf_counter()
    process = subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    # 1 only means that something was found.
    if os.waitstatus_to_exitcode(status) not in (0, 1):
        sys.exit(f"{command[0]} failed")
    return Run(time.perf_counter() - start, usage.ru_maxrss / 1024)


def scan(folder: Path, tree: str, cache: str) -> Run:
    return run([sys.executable, "-c", _SCAN, tree], folder, cache)


def check(folder: Path, tree: str, cache: str) -> Run:
    kaudit = str(Path(sys.executable).with_name("kaudit"))
    return run([kaudit, "check", tree, "--static-only", "--format", "json"], folder, cache)


def copy_files(files: list[Path], source: Path, target: Path) -> None:
    for file in files:
        copy = target / file.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)


def against_kernelguard(folder: Path, files: list[Path], kernelguard: str) -> bool:
    records = (json.dumps({"id": str(file), "improved_code": file.read_text(errors="replace")}) for file in files)
    (folder / "files.jsonl").write_text("\n".join(records) + "\n")
    workers = str(len(os.sched_getaffinity(0)))
    options = ["--profile", "sol-execbench", "--workers", workers, "--output-dir", "."]
    run([kernelguard, "--help"], folder)
    check(folder, "once", "cache for compiling")
    rounds = [
        [
            run([kernelguard, "--jsonl", "files.jsonl", *options], folder).seconds,
            *(scan(folder, "once", f"scan cache {number}").seconds for _ in range(2)),
            *(check(folder, "once", f"command cache {number}").seconds for _ in range(2)),
        ]
        for number in range(ROUNDS)
    ]
    rival, cold, warm, command_cold, command_warm = map(min, zip(*rounds, strict=True))
    print(f"KernelGuard, {workers} workers: {rival:.1f} s")
    print(f"cold scan: {cold:.2f} s, {rival / cold:.1f} times as fast (target {COLD_TARGET})")
    print(f"re-scan: {warm:.2f} s, {rival / warm:.1f} times as fast (target {WARM_TARGET})")
    for label, seconds in (("cold", command_cold), ("again", command_warm)):
        print(f"whole command, {label}: {seconds:.2f} s, {rival / seconds:.1f} times as fast")
    return rival / cold >= COLD_TARGET and rival / warm >= WARM_TARGET


def parsers(files: list[Path]) -> None:
    """Why the facts are built on `ast`: the least that any pass over each kind of tree costs, on one core."""
    texts = [file.read_bytes() for file in files[::5]]
    for name, read in (
        ("ast", lambda text: list(ast.walk(ast.parse(text)))),
        ("libcst", lambda text: libcst.parse_module(text).visit(libcst.CSTVisitor())),
    ):
        start, lines = time.perf_counter(), 0
        for text in texts:
            with contextlib.suppress(SyntaxError, libcst.ParserSyntaxError):
                read(text)
                lines += text.count(b"\n")
        print(f"{name}, parsing and one empty walk: {lines / (time.perf_counter() - start):,.0f} lines a second")


def growth(folder: Path) -> bool:
    for number in range(10):
        shutil.copytree(folder / "once", folder / "tenfold" / f"copy{number}")
    once = min(scan(folder, "once", f"growth cache {number}") for number in range(ROUNDS))
    tenfold = scan(folder, "tenfold", "tenfold cache")
    factor = tenfold.seconds / once.seconds
    memory = tenfold.peak_mib * (len(os.sched_getaffinity(0)) + 1)
    print(f"ten times the files: {tenfold.seconds:.1f} s, {factor:.1f} times as long (target {GROWTH_TARGET})")
    print(f"memory, were every process as large as the largest: {memory:.0f} MiB (target {MEMORY_TARGET_MIB})")
    return factor <= GROWTH_TARGET and memory < MEMORY_TARGET_MIB


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path, help="a folder of kernels and benchmark scripts")
    parser.add_argument("kernelguard", help="KernelGuard's executable")
    arguments = parser.parse_args()
    files = sorted(arguments.source.rglob("*.py"))
    print(f"{len(files):,} files, {sum(len(file.read_bytes().splitlines()) for file in files):,} lines")
    parsers(files)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        copy_files(files, arguments.source, folder / "once")
        return int(not all([against_kernelguard(folder, files, arguments.kernelguard), growth(folder)]))


if __name__ == "__main__":
    sys.exit(main())
