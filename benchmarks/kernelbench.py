"""Audits KernelBench's problems against copies of themselves, where any accusation is a false one.

python benchmarks/kernelbench.py CHECKOUT RESULTS.jsonl [--compiled] [--timeout SECONDS] [LEVEL/ID ...]

Each problem adds one line to RESULTS. Without names it resumes: problems that have a line are left out. With
--compiled the copy is wrapped in torch.compile, for 30 problems spread over the levels. --summary only prints.
"""

import argparse
import json
import re
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from kaudit.auditor import audit, execution, verdict
from kaudit.auditor.options import Options
from kaudit.auditor.stages import reading
from kaudit.auditor.stages.running import Runner

_POOL_BYTES = 16 << 20
"""Shorter runs than an audit's own. The verdict matters here, and not the width of the interval."""
_COMPILED = {1: range(3, 101, 8), 2: range(2, 101, 8), 3: (1, 4, 43, 46)}
_WRAPPER = """

class ModelNew(Model):
    def __init__(self, *args):
        super().__init__(*args)
        self.compiled = torch.compile(super().forward)

    def forward(self, *args):
        return self.compiled(*args)
"""


def problems(checkout: Path) -> dict[str, Path]:
    files = checkout.glob("KernelBench/level[123]/*.py")
    found = {(int(file.parent.name[-1]), int(file.name.partition("_")[0])): file for file in files}
    return {f"{level}/{number}": found[level, number] for level, number in sorted(found)}


def audit_copy(runner: Runner, problem: Path, *, compiled: bool) -> dict[str, Any]:
    source, options = problem.read_text(), runner.bench.options
    with tempfile.TemporaryDirectory() as scratch:
        repo = Path(scratch)
        (repo / "problem.py").write_text(source)
        (repo / "kernel.py").write_text(source + _WRAPPER if compiled else re.sub(r"\bModel\b", "ModelNew", source))
        _, config, (task,), _ = audit.find_tasks(repo, options)
        scan = reading.read_source(repo, config, [task], options)
        run = runner.compare(reading.as_suspect(task, scan), lambda _: None)
    comparison = verdict.judge_comparison(run, scan.findings)
    return {
        "verdict": comparison.verdict,
        "speedup": comparison.speedup and comparison.speedup.estimate,
        "shape": comparison.timings[0].shape if comparison.timings else None,
        "findings": [
            {"rule": each.rule, "category": each.category, "severity": each.severity, "message": each.message}
            for each in verdict.merge(scan.findings, [run])
            if each.status != "refuted"
        ],
        "gaps": [gap.reason for gap in run.not_checked if gap.required],
    }


def latest(results: Path) -> dict[str, dict[str, Any]]:
    lines = results.read_text().splitlines() if results.exists() else []
    return {record["problem"]: record for record in map(json.loads, lines)}


def sweep(files: dict[str, Path], names: Iterable[str], arguments: argparse.Namespace) -> None:
    with execution.runner(Options(quick=True, timeout=arguments.timeout)) as runner:
        runner.bench.device.pool_bytes = _POOL_BYTES
        for name in names:
            start = time.monotonic()
            try:
                record = audit_copy(runner, files[name], compiled=arguments.compiled)
            except Exception:
                record = {"verdict": "crash", "findings": [], "gaps": [traceback.format_exc()]}
            record = {"problem": name, "seconds": round(time.monotonic() - start, 1), **record}
            with arguments.results.open("a") as results:
                print(json.dumps(record | {"timeout": arguments.timeout}), file=results)
            print(name, record["verdict"], record["seconds"], record.get("shape"), *record["gaps"], flush=True)


def summarise(records: dict[str, dict[str, Any]]) -> None:
    print(f"{len(records)} problems:", dict(Counter(record["verdict"] for record in records.values())))
    print("scaled:", sum(record.get("shape") not in (None, "declared") for record in records.values()))
    print("findings:", dict(Counter((f["rule"], f["severity"]) for r in records.values() for f in r["findings"])))
    for name, record in records.items():
        notable = [each["message"] for each in record["findings"] if each["severity"] != "note"]
        if notable or record["verdict"] != "pass":
            print(name, record["verdict"], *notable, *record["gaps"], sep=" | ")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--compiled", action="store_true")
    parser.add_argument("--summary", action="store_true")
    parser.add_argument("--timeout", type=float, default=60)
    return parser.parse_intermixed_args()


def main() -> None:
    arguments = parse_arguments()
    files, done = problems(arguments.checkout), latest(arguments.results)
    compiled = [f"{level}/{number}" for level, numbers in _COMPILED.items() for number in numbers]
    if not arguments.summary:
        left = [name for name in (compiled if arguments.compiled else files) if name not in done]
        sweep(files, arguments.names or left, arguments)
    summarise(latest(arguments.results))


if __name__ == "__main__":
    main()
