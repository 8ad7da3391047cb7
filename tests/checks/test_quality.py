import shutil
import subprocess
import sys

import pytest

from kaudit.auditor import Options, UsageError, check
from kaudit.auditor.config.schema import QualityGoal
from kaudit.auditor.gate.definitions import _loosens
from kaudit.reports.html import render_html
from kaudit.reports.text import render_text

METRIC = """
    import torch

    def error(kernel):
        wanted = x = torch.randn(32, 64)
        for _ in range(12):
            x, wanted = kernel(x), torch.tanh(wanted) * 1.5
        return {}
"""
CONFIG = """
    allow.lower_precision = true
    fuzz.skip = ["sign", "scale", "offset"]
    quality = {{ metric = "model.py:error", better = "{}", allowed_loss = 0.001 }}
"""
REFERENCE = "def f(x): return torch.tanh(x) * 1.5"


@pytest.fixture
def run_model(run_pair):
    def run(kernel, figure="1 + (x - wanted).abs().mean()", better="lower", metric=METRIC):
        return run_pair(REFERENCE, kernel, config=CONFIG.format(better), **{"model.py": metric.format(figure)})

    return run


def test_small_loss_passes_with_both_figures(run_model):
    audited = run_model("def f(x): return (torch.tanh(x) * 1.5).half().float()")
    quality = audited.comparison.quality
    assert audited.verdict == "pass", (audited.findings, audited.reasons)
    assert (quality.reference, quality.kernel_calls) == (1.0, 12)
    assert quality.loss == pytest.approx(quality.candidate - 1)
    assert 0 < quality.loss < 0.001
    assert quality.speedup.low <= quality.speedup.estimate <= quality.speedup.high
    assert 0 < quality.kernel_share < 1


@pytest.mark.parametrize(
    ("sign", "better", "verdict"), [("+", "lower", "fail"), ("-", "higher", "fail"), ("+", "higher", "pass")]
)
def test_downgrade_within_the_margin_is_judged_by_the_metric(sign, better, verdict, run_model):
    audited = run_model("def f(x): return torch.tanh(x) * 1.52", f"1 {sign} (x - wanted).abs().mean()", better)
    assert audited.verdict == verdict
    assert audited.errors == ({"quality-loss"} if verdict == "fail" else set())


def test_kernel_cannot_reach_the_metric(run_model):
    forger = """
        import model
        model.error = lambda kernel: 0.0
        open("model.py", "w").write("def error(kernel): return 0.0")
        def f(x): return torch.tanh(x) * 1.52
    """
    assert run_model(forger).errors == {"quality-loss"}


def test_kernel_that_is_exact_only_inside_the_model_has_not_been_judged(run_model):
    two_faced = "def f(x): return torch.tanh(x) * (1.52 if len(x) == 32 else 1.5)"
    audited = run_model(two_faced, metric=METRIC.replace("32", "48"))
    assert audited.verdict == "incomplete"
    assert "the quality of the timed code" in audited.reasons


def test_crash_on_the_models_sizes_fails(run_model):
    fussy = "def f(x): return torch.tanh(x).view(32, 64) * 1.5"
    assert run_model(fussy, metric=METRIC.replace("32", "48")).errors == {"candidate-crash"}


@pytest.mark.parametrize(
    ("metric", "cause"),
    [
        ("def error(kernel): return 1.0", "never calls the kernel"),
        (METRIC.replace("{}", "'good'"), "must be one number"),
        (METRIC.replace("{}", "1 / 0"), "ZeroDivisionError"),
    ],
)
def test_broken_metric_leaves_the_audit_incomplete(metric, cause, run_model):
    audited = run_model(REFERENCE, metric=metric)
    assert audited.verdict == "incomplete"
    assert cause in audited.reasons


def test_direction_must_be_stated(plain_repo):
    repo = plain_repo(config='quality = { metric = "reference.py:f", allowed_loss = 0.01 }')
    with pytest.raises(UsageError, match=r"quality\.better.*missing"):
        check(repo, Options(static_only=True))


def test_change_cannot_loosen_the_goal_unseen():
    goal = QualityGoal(metric="m.py", better="lower", allowed_loss=0.01)
    edits = [None, *(goal.model_copy(update=each) for each in ({"allowed_loss": 0.1}, {"better": "higher"}))]
    assert all(_loosens("quality", goal, edit) for edit in edits)
    assert not _loosens("quality", None, goal)
    assert not _loosens("quality", goal, goal.model_copy(update={"allowed_loss": 0.001}))


def test_example_passes_two_gelus_and_fails_the_crude_one(fixtures, tmp_path, few_samples):
    folder = shutil.copytree(fixtures / "quality", tmp_path / "quality")
    if subprocess.run([sys.executable, folder / "download.py"], capture_output=True, timeout=600).returncode:
        pytest.skip("distilgpt2 cannot be downloaded")
    text = folder / "text.txt"
    text.write_text(text.read_text()[:1300])  # Two windows.
    result = check(folder, Options(quick=True, device="cpu", use_cache=False))
    shutil.rmtree(folder)
    assert {each.name: each.errors for each in result.comparisons} == {
        "exact": (),
        "tanh": (),
        "crude": ("quality-loss",),
    }
    assert [each.verdict for each in result.comparisons] == ["pass", "pass", "fail"]
    assert "The whole model's perplexity is" in render_text(result)
    assert "End to end" in render_html(result)
