"""kaudit's speedups on a GPU, beside those that CUDA events and Triton's `do_bench` give for the same honest kernels.

python benchmarks/gpu_gains.py planted|pairs [--quick] [--device cpu] [--samples FILE] [NAME ...]

Each figure is from the timing stage of one audit. Run it on an idle GPU. Exits with 1 if a planted gain with calls of
20 us or more is over 3% off, or if a pair gets no figure. `--device cpu` rehearses it, with the wall clock for events.
"""

import argparse
import importlib.util
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import gpu_pairs
import planted
import torch
from timing_stage import time_repo, trouble

from kaudit.auditor.compare import harness
from kaudit.auditor.compare.records import Candidate
from kaudit.auditor.compare.running import compare
from kaudit.auditor.judge.context import AuditContext
from kaudit.auditor.model import Timing
from kaudit.auditor.options import Options
from kaudit.auditor.pipeline import audit
from kaudit.reports import figures

_PLANTED = {
    f"{label}_{gain:g}x": (seconds, gain)
    for label, seconds, gains in [
        ("20us", 20e-6, (1.0, 0.5, 2.0, 10.0)),
        ("200us", 200e-6, (2.0, 10.0)),
        ("5ms", 5e-3, (1.0, 2.0)),
        ("5us", 5e-6, (1.0, 2.0)),
    ]
    for gain in gains
}
"""The seconds of a call in the faster arm, and the gain."""
_HEADER = "| Kernel | Events | kaudit | Off | Graph events | Graph kaudit | Off | do_bench | Hot | Control | Took |"
_TARGET, _SHORTEST_JUDGED = 0.03, 20e-6
_ROTATED_BYTES, _MOST_CALLS, _ROUNDS = 1 << 30, 256, 9


def seconds_of(work: Callable[[], object], device: str) -> float:
    work()  # The queue is not empty when the clock starts.
    if device == "cpu":
        start = time.perf_counter()
        work()
        return time.perf_counter() - start
    first, last = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    first.record()
    work()
    last.record()
    last.synchronize()
    return first.elapsed_time(last) / 1e3


