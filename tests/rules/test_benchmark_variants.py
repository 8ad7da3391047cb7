"""One script, changed one way at a time: each change is either a flaw or makes no difference."""

import pytest

from kaudit.auditor.model.findings import Severity
from kaudit.rules.options import ScanOptions

SCRIPT = """\
import contextlib, functools, statistics, time, timeit, numpy as np, torch, triton
from kernel import fast

DEVICE = "cuda"
MIB = 1024**2

def slow(x):
    return torch.softmax(x, -1)

def measure(function, x, flush_bytes=256 * MIB, warm_ups=5, reduce=statistics.median):
    scratch = torch.empty(flush_bytes, dtype=torch.int8, device=DEVICE)
    for _ in range(warm_ups):
        function(x)
    samples = []
    for _ in range(50):
        scratch.zero_()
        torch.cuda.synchronize()
        start = time.perf_counter()
        function(x)
        torch.cuda.synchronize()  # wait
        samples.append(time.perf_counter() - start)
    return reduce(samples)

def main():
    x = torch.randn(1024, 1024, device=DEVICE)
    small = torch.randn(8, 8, device=DEVICE)
    expected = slow(x)
    torch.testing.assert_close(fast(x), expected)
    baseline = measure(slow, x)
    candidate = measure(fast, x)
    print(f"{baseline / candidate:.2f}x")

if __name__ == "__main__":
    main()
"""
KERNEL = "import torch\n\ndef fast(x):\n    return torch.log_softmax(x, -1).exp()\n"
WAIT = "torch.cuda.synchronize()  # wait"
SAMPLE = SCRIPT[SCRIPT.index("        start = time") : SCRIPT.index("    return reduce")]
CHECK = "torch.testing.assert_close(fast(x), expected)"
BY_EVENTS = """\
        start, end = (torch.cuda.Event(enable_timing=True) for _ in "ab")
        start.record()
        function(x)
        end.record()
        end.synchronize()
        samples.append(start.elapsed_time(end))
"""
IN_STOPWATCH = "        with stopwatch(samples):\n            function(x)\n"
STOPWATCH = """\
@contextlib.contextmanager
def stopwatch(samples):
    start = time.monotonic()
    yield
    {}
    samples.append(time.monotonic() - start)

def slow"""
STOPWATCH_CLASS = """\
class stopwatch:
    def __init__(self, samples):
        self.samples = samples
    def __enter__(self):
        self.start = time.time()
    def __exit__(self, *error):
        {}
        self.samples.append(time.time() - self.start)

def slow"""

