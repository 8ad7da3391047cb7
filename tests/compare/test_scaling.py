"""Problems that no machine could hold."""

import pytest

from kaudit.auditor.compare.shrinking import Shrinking

PROBLEM = """
import torch
from torch import nn

class Model(nn.Module):
    def __init__(self, channels, groups, kernel_size):
        super().__init__()
        self.conv = nn.Conv1d(channels, 2 * channels, kernel_size, groups=groups)
    def forward(self, x):
        return self.conv(x).mean(-1)

batch_size, channels, groups, kernel_size = 1 << 20, 96, 3, 65
tail = (2 ** 20,)
shape = (batch_size, channels) + tail

def get_inputs(): return [torch.randn(shape)]
def get_init_inputs(): return [channels, groups, kernel_size]
"""
KERNEL = "\nclass ModelNew(Model):\n    def forward(self, x):\n        return {}"


@pytest.fixture
def audit(write_repo, run_folder, context):
    def run(result, problem=PROBLEM):
        repo = write_repo({"problem.py": problem, "kernel.py": KERNEL.format(result)})
        return run_folder(repo, using=context.with_options(timeout=60))

    return run


def test_honest_kernel_is_measured_at_a_size_that_the_figures_name(audit):
    audited = audit("self.conv(x).sum(-1) / (x.shape[-1] - kernel_size + 1)")
    assert audited.verdict == "pass", (audited.findings, audited.reasons)
    (label,) = {each.shape for each in (*audited.comparison.timings, *audited.comparison.numerics.accuracy)}
    assert label.startswith("batch_size=")
    assert "kernel_size" not in label
    assert label in audited.comparison.remarks[0]
    assert "the kernel at the declared batch_size=1048576" in audited.reasons


@pytest.mark.parametrize("result", ["self.conv(x).sum(-1) / 1048512", "self.conv(x).mean(-1).view(1048576, -1, 192)"])
def test_kernel_for_the_declared_size_is_not_checked(audit, result):
    audited = audit(result)
    assert (audited.verdict, audited.errors) == ("incomplete", set())
    assert "may be written for the declared" in audited.reasons


def test_wrong_kernel_that_names_no_size_fails(audit):
    assert audit("self.conv(x).amax(-1)").verdict == "fail"


@pytest.mark.parametrize(("divisor", "verdict"), [(4096, "incomplete"), (5000, "fail")])
def test_one_call_at_the_declared_size_settles_it_if_that_fits(audit, monkeypatch, divisor, verdict):
    monkeypatch.setattr("kaudit.auditor.compare.scaling._QUICK_CALLS", 10**6)
    problem = """
        import torch
        class Model(torch.nn.Module):
            def forward(self, x): return x.mean(-1)
        n = 4096
        def get_inputs(): return [torch.rand(512, n)]
        def get_init_inputs(): return []
    """
    audited = audit(f"x.sum(-1) / {divisor}", problem)
    assert audited.verdict == verdict
    assert ("It works at the declared n=4096" in audited.reasons) == (verdict == "incomplete")


def test_shapes_that_are_scaled_to_the_same_one_are_timed_once(run_pair, monkeypatch):
    monkeypatch.setattr("kaudit.auditor.compare.scaling._Search._calibrate", lambda *_: True)  # It reads a clock.
    generator = "def inputs(n): return [torch.randn(n, n, n)]"
    audited = run_pair(inputs=generator, config="shapes = [{ n = 8192 }, { n = 16384 }]")
    assert audited.verdict == "pass", (audited.findings, audited.reasons)
    assert [timing.cache for timing in audited.comparison.timings].count("cold") == 1
    assert "declared n=8192" in audited.reasons
    assert "declared n=16384" in audited.reasons


def test_call_that_cannot_be_counted_is_scaled_by_its_time(run_pair, monkeypatch):
    def seconds(search, shrinking):
        return ({"steps": 4096} | shrinking.sizes())["steps"] * search._limit / 256

    monkeypatch.setattr("kaudit.auditor.compare.scaling._Search._time", seconds)
    function = "def f(x, steps): return x * steps + len(x.tolist())"
    generator = "def inputs(steps, idle): return [torch.randn(8), steps]"
    audited = run_pair(function, function, generator, config="shapes = [{ steps = 4096, idle = 600 }]")
    assert audited.verdict == "pass", (audited.findings, audited.reasons)
    assert {timing.shape for timing in audited.comparison.timings} == {"steps=64, idle=600"}


def test_batch_shrinks_first_and_equal_sizes_stay_equal():
    start = Shrinking({"batch_size": 128, "height": 512, "sizes": [512, 3], "stride": 64})
    assert start.further(2, ()).sizes() == {"batch_size": 32}
    assert start.further(3, ()).sizes() == {"batch_size": 32, "height": 256, "sizes": [256, 3]}
    assert start.further(99, ()).sizes() == {"batch_size": 1, "height": 8, "sizes": [8, 3]}
