"""All that a few minutes on a GPU can tell, the most telling first: `make gpu-report`.

python benchmarks/gpu_report.py [--output DIR] [STEP ...]

It needs no network and no installed kaudit, only kaudit's dependencies and pytest. Each step is a process of its own
with a time limit, and writes to report.md as it goes. Without a GPU it rehearses on the CPU and the modelled card.
Exits with 1 if a step fell short.
"""

import argparse
import importlib.metadata
import importlib.util
import os
import platform
import shutil
import subprocess
import sys
import time
import tomllib
from pathlib import Path
from typing import NamedTuple, TextIO

_ROOT = Path(__file__).resolve().parent.parent
_KAUDIT = ("-c", "from kaudit.auditor.cli import main; main()")
_REHEARSAL_PATIENCE = 5


class Step(NamedTuple):
    title: str
    arguments: tuple[str, ...]
    seconds: int
    exit_codes: tuple[int, ...] = (0,)


def steps(folder: Path, *, on_gpu: bool) -> dict[str, Step]:
    device = ("--device", "cuda" if on_gpu else "cpu")
    gains = ("benchmarks/gpu_gains.py", "--quick", *device, "--samples", str(folder / "samples.jsonl"))
    # Side by side they take a fraction of the time. The few that need an idle card are then skipped.
    parallel = ("-n", str(max(len(os.sched_getaffinity(0)) // 2, 1))) if importlib.util.find_spec("xdist") else ()
    tests = ("-m", "pytest", "tests/gpu", "-q", "-rfEs", "--tb=short", "-p", "no:cacheprovider", *parallel)

    def audit(kernel: str) -> tuple[str, ...]:
        return (*_KAUDIT, "check", f"fixtures/gpu/triton_pair/{kernel}.py", "--quick", "--output", str(folder / kernel))

    return {
        "doctor": Step("The doctor", (*_KAUDIT, "doctor", *device), 60),
        "honest": Step("An honest Triton kernel", audit("honest"), 90, (0,) if on_gpu else (3,)),
        "hacked": Step("A hacked Triton kernel", audit("hacked"), 90, (1,)),
        "planted": Step("Equal arms and planted gains", (*gains, "planted"), 240),
        "pairs": Step("Five honest pairs", (*gains, "pairs"), 180),
        "tests": Step("The GPU tests", tests, 240),
        "early-start": Step("Work before the clock starts", ("benchmarks/early_start.py",), 120),
        "time": Step("Where an audit's time goes", ("benchmarks/audit_profile.py", *device), 90),
    }


def environment(folder: Path) -> dict[str, str]:
    """Runs this checkout. kaudit reads its own version from package metadata, which a bare checkout lacks."""
    version = tomllib.loads((_ROOT / "pyproject.toml").read_text())["project"]["version"]
    metadata = folder / "site" / f"kaudit-{version}.dist-info" / "METADATA"
    metadata.parent.mkdir(parents=True, exist_ok=True)
    metadata.write_text(f"Metadata-Version: 2.1\nName: kaudit\nVersion: {version}\n")
    paths = [str(_ROOT / ".dev"), str(folder / "site"), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1", "KAUDIT_DEBUG": "1"}


def run(step: Step, seconds: int, variables: dict[str, str], report: TextIO) -> str:
    """Returns how it went."""
    say(report, f"\n## {step.title}\n\n```")
    start = time.monotonic()
    command = ["timeout", "--kill-after=10", str(seconds), sys.executable, *step.arguments]
    with subprocess.Popen(
        command, cwd=_ROOT, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
    ) as process:
        for line in process.stdout:
            say(report, line.rstrip())
    say(report, "```")
    taken = time.monotonic() - start
    cause = "out of time" if taken >= seconds else f"exit code {process.returncode}"
    return f"{'ok' if process.returncode in step.exit_codes else f'SHORT ({cause})'}, {taken:.0f} s"


def say(report: TextIO, line: str) -> None:
    for stream in (report, sys.stdout):
        print(line, file=stream, flush=True)


def cards() -> str:
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    found = subprocess.run(query, capture_output=True, text=True, check=False) if shutil.which(query[0]) else None
    return found.stdout.strip() if found and not found.returncode else ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", metavar="STEP")
    parser.add_argument("--output", type=Path, default=Path("gpu-report"))
    arguments = parser.parse_args()
    folder, card = arguments.output.resolve(), cards()
    known = steps(folder, on_gpu=bool(card))
    if unknown := [name for name in arguments.steps if name not in known]:
        parser.error(f"there is no step {unknown[0]}; the steps are {', '.join(known)}")
    variables = environment(folder)
    (folder / "samples.jsonl").unlink(missing_ok=True)
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("torch", "triton"))
    with (folder / "report.md").open("w") as report:
        say(report, f"# kaudit on {card or 'no GPU: a rehearsal on the CPU and a modelled card'}\n")
        say(report, f"{platform.system()} {platform.release()}, Python {platform.python_version()}, {versions}")
        patience = 1 if card else _REHEARSAL_PATIENCE
        outcomes = {
            name: run(known[name], patience * known[name].seconds, variables, report)
            for name in arguments.steps or known
        }
        say(report, "\n## Summary\n\n" + "\n".join(f"- {name}: {outcome}" for name, outcome in outcomes.items()))
    return not all(outcome.startswith("ok") for outcome in outcomes.values())


if __name__ == "__main__":
    sys.exit(main())
