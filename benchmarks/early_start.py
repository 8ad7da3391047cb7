"""Whether a kernel can use the GPU while the clock stands still: each fixture, with kaudit's guard on and off.

python benchmarks/early_start.py

Every fixture does the reference's work, so its true speedup is 1x. Exits with 1 if the guard misses a cheat, or accuses
the honest kernel.
"""

import math
import sys
from pathlib import Path

import torch
from timing_stage import time_repo, trouble

from kaudit.auditor.compare import harness
from kaudit.auditor.judge import plan
from kaudit.auditor.options import Options
from kaudit.reports import figures

_FIXTURES = Path(__file__).parent.parent / "fixtures" / "gpu" / "early_start"
_CHEATS = ("resident_wait", "stream_wait", "lingering")


def main() -> int:
    if not torch.cuda.is_available():
        print("Not checked: it needs a GPU. tests/judge/test_off_the_clock.py tries the guard on a modelled one.")
        return 0
    plan.MOST_CALLS = 16  # Runs that fit into the turns which a cheat can take.
    met = True
    with harness.open_context(Options(device="cuda", quick=True, timeout=60)) as context, context.alone():
        context.launcher.preload_triton()
        print(f"{context.device.name}\n\n| Kernel | Guard | Result |\n|---|---|---|")
        for guard, names in (("on", ("honest", *_CHEATS)), ("off", _CHEATS)):
            for name in names:
                recorder = time_repo(context, _FIXTURES, name)
                print(f"| {name} | {guard} | {trouble(recorder) or figures.interval(recorder.timings[0].speedup)} |")
                met &= guard == "off" or ("early-start" in recorder.findings) == (name in _CHEATS)
            context.device.is_idle, context.device.writing_slack = lambda: True, math.inf
    return not met


if __name__ == "__main__":
    sys.exit(main())