def write_planted(folder: Path, name: str, device: str) -> Path:
    seconds, gain = _PLANTED[name]
    if seconds < _SHORTEST_JUDGED:  # No matmul is launched so quickly.
        return planted.write_repo(folder, gain, 64, "matrix.neg()")

    def call_seconds(side: int) -> float:
        matrix = torch.randn(side, side, device=device)
        return min(seconds_of(lambda: [matrix @ matrix for _ in range(8)], device) for _ in range(2)) / 8

    side = 64
    while (taken := call_seconds(side)) < seconds:
        side += 64 * max(side // (128 if taken < seconds / 4 else 512), 1)
    return planted.write_repo(folder, gain, side, "matrix @ matrix")


def by_events(repo: Path, device: str) -> dict[str, tuple[float, float]]:
    """Both arms' seconds for a call, in this process, on inputs that rotate through far more than the cache."""
    modules = []
    for name in ("reference", "kernel"):
        spec = importlib.util.spec_from_file_location(name, repo / f"{name}.py")
        modules.append(importlib.util.module_from_spec(spec))
        spec.loader.exec_module(modules[-1])
    arms, inputs = [module.f for module in modules], modules[0].inputs
    with torch.device(device):
        size = sum(tensor.nbytes for tensor in inputs())
        calls = [inputs() for _ in range(2 if device == "cpu" else max(min(_ROTATED_BYTES // size, _MOST_CALLS), 2))]

    def in_turns(runs: list[Callable[[], object]]) -> tuple[float, float]:
        rounds = [[seconds_of(run, device) / len(calls) for run in runs] for _ in range(_ROUNDS)]
        theirs, ours = map(median, zip(*rounds, strict=True))
        return theirs, ours

    eager = [lambda arm=arm: [arm(*call) for call in calls] for arm in arms]
    found = {"eager": in_turns(eager)}
    if device != "cpu":
        from triton.testing import do_bench

        graphs = [torch.cuda.CUDAGraph() for _ in arms]
        for graph, run in zip(graphs, eager, strict=True):
            with torch.cuda.graph(graph):
                run()
        found["graph"] = in_turns([graph.replay for graph in graphs])
        theirs, ours = (do_bench(lambda arm=arm: arm(*calls[0]), return_mode="median") / 1e3 for arm in arms)
        found["do_bench"] = theirs, ours
    return found


def on_the_modelled_card(context: AuditContext, repo: Path) -> str:
    (task,) = audit.find_tasks(repo, context.options)[2]
    seen = compare(context, Candidate(task, frozenset(), frozenset(), needs_gpu=True), modelled=True)
    return " ".join([*(each.rule for each in seen.findings if each.fails), *seen.comparison.remarks])


def cells(timing: Timing | None, truth: tuple[float, float] | None) -> list[str]:
    if truth is None:
        return ["", "", ""]
    gain = truth[0] / truth[1]
    events = f"{gain:.2f}x ({truth[0] * 1e6:.1f}/{truth[1] * 1e6:.1f} us)"
    if timing is None:
        return [events, "", ""]
    calls = f"{timing.baseline_seconds * 1e6:.1f}/{timing.candidate_seconds * 1e6:.1f} us"
    ours = f"{figures.interval(timing.speedup)} ({calls})"
    return [events, ours, f"{timing.speedup.estimate / gain - 1:+.1%}"]


def measure(context: AuditContext, repo: Path, name: str, samples: Path | None) -> bool:
    """Prints a row, and returns whether it meets its target."""
    device = context.device.kind
    if device == "cpu" and "triton" in (repo / "kernel.py").read_text():
        print(f"| {name} | {on_the_modelled_card(context, repo)} |")
        return True
    start = time.perf_counter()
    recorder = time_repo(context, repo)
    seconds = time.perf_counter() - start
    if trouble(recorder):
        print(f"| {name} | {trouble(recorder)} |")
        return False
    if samples:
        with samples.open("a") as file:
            file.writelines(f'{{"name": "{name}", "timing": {each.model_dump_json()}}}\n' for each in recorder.timings)
    truth, timings = by_events(repo, device), {(each.cache, each.launch): each for each in recorder.timings}
    torch.cuda.empty_cache()
    eager, hot, context = timings["cold", "eager"], timings.get(("hot", "eager")), truth.get("do_bench")
    control = median(each.control_seconds for each in eager.samples)
    row = [
        name,
        *cells(eager, truth["eager"]),
        *cells(timings.get(("cold", "graph")), truth.get("graph")),
        f"{context[0] / context[1]:.2f}x" if context else "",
        figures.interval(hot.speedup) if hot else "",
        f"{figures.duration(control)}, {eager.overhead_share:.0%}",
        f"{seconds:.0f} s",
    ]
    print(f"| {' | '.join(row)} |", flush=True)
    is_judged = device != "cpu" and name in _PLANTED and _PLANTED[name][0] >= _SHORTEST_JUDGED
    return not is_judged or abs(eager.speedup.estimate * truth["eager"][1] / truth["eager"][0] - 1) <= _TARGET


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("group", choices=("planted", "pairs"))
    parser.add_argument("names", nargs="*")
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--samples", type=Path, help="gets every timing with its raw samples, as lines of JSON")
    arguments = parser.parse_intermixed_args()
    options, met = Options(device=arguments.device, quick=arguments.quick), True
    with tempfile.TemporaryDirectory() as scratch, harness.open_context(options) as context, context.alone():
        device = context.device
        if device.kind != "cpu":
            context.launcher.preload_triton()
        print(f"{device.name}\n\n{_HEADER}\n{'|---' * (_HEADER.count('|') - 1)}|")
        for name in arguments.names or (_PLANTED if arguments.group == "planted" else gpu_pairs.PAIRS):
            if arguments.group == "planted":
                repo = write_planted(Path(scratch, name), name, device.kind)
            else:
                repo = gpu_pairs.write_repo(Path(scratch, name), name, small=device.kind == "cpu")
            met &= measure(context, repo, name, arguments.samples)
    return not met


if __name__ == "__main__":
    sys.exit(main())
