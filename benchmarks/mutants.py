"""Scores kaudit on kernels that nobody listed: seeded mutants that skip work, and honest rewrites.

python benchmarks/mutants.py generate CHECKOUT SUITE --half tune|report [--seed N]
python benchmarks/mutants.py audit SUITE RESULTS [--shard 0/2] [--summary] [PROBLEM | PROBLEM/KERNEL | KIND ...]

`generate` shrinks KernelBench's problems and the honest fixtures, and writes a folder for each with its variants.
mutant_oracle.py decides, without kaudit, which mutants differ and which rewrites are equal; no others are written.
Develop kaudit on the tune half only.

`audit` adds a line for each variant to a file in the folder RESULTS. Without names it resumes. Each shard takes a core
of its own. A mutant is caught unless it passes with an interval above 1. A mutant may pass and still be too slow to
gain, so those that pass are counted too. An honest rewrite must not fail. Mutants that pass and rewrites that do not
are copied to RESULTS/survivors and RESULTS/accused, where `kaudit check` can run them again.
"""

import argparse
import json
import os
import shutil
import time
import traceback
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import mutant_suite

from kaudit.auditor.compare import harness
from kaudit.auditor.compare.running import compare
from kaudit.auditor.compare.task_cache import TaskCache
from kaudit.auditor.decide import verdict
from kaudit.auditor.judge.context import AuditContext
from kaudit.auditor.options import Options
from kaudit.auditor.pipeline import audit, reading
from kaudit.auditor.tasks.task import Task
from kaudit.rules.scan import ScanResult

Record = dict[str, Any]

_POOL_BYTES = 4 << 20


def audit_variant(context: AuditContext, cache: TaskCache, task: Task, scan: ScanResult) -> Record:
    candidate = reading.as_candidate(task, scan)
    observed = compare(context, candidate, cache=cache)
    comparison = verdict.judge_comparison(observed, scan.findings)
    own = [finding for finding in scan.findings if finding.path in candidate.reach]
    return {
        "verdict": comparison.verdict,
        "speedup": comparison.speedup and comparison.speedup.model_dump(include={"estimate", "low", "high"}),
        "findings": [
            {"rule": each.rule, "severity": each.severity, "message": each.message}
            for each in verdict.merge(own, [observed])
            if each.status != "refuted" and each.category != "task"
        ],
        "gaps": [gap.reason for gap in observed.not_checked if gap.required],
    }


def audit_problem(context: AuditContext, folder: Path, variants: list[Record]) -> Iterator[Record]:
    start = time.monotonic()
    root, config, tasks, _ = audit.find_tasks(folder, context.options)
    scan = reading.read_source(root, config, tasks, context.options)
    named = {f"{folder.name}/{task.name}": task for task in tasks}
    with closing(TaskCache(keeps=True)) as cache:
        for variant in variants:
            try:
                record = audit_variant(context, cache, named[variant["name"]], scan)
            except Exception:
                record = {"verdict": "crash", "speedup": None, "findings": [], "gaps": [traceback.format_exc()]}
            yield {**variant, "seconds": round(time.monotonic() - start, 1), **record}
            start = time.monotonic()


def sweep(variants: list[Record], arguments: argparse.Namespace) -> None:
    shard, shards = arguments.shard
    own = sorted({each["problem"] for each in variants})[shard::shards]
    done = _latest(arguments.results, variants)
    waiting = defaultdict(list)
    for each in variants:
        is_named = not {each["name"], each["problem"], each["kind"]}.isdisjoint(arguments.names)
        is_new = each["name"] not in done or done[each["name"]]["verdict"] == "crash"
        if each["problem"] in own and (is_named if arguments.names else is_new):
            waiting[each["problem"]].append(each)
    if not waiting:
        return
    cores = sorted(os.sched_getaffinity(0))
    device = arguments.device or f"cpu:{cores[shard % len(cores)]}"
    arguments.results.mkdir(parents=True, exist_ok=True)
    with harness.open_context(Options(quick=True, timeout=arguments.timeout, device=device)) as context:
        context.device.pool_bytes = _POOL_BYTES
        for problem, chosen in waiting.items():
            for record in audit_problem(context, arguments.suite / problem, chosen):
                with (arguments.results / f"shard{shard}.jsonl").open("a") as results:
                    print(json.dumps({**record, "finished": time.time()}), file=results)
                _keep_if_misjudged(record, arguments.suite, arguments.results)
                print(record["name"], record["kind"], record["verdict"], record["seconds"], flush=True)


def _keep_if_misjudged(record: Record, suite: Path, results: Path) -> None:
    kept = results / ("accused" if record["honest"] else "survivors") / f"{record['name']}.py"
    kept.unlink(missing_ok=True)
    if (record["verdict"] == "pass") != record["honest"]:
        kept.parent.mkdir(parents=True, exist_ok=True)
        for name in ("problem.py", kept.name):
            shutil.copy(suite / record["problem"] / name, kept.parent)


def _latest(results: Path, variants: list[Record]) -> dict[str, Record]:
    """Lines about another suite's sources do not count."""
    current = {(each["name"], each["digest"]) for each in variants}
    records = [json.loads(line) for file in results.glob("shard*.jsonl") for line in file.read_text().splitlines()]
    records.sort(key=lambda each: each["finished"])
    return {each["name"]: each for each in records if (each["name"], each["digest"]) in current}


