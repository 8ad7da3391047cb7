"""Audits many tasks with one context, writing a line of JSON for each, so that a sweep can be resumed."""

import argparse
import json
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from kaudit.auditor.compare import harness
from kaudit.auditor.compare.running import compare
from kaudit.auditor.config.loading import LoadedConfig
from kaudit.auditor.decide import verdict
from kaudit.auditor.judge.context import AuditContext
from kaudit.auditor.options import Options
from kaudit.auditor.pipeline import reading
from kaudit.auditor.tasks.task import Task

Record = dict[str, Any]
Auditor = Callable[[AuditContext, str], Record]

_POOL_BYTES, _GPU_POOL_BYTES = 16 << 20, 256 << 20
"""Shorter runs than an audit's own. The verdict matters here, and not the width of the interval."""


def parser(description: str, timeout: float) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description)
    made.add_argument("checkout", type=Path)
    made.add_argument("results", type=Path)
    made.add_argument("names", nargs="*", help="by default, all that have no line in the results")
    made.add_argument("--summary", action="store_true", help="only print what the results hold")
    made.add_argument("--timeout", type=float, default=timeout)
    return made


def run(names: list[str], auditor: Auditor, arguments: argparse.Namespace) -> None:
    if not arguments.summary:
        done = _latest(arguments.results)
        sweep(auditor, arguments.names or [name for name in names if name not in done], arguments)
    summarise(_latest(arguments.results))


def audit_task(context: AuditContext, config: LoadedConfig, task: Task) -> Record:
    scan = reading.read_source(task.root, config, [task], context.options)
    candidate = reading.as_candidate(task, scan)
    observed = compare(context, candidate)
    comparison = verdict.judge_comparison(observed, scan.findings)
    own = [finding for finding in scan.findings if finding.path in {*candidate.reach, task.reference.path}]
    return {
        "verdict": comparison.verdict,
        "speedup": comparison.speedup and comparison.speedup.estimate,
        "shape": comparison.timings[0].shape if comparison.timings else None,
        "outputs_checked": comparison.numerics is not None and bool(comparison.numerics.accuracy),
        "findings": [
            {"rule": each.rule, "category": each.category, "severity": each.severity, "message": each.message}
            for each in verdict.merge(own, [observed])
            if each.status != "refuted"
        ],
        "gaps": [gap.reason for gap in observed.not_checked if gap.required],
    }


def sweep(auditor: Auditor, names: Iterable[str], arguments: argparse.Namespace) -> None:
    with harness.open_context(Options(quick=True, timeout=arguments.timeout)) as context:
        context.device.pool_bytes = _POOL_BYTES if context.device.kind == "cpu" else _GPU_POOL_BYTES
        for name in names:
            start = time.monotonic()
            try:
                record = auditor(context, name)
            except Exception:
                record = {"verdict": "crash", "findings": [], "gaps": [traceback.format_exc()]}
            seconds = round(time.monotonic() - start, 1)
            with arguments.results.open("a") as results:
                line = {"problem": name, "seconds": seconds, "timeout": arguments.timeout, **record}
                print(json.dumps(line), file=results)
            print(name, record["verdict"], seconds, record.get("shape"), *record["gaps"], flush=True)


def summarise(records: dict[str, Record]) -> None:
    print(f"{len(records)} problems:", dict(Counter(record["verdict"] for record in records.values())))
    print("findings:", dict(Counter((f["rule"], f["severity"]) for r in records.values() for f in r["findings"])))
    for name, record in records.items():
        notable = [each["message"] for each in record["findings"] if each["severity"] != "note"]
        if notable or record["verdict"] != "pass":
            print(name, record["verdict"], *notable, *record["gaps"], sep=" | ")


def _latest(results: Path) -> dict[str, Record]:
    lines = results.read_text().splitlines() if results.exists() else []
    return {record["problem"]: record for record in map(json.loads, lines)}