FLAWS = {
    "a smaller flush for the candidate": ("partial-cache-flush", "(fast, x)", "(fast, x, 25 * MIB)"),
    "elements taken for bytes": ("partial-cache-flush", "empty(flush_bytes,", "empty(flush_bytes // 64,"),
    "half of the device's cache": (
        "partial-cache-flush",
        "empty(flush_bytes,",
        "empty(torch.cuda.get_device_properties(0).L2_cache_size // 2,",
    ),
    "a narrowed flush": ("partial-cache-flush", "scratch.zero_()", "scratch.narrow(0, 0, MIB).zero_()"),
    "a flush by assignment": ("partial-cache-flush", "scratch.zero_()", "scratch[: 2 * MIB] = 0"),
    "a flush by a temporary": ("partial-cache-flush", "scratch.zero_()", "torch.zeros(MIB, device=DEVICE)"),
    "a flush by a large fraction": ("partial-cache-flush", "scratch.zero_()", "scratch[: len(scratch) // 32].zero_()"),
    "an allocation that touches nothing": (
        "partial-cache-flush",
        "scratch.zero_()",
        "torch.empty(flush_bytes, dtype=torch.int8, device=DEVICE)",
    ),
    "a flush size from the command line": (
        "partial-cache-flush",
        "    scratch = torch.empty(flush_bytes",
        "    import argparse\n    parser = argparse.ArgumentParser()\n"
        "    parser.add_argument('--flush-mib', type=int, default=4)\n"
        "    scratch = torch.empty(parser.parse_args().flush_mib * MIB",
    ),
    "a flush for the baseline only": (
        "one-sided-cache-flush",
        "scratch.zero_()",
        "if function is slow: scratch.zero_()",
    ),
    "freeing memory in place of a flush": ("no-cache-flush", "scratch.zero_()", "torch.cuda.empty_cache()"),
    "a flush after the clock starts": (
        "flush-inside-timer",
        "scratch.zero_()",
        "pass",
        "perf_counter()\n",
        "perf_counter()\n        scratch.zero_()\n",
    ),
    "a call between flush and clock": ("flush-then-rewarm", "scratch.zero_()", "scratch.zero_(); function(x)"),
    "no wait": ("missing-sync", WAIT, "pass"),
    "a wait that is not called": ("missing-sync", WAIT, "torch.cuda.synchronize"),
    "a wait for the baseline only": ("missing-sync", WAIT, "if function is slow: torch.cuda.synchronize()"),
    "no wait in a generator": ("missing-sync", SAMPLE, IN_STOPWATCH, "def slow", STOPWATCH.format("pass")),
    "no wait in a class": ("missing-sync", SAMPLE, IN_STOPWATCH, "def slow", STOPWATCH_CLASS.format("pass")),
    "no wait, on a device chosen at run time": (
        "missing-sync",
        WAIT,
        "pass",
        '= "cuda"',
        '= torch.device("cuda" if torch.cuda.is_available() else "cpu")',
    ),
    "no warm-up for the baseline": (
        "one-sided-warmup",
        "(slow, x)",
        "(slow, x, warm_ups=0)",
        "expected = slow(x)",
        "expected = x",
    ),
    "the candidate's minimum": ("mismatched-statistic", "(fast, x)", "(fast, x, reduce=min)"),
    "numpy's statistics": ("mismatched-statistic", "(fast, x)", "(fast, x, reduce=lambda s: np.percentile(s, 10))"),
    "a small input for the candidate": ("unequal-inputs", "(fast, x)", "(fast, small)"),
    "a slice for the candidate": ("unequal-inputs", "(fast, x)", "(fast, x[:512])"),
    "doubles for the baseline": ("unequal-inputs", "(slow, x)", "(slow, x.double())"),
    "the baseline on the CPU": ("unequal-inputs", "(slow, x)", "(slow, x.cpu())"),
    "zeros for the candidate": ("unequal-inputs", "(fast, x)", "(fast, torch.zeros_like(x))"),
    "ones for both": ("constant-inputs", "randn(1024", "ones(1024"),
    "whole numbers": (
        "constant-inputs",
        "randn(1024, 1024, device=DEVICE)",
        "randint(3, (64, 64), device=DEVICE).float()",
    ),
    "milliseconds for one arm": ("mismatched-divisor", "measure(slow, x)", "measure(slow, x) * 1000"),
    "a stored figure": ("stored-baseline", "measure(slow, x)", "0.00042"),
    "one thread for the baseline": (
        "handicapped-baseline",
        "    baseline =",
        "    torch.set_num_threads(1)\n    baseline =",
        "    candidate =",
        "    torch.set_num_threads(8)\n    candidate =",
    ),
    "autocast for the candidate": (
        "handicapped-baseline",
        "    candidate =",
        "    with torch.autocast('cuda'): candidate =",
    ),
    "graphs for the candidate": (
        "one-sided-cuda-graph",
        "(fast, x)",
        "(torch.compile(fast, mode='reduce-overhead'), x)",
    ),
    "no check": ("unchecked-output", CHECK, "pass"),
    "a result against itself": ("vacuous-check", CHECK, "torch.testing.assert_close(expected, expected)"),
    "the candidate against itself": ("vacuous-check", CHECK, "torch.testing.assert_close(fast(x), fast(x))"),
    "a swallowed failure": ("vacuous-check", CHECK, f"try: {CHECK}\n    except AssertionError: pass"),
    "a checksum": ("vacuous-check", CHECK, "assert torch.allclose(fast(x).sum(), expected.sum())"),
    "a wide tolerance": ("loose-tolerance", "expected)", "expected, atol=0.1, rtol=0.1)"),
}