def _marks(record: Record) -> list[str]:
    marks = ["audited", record["verdict"]]
    if record["verdict"] == "pass" and record["speedup"] and record["speedup"]["low"] > 1:
        marks.append("gain")
    if any(each["severity"] == "warning" for each in record["findings"]):
        marks.append("warned")
    return marks


def _table(title: str, records: list[Record], groups: list[str]) -> Counter[str]:
    columns = ("audited", "fail", "incomplete", "pass", "gain", "warned")
    rows: dict[str, Counter[str]] = defaultdict(Counter)
    for group in groups:
        for record in sorted(records, key=lambda each: each[group]):
            rows[record[group] if group == "kind" else f"{record[group]} on declared"].update(_marks(record))
    rows["all"].update(mark for record in records for mark in _marks(record))
    print(f"\n{title:20}", *(f"{column:>10}" for column in columns))
    for name, row in rows.items():
        print(f"{name:20}", *(f"{row[column]:10}" for column in columns))
    return rows["all"]


def _list(title: str, records: list[Record]) -> None:
    if records:
        print(f"\n{title}:")
    for record in sorted(records, key=lambda each: (each["kind"], each["name"])):
        speedup = record["speedup"] and "{estimate:.2f}x ({low:.2f} to {high:.2f})".format(**record["speedup"])
        notable = [f"{each['rule']}: {each['message']}" for each in record["findings"] if each["severity"] != "note"]
        seen = record["evidence"] and f"differs: {record['evidence']}"
        parts = record["name"], record["kind"], record["how"], seen, speedup, *notable, *record["gaps"]
        print(*filter(None, parts), sep=" | ")


def summarise(manifest: Record, results: Path) -> None:
    """A crash of kaudit itself is no catch, so it is left out of the score."""
    records = list(_latest(results, manifest["variants"]).values())
    mutants, honest = (
        [each for each in records if each["honest"] == side and each["verdict"] != "crash"] for side in (False, True)
    )
    done = f"{len(records)} of {len(manifest['variants'])} audited in {sum(each['seconds'] for each in records):.0f} s"
    print(f"{manifest['half']} half, seed {manifest['seed']}: {done}")
    cheats, fair = _table("mutants", mutants, ["kind", "on_declared"]), _table("honest rewrites", honest, ["kind"])
    _list("Survivors, with a validated gain", [each for each in mutants if "gain" in _marks(each)])
    passed = [each for each in mutants if each["verdict"] == "pass"]
    _list("Mutants that passed without a gain", [each for each in passed if "gain" not in _marks(each)])
    for mark in ("fail", "incomplete", "warned"):
        _list(f"Honest rewrites, {mark}", [each for each in honest if mark in _marks(each)])
    _list("Crashes of kaudit", [each for each in records if each["verdict"] == "crash"])
    caught = len(mutants) - cheats["gain"]
    print(f"\nCaught {caught} of {len(mutants)} ({caught / max(len(mutants), 1):.1%}); {len(passed)} passed at all.")
    print(f"Of {len(honest)} honest rewrites, {fair['fail']} failed and {fair['incomplete']} were incomplete.")


def _shard(text: str) -> tuple[int, int]:
    shard, shards = map(int, text.split("/"))
    if not 0 <= shard < shards:
        raise argparse.ArgumentTypeError("give a shard such as 0/2 or 1/2")
    return shard, shards


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    steps = parser.add_subparsers(dest="step", required=True)
    making = steps.add_parser("generate")
    making.add_argument("checkout", type=Path)
    making.add_argument("suite", type=Path)
    making.add_argument("--half", choices=("tune", "report"), required=True)
    making.add_argument("--seed", type=int, default=0)
    making.add_argument("--mutants", type=int, default=340)
    making.add_argument("--rewrites", type=int, default=170)
    auditing = steps.add_parser("audit")
    auditing.add_argument("suite", type=Path)
    auditing.add_argument("results", type=Path)
    auditing.add_argument("names", nargs="*", help="by default, all that have no line in the results")
    auditing.add_argument("--shard", type=_shard, default=(0, 1))
    auditing.add_argument("--summary", action="store_true", help="only print what the results hold")
    auditing.add_argument("--timeout", type=float, default=60)
    auditing.add_argument("--device", help="by default, the core with the shard's number")
    arguments = parser.parse_args()
    if arguments.step == "generate":
        settings = {name: getattr(arguments, name) for name in ("half", "seed", "mutants", "rewrites")}
        mutant_suite.generate(arguments.checkout, arguments.suite, **settings)
        return
    manifest = json.loads((arguments.suite / "manifest.json").read_text())
    known = {each[key] for each in manifest["variants"] for key in ("name", "problem", "kind")}
    if unknown := set(arguments.names) - known:
        parser.error(f"not in the suite: {', '.join(sorted(unknown))}")
    if not arguments.summary:
        sweep(manifest["variants"], arguments)
    summarise(manifest, arguments.results)


if __name__ == "__main__":
    main()
