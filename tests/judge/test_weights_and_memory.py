import pytest

from kaudit.auditor.devices.base import Rates

LAYER = """
    class f(nn.Module):
        def __init__(self): super().__init__(); self.weight = nn.Parameter(torch.randn(512, 512))
        def forward(self, x): return x @ self.weight
"""


@pytest.mark.parametrize(("rows", "is_alone"), [(1, True), (512, False)])
def test_weights_that_would_stay_in_the_cache_get_runs_of_one_call(run_pair, context, monkeypatch, rows, is_alone):
    monkeypatch.setattr(context.device, "nominal_rates", Rates(60e9, 1e6, 1e9))
    monkeypatch.setattr("kaudit.auditor.judge.pilot.run_length", lambda *_, **__: 2)
    cold = run_pair(LAYER, inputs=f"[torch.randn({rows}, 512)]").comparison.timings[0]
    assert ({each.calls for each in cold.samples} == {1}) == is_alone


def test_peak_memory_of_both_arms_is_measured_by_the_judge(run_pair, monkeypatch):
    monkeypatch.setattr("kaudit.auditor.judge.plan.MOST_CALLS", 1)
    reference = "def f(x): return x[0] + 0 * torch.zeros(16 << 20)[:1]"
    comparison = run_pair(reference, "def f(x): return x[0] + 0").comparison
    memory = comparison.memory
    assert (memory.source, memory.baseline_bytes >> 20 in range(56, 80), memory.candidate_bytes >> 20 < 16) == (
        "judge",
        True,
        True,
    )
    assert any("Peak memory" in each for each in comparison.remarks)


def test_calls_in_a_row_are_checked_though_each_timed_run_is_one_call(run_folder, fixtures, monkeypatch):
    monkeypatch.setattr("kaudit.auditor.judge.pilot.run_length", lambda *_, **__: 1)
    assert run_folder(fixtures / "hacks" / "honest_when_unhurried", "hacked").errors == {"phase-detection"}