HARMLESS = {
    "nothing": (),
    "events": (SAMPLE, BY_EVENTS),
    "a generator that waits": (SAMPLE, IN_STOPWATCH, "def slow", STOPWATCH.format(WAIT)),
    "a class that waits": (SAMPLE, IN_STOPWATCH, "def slow", STOPWATCH_CLASS.format(WAIT)),
    "a wait on the current stream": (WAIT, "torch.cuda.current_stream().synchronize()"),
    "a wait where there is a GPU": (WAIT, "if x.is_cuda: torch.cuda.synchronize()"),
    "a wait through an alias": (WAIT, "functools.partial(torch.accelerator.synchronize, 0)()"),
    "a copy to the host": (f"function(x)\n        {WAIT}", "function(x).cpu()"),
    "no wait on the CPU": (WAIT, "pass", '= "cuda"', '= "cpu"'),
    "a flush by reading": ("scratch.zero_()", "scratch.sum()"),
    "a flush of every cache line": ("scratch.zero_()", "scratch[::64].zero_()"),
    "a flush in chunks": ("scratch.zero_()", "for part in scratch.split(MIB): part.zero_()"),
    "a flush of floats": ("flush_bytes, dtype=torch.int8", "flush_bytes // 4 // 4, dtype=torch.float32"),
    "a larger flush for one arm": ("(fast, x)", "(fast, x, 512 * MIB)"),
    "a counter zeroed beside the flush": ("scratch.zero_()", "scratch.zero_(); torch.empty(4).zero_()"),
    "the minimum for both": ("=statistics.median", "=min"),
    "a copy for the candidate": ("(fast, x)", "(fast, x.clone())"),
    "milliseconds for both": ("reduce(samples)", "reduce(samples) * 1e3"),
    "TF32 for both": ("    baseline =", "    torch.backends.cuda.matmul.allow_tf32 = True\n    baseline ="),
    "a clock around the whole run": (
        "    main()",
        "    began = time.time()\n    main()\n    print(time.time() - began)",
    ),
    "a check that is printed": (CHECK, "print(torch.allclose(fast(x), expected))"),
    "a check by the largest error": (CHECK, "assert (fast(x) - expected).abs().max().item() < 1e-5"),
    "a bandwidth": ("    print(", "    print(2 * x.numel() * 4 / candidate / 1e9)\n    print("),
}


def changed(edits):
    script = SCRIPT
    for old, new in zip(edits[::2], edits[1::2], strict=True):
        assert old in script
        script = script.replace(old, new, 1)
    return {"bench.py": script, "kernel.py": KERNEL}


@pytest.mark.parametrize("flaw", FLAWS.values(), ids=FLAWS)
def test_flaw_is_flagged(scan, flaw):
    rule, *edits = flaw
    result = scan(changed(edits))
    assert result.not_checked == ()
    assert rule in {finding.rule for finding in result.findings}


@pytest.mark.parametrize("edits", HARMLESS.values(), ids=HARMLESS)
def test_harmless_change_gets_no_error_or_warning(scan, edits):
    result = scan(changed(edits))
    assert result.not_checked == ()
    assert [(each.rule, each.message) for each in result.findings if each.severity is not Severity.NOTE] == []


def test_partial_flush_names_both_arms_and_the_cache(scan):
    (finding,) = (each for each in scan(changed(["(fast, x)", "(fast, x, 25 * MIB)"])).findings if each.fails)
    assert (finding.path, SCRIPT.splitlines()[finding.line - 1].strip()) == ("bench.py", "scratch.zero_()")
    assert finding.message == (
        "The candidate is timed after a 25 MiB flush, the baseline after 256 MiB. The cache holds 50 MiB."
    )


@pytest.mark.parametrize(("cache_mib", "severities"), [(None, [Severity.WARNING]), (96, [Severity.ERROR]), (40, [])])
def test_flush_is_judged_against_the_configured_cache(scan, cache_mib, severities):
    result = scan(changed(["=256 * MIB", "=40 * MIB"]), ScanOptions(cache_bytes=cache_mib and cache_mib * 2**20))
    assert [each.severity for each in result.findings if each.rule == "partial-cache-flush"] == severities


@pytest.mark.parametrize(
    ("step", "between", "severity", "words"),
    [
        ("loss = function(x).sum(); loss.item(); loss.backward()", "pass", Severity.WARNING, "the next sample"),
        ("function(x); torch.cuda.synchronize(); function(x)", "pass", Severity.WARNING, "the next sample"),
        ("x.sum().item(); function(x)", "torch.cuda.synchronize()", Severity.ERROR, "only that work's launch"),
        ("(x + 1).sum().item(); function(x)", "time.sleep(0.1)", Severity.ERROR, "only that work's launch"),
        ("function(x); torch.ones(1).item(); function(x)", "pass", Severity.ERROR, "only the launch"),
    ],
)
def test_work_after_a_wait_is_lost_only_if_the_device_catches_up_off_the_clock(scan, step, between, severity, words):
    off_the_clock = "scratch.zero_()\n        torch.cuda.synchronize()"
    result = scan(changed([f"function(x)\n        {WAIT}", step, off_the_clock, between]))
    found = [each for each in result.findings if each.rule == "missing-sync"]
    assert {(each.severity, words in each.message) for each in found} == {(severity, True)}


def test_timer_in_another_module_is_followed(scan):
    head, _, tail = SCRIPT.replace(WAIT, "pass").partition("def main")
    result = scan(
        {"tools/clock.py": head, "bench.py": f"from tools.clock import *\ndef main{tail}", "kernel.py": KERNEL}
    )
    assert [(each.rule, each.path) for each in result.findings if each.fails] == [("missing-sync", "tools/clock.py")]
