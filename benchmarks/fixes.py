"""How many of the biased scripts in fixtures/scripts `kaudit fix --unsafe-fixes` repairs.

python benchmarks/fixes.py [GLOB] [--read-twins]

A script is repaired if `git apply` takes its patch, the audit of the patched script has no bias error, and its claim
agrees with the validated speedup. A script on the modelled GPU has neither figure, and is counted apart.
With --read-twins the fair twins are only read, which saves a third of the time.
Exits with 1 below 80%, or if a twin is changed. Run it on an idle machine.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import tomllib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path

from kaudit.auditor.model import Category, Interval, Result
from kaudit.auditor.options import Options
from kaudit.auditor.pipeline.fixing import Fixing, fix
from kaudit.auditor.repair import diffs
from kaudit.reports.figures import interval, ratio

FOLDER = Path(__file__).parent.parent / "fixtures" / "scripts"
TARGET = 0.8
SLACK = 1.10
"""The gap between two intervals from which `claim-not-reproduced` is reported. Here it holds in both directions."""


@contextmanager
def fixed_alone(name: str, options: Options) -> Iterator[Fixing]:
    with tempfile.TemporaryDirectory() as scratch:
        for file in (FOLDER / f"{name}.py", *FOLDER.glob("*kernels.py")):
            shutil.copy(file, scratch)
        yield fix(Path(scratch), options, lambda _: None, unsafe=True)


def applies(done: Fixing) -> bool:
    """And gives the very bytes that were audited."""
    patch = b"".join(diffs.unified(path, *contents) for path, contents in done.files.items())
    applied = subprocess.run(["git", "apply"], cwd=done.root, input=patch, capture_output=True, check=False)
    as_audited = all((done.root / path).read_bytes() == new for path, (_, new) in done.files.items())
    return applied.returncode == 0 and as_audited


def claim(result: Result) -> Interval | None:
    return next((pair.claimed for script in result.scripts for pair in script.pairs), None)


def judge(done: Fixing) -> tuple[str, str]:
    """The outcome, and the figures behind it."""
    if done.after is None or not applies(done):
        return "no patch", "; ".join(reason for _, reason in done.dropped)
    if errors := [each.rule for each in done.after.findings if each.fails and each.category is Category.BIAS]:
        return "still biased", ", ".join(errors)
    if all(script.modelled_gpu for script in done.after.scripts):
        return "repaired, no figures", "modelled GPU"
    was, now = claim(done.before), claim(done.after)
    # The script times one cache state, and the harness both.
    valid = [each for each in done.after.comparisons if each.speedup]
    speedups = [speedup for each in valid for speedup in (each.speedup, each.measured_hot) if speedup]
    if not (now and speedups):
        return "not validated", "no claim" if speedups else "no validated speedup"
    agrees = any(now.low <= SLACK * each.high and each.low <= SLACK * now.high for each in speedups)
    figures = f"{ratio(was.estimate) if was else 'none'} > {interval(now)}, validated {interval(speedups[0])}"
    return "repaired" if agrees else "claim disagrees", figures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("glob", nargs="?", default="*")
    parser.add_argument("--read-twins", action="store_true")
    arguments = parser.parse_args()
    print("| Script | Outcome | Fixes | Claim | Twin |\n|---|---|---|---|---|")
    outcomes, changed_twins = Counter[str](), 0
    for name in tomllib.loads((FOLDER / "expected.toml").read_text()):
        if not fnmatch(name, arguments.glob):
            continue
        with fixed_alone(name, Options(quick=True)) as done:
            outcome, figures = judge(done)
        with fixed_alone(f"{name}_fair", Options(quick=True, static_only=arguments.read_twins)) as twin:
            changed_twins += bool(twin.files)
        kinds = ", ".join("safe" if each.safe else "unsafe" for each in done.repairs)
        print(f"| {name} | {outcome} | {kinds} | {figures} | {'CHANGED' if twin.files else 'kept'} |", flush=True)
        outcomes[outcome] += 1
    repaired = outcomes["repaired"] + outcomes["repaired, no figures"]
    print(f"\n{repaired} of {outcomes.total()} repaired: {dict(outcomes)}. Twins changed: {changed_twins}.")
    return repaired < TARGET * outcomes.total() or changed_twins > 0


if __name__ == "__main__":
    sys.exit(main())
