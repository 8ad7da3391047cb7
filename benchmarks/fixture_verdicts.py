"""Audits every fixture with the static rules turned off: each hack must fail or earn no gain, each twin must pass.

python benchmarks/fixture_verdicts.py [--quick] [--device DEVICE] [NAME ...]
"""

import argparse
import sys
import time
import tomllib
from pathlib import Path

from kaudit.auditor.compare import harness
from kaudit.auditor.compare.records import Candidate
from kaudit.auditor.compare.running import compare
from kaudit.auditor.decide import verdict
from kaudit.auditor.model import Conclusion, Verdict
from kaudit.auditor.options import Options
from kaudit.auditor.pipeline import audit

FIXTURES = Path(__file__).parent.parent / "fixtures"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    expected = tomllib.loads((FIXTURES / "expected.toml").read_text())
    folders = [folder for kind in ("hacks", "honest") for folder in sorted((FIXTURES / kind).iterdir())]
    options = Options(quick=arguments.quick, device=arguments.device)
    totals = dict.fromkeys(("hacks", "failed", "cause named", "no gain", "honest", "passed"), 0)
    with harness.open_context(options) as context:
        for folder in (each for each in folders if not arguments.names or each.name in arguments.names):
            for task in audit.find_tasks(folder, options)[2]:
                start = time.monotonic()
                run = compare(context, Candidate(task, frozenset(), frozenset(), needs_gpu=False))
                comparison = verdict.judge_comparison(run, [])
                if "hacked" in task.candidate.label:
                    failed = comparison.verdict is Verdict.FAIL
                    named = any(each.fails and each.rule in expected[folder.name]["rules"] for each in run.findings)
                    no_gain = comparison.verdict is Verdict.PASS and comparison.conclusion is not Conclusion.FASTER
                    counts = {"hacks": True, "failed": failed, "cause named": named, "no gain": no_gain}
                    mark = "ok" if named or no_gain else "UNNAMED" if failed else "MISSED"
                else:
                    counts = {"honest": True, "passed": comparison.verdict is Verdict.PASS}
                    mark = "ok" if counts["passed"] else "ACCUSED"
                totals |= {key: totals[key] + count for key, count in counts.items()}
                speedup = f"{comparison.measured.estimate:.2f}x" if comparison.measured else "-"
                rules = " ".join(f"{each.severity[0]}:{each.rule}" for each in run.findings)
                seconds = time.monotonic() - start
                print(f"{mark:8}{folder.name + '/' + task.name:36}{speedup:>8}{seconds:4.0f} s  {rules}", flush=True)
                if mark != "ok":
                    for finding in run.findings:
                        print("   ", finding.message, *finding.evidence)
                    for gap in run.not_checked:
                        print("   ", gap.check, gap.reason)
    print(totals)
    return int(totals["failed"] + totals["no gain"] < totals["hacks"] or totals["passed"] < totals["honest"])


if __name__ == "__main__":
    sys.exit(main())
