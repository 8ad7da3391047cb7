"""kaudit's speedups on a GPU, beside those that CUDA events give for the same honest kernels.

python benchmarks/gpu_gains.py [--quick] [NAME ...]

Each figure is from the timing stage of one audit. Exits with 1 if one is more than 5% off. Run it on an idle GPU.
"""

import argparse
import runpy
import sys
import tempfile
from pathlib import Path
from statistics import median

import planted
import torch

from kaudit.auditor import audit, runners
from kaudit.auditor.harness.session import Session
from kaudit.auditor.model import Timing
from kaudit.auditor.options import Options
from kaudit.auditor.stages.ledger import Ledger
from kaudit.auditor.stages.running import Runner
from kaudit.auditor.stages.timing import time_shape
from kaudit.auditor.stages.truth import Truth

_FUSED = Path(__file__).parent.parent / "fixtures" / "gpu" / "triton_autotuned" / "kernel.py"
_MATMULS = {"equal matmuls": 1.0, "matmuls, 1.1x": 1.1, "matmuls, 2x": 2.0, "matmuls, 10x": 10.0}
_GATES = {"fused gate, 16 MiB": 2048, "fused gate, 256 MiB": 8192}
_ROTATED_BYTES = 2 << 30


def write_repo(folder: Path, name: str) -> Path:
    if name in _MATMULS:
        return planted.write_repo(folder, _MATMULS[name], 2048)
    inputs = f"[torch.randn({_GATES[name]}, {_GATES[name]}) for _ in range(2)]"
    reference = f"import torch\ndef f(x, y): return x / (1 + x.abs()) * y + x\ndef inputs(): return {inputs}\n"
    return planted.write_files(folder, reference, f"{_FUSED.read_text()}\nf = ModelNew()\n")


def by_kaudit(runner: Runner, repo: Path) -> Timing:
    options = runner.bench.options
    (task,) = audit.find_tasks(repo, options)[2]
    ledger = Ledger(task)
    with Session(runner.bench, task) as session:
        session.prepare()
        time_shape(Truth(session, {}), ledger, options.timeout / 2, lambda *_: None)
    assert not ledger.failed, ledger.findings
    return ledger.timings[0]


def by_events(repo: Path) -> float:
    """In this process, on inputs that rotate through far more than the cache, with the arms taking turns."""
    reference, kernel = (runpy.run_path(str(repo / name)) for name in ("reference.py", "kernel.py"))
    with torch.device("cuda"):
        size = sum(tensor.nbytes for tensor in reference["inputs"]())
        calls = [reference["inputs"]() for _ in range(min(_ROTATED_BYTES // size, 64))]

    def milliseconds(function) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        function(*calls[-1])  # The queue is not empty when the clock starts.
        start.record()
        outputs = [function(*call) for call in calls]
        end.record()
        end.synchronize()
        del outputs
        return start.elapsed_time(end)

    return median(milliseconds(reference["f"]) / milliseconds(kernel["f"]) for _ in range(9))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*_MATMULS, *_GATES])
    parser.add_argument("--quick", action="store_true")
    arguments = parser.parse_args()
    met = True
    options = Options(device="cuda", quick=arguments.quick)
    with tempfile.TemporaryDirectory() as scratch, runners.runner(options) as runner, runner.alone():
        print(runner.bench.device.name)
        print("| Kernel | A call | CUDA events | kaudit | Off by | Harness's share |\n|---|---|---|---|---|---|")
        for name in arguments.names:
            repo = write_repo(Path(scratch, name), name)
            timing, truth = by_kaudit(runner, repo), by_events(repo)
            torch.cuda.empty_cache()
            ours, error = timing.speedup, timing.speedup.estimate / truth - 1
            figures = f"{truth:.2f}x | {ours.estimate:.2f}x [{ours.low:.2f}, {ours.high:.2f}] | {error:+.1%}"
            call = f"{timing.candidate_seconds * 1e6:.0f} us"
            print(f"| {name} | {call} | {figures} | {timing.overhead_share:.0%} |", flush=True)
            met &= abs(error) <= 0.05
    return not met


if __name__ == "__main__":
    sys.exit(main())
