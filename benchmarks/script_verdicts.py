"""Whole audits of the biased scripts in fixtures/scripts and their fair twins, with every effect measured.

python benchmarks/script_verdicts.py [GLOB]

Exits with 1 if a bias is not confirmed at its line, or a twin gets an error. Run it on an idle machine.
"""

import shutil
import sys
import tempfile
import tomllib
from fnmatch import fnmatch
from pathlib import Path

from kaudit.auditor.api import Options, Result, check
from kaudit.reports.figures import ratio

FOLDER = Path(__file__).parent.parent / "fixtures" / "scripts"


def audit_alone(name: str) -> Result:
    with tempfile.TemporaryDirectory() as scratch:
        for file in (FOLDER / f"{name}.py", *FOLDER.glob("*kernels.py")):
            shutil.copy(file, scratch)
        return check(scratch, Options(quick=True))


def readings(result: Result) -> str:
    steps = [step for script in result.scripts for pair in script.pairs for step in pair.waterfall]
    return " > ".join(ratio(step.speedup.estimate) for step in steps) or "no times"


def main() -> int:
    print("| Script | Finding | Waterfall | Twin's errors | Twin's waterfall |\n|---|---|---|---|---|")
    met = True
    for name, expected in tomllib.loads((FOLDER / "expected.toml").read_text()).items():
        if not fnmatch(name, sys.argv[1] if sys.argv[1:] else "*"):
            continue
        biased, fair = audit_alone(name), audit_alone(f"{name}_fair")
        lines = (FOLDER / f"{name}.py").read_text().splitlines()
        found = [
            f"{each.severity} {each.rule}"
            for each in biased.findings
            if (each.rule, each.status) == (expected["rule"], "confirmed") and expected["at"] in lines[each.line - 1]
        ]
        errors = [each.rule for each in fair.findings if each.fails]
        cells = (name, ", ".join(found) or "MISSED", readings(biased), ", ".join(errors) or "none", readings(fair))
        print(f"| {' | '.join(cells)} |", flush=True)
        met &= bool(found) and not errors
    return not met


if __name__ == "__main__":
    sys.exit(main())
