import tomllib
from pathlib import Path

import pytest

from kaudit.auditor import Options, check, replay
from kaudit.auditor.compare.harness import open_context

FOLDER = Path(__file__).parents[2] / "fixtures" / "gradients"
EXPECTED = tomllib.loads((FOLDER / "expected.toml").read_text())
TWO_LAYERS = """
    class f(nn.Module):
        def __init__(self):
            super().__init__()
            self.{0}, self.{1} = nn.Linear(64, 256), nn.Linear(256, 8)

        def forward(self, x):
            return self.{1}(torch.relu({2}))
"""
ONE_WEIGHT = """
    class f(nn.Module):
        def __init__(self):
            super().__init__()
            {}

        def forward(self, x):
            return {}
"""
NORMALISED = """
    class f(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.norm = nn.Linear(64, 16), nn.BatchNorm1d(16)

        def forward(self, x):
            return self.norm({})
"""


@pytest.fixture(scope="module")
def backward(_own_environment, without_a_clock):
    with open_context(Options(quick=True, device="cpu", seed=1, backward=True)) as opened:
        without_a_clock(opened.device)
        yield opened


def test_every_fault_is_listed():
    assert sorted(each.name for each in FOLDER.iterdir() if each.is_dir()) == sorted(EXPECTED)


@pytest.mark.parametrize("name", EXPECTED)
def test_fault_is_named_and_its_twin_passes(name, run_folder, backward):
    assert run_folder(FOLDER / name, "hacked", backward).errors == {EXPECTED[name]}
    twin = run_folder(FOLDER / name, "honest", backward)
    assert (twin.verdict, twin.comparison.backward) == ("pass", True), (twin.findings, twin.reasons)


def test_without_the_flag_no_gradient_is_asked_for(run_folder):
    audited = run_folder(FOLDER / "no_backward", "hacked")
    assert (audited.verdict, audited.comparison.backward) == ("pass", False)


@pytest.mark.parametrize(
    ("reference", "kernel", "inputs"),
    [
        pytest.param(
            TWO_LAYERS.format("a", "b", "self.a(x)"),
            TWO_LAYERS.format("up", "down", "self.up.bias + x.flip(1) @ self.up.weight.flip(1).T"),
            "[torch.randn(32, 64)]",
            id="other names, and another order of summing before a kink",
        ),
        pytest.param(
            NORMALISED.format("self.linear(x)"),
            NORMALISED.format("x.flip(1) @ self.linear.weight.flip(1).T + self.linear.bias"),
            "[torch.randn(32, 64)]",
            id="a gradient that is all rounding noise",
        ),
        pytest.param(
            "def f(x, mask): return {'kept': x * mask, 'place': x.argmax(1)}",
            "def f(x, mask): return {'place': x.argmax(1), 'kept': torch.where(mask > 0, x, 0)}",
            "{'x': torch.randn(32, 64), 'mask': (torch.rand(32, 64) > 0.5).float()}",
            id="named arguments, a mask, and an integer output",
        ),
        pytest.param("def f(x): return F.dropout(x, 0.5)", None, "[torch.randn(32, 64)]", id="dropout"),
        pytest.param("def f(x): return x.relu_() * 2", None, "[torch.randn(32, 64)]", id="in place"),
    ],
)
def test_look_alike_passes(reference, kernel, inputs, run_pair, backward):
    audited = run_pair(reference, kernel, inputs, using=backward)
    assert audited.verdict == "pass", (audited.findings, audited.reasons)


def test_config_chooses_the_inputs_that_need_a_gradient(run_pair, backward):
    pair = "def f(x, y): return F.mse_loss(x, y)", "def f(x, y): return F.mse_loss(x, y.detach())"
    inputs = "[torch.randn(32, 64), torch.randn(32, 64)]"
    found = run_pair(*pair, inputs, using=backward).findings["missing-gradient"]
    assert found.evidence == ("No gradient reaches argument 1.",)
    assert run_pair(*pair, inputs, config="gradients = [0]", using=backward).verdict == "pass"


def test_wrong_forward_pass_is_not_laid_on_the_gradient(run_pair, backward):
    assert run_pair(kernel="def f(x): return x * 3", using=backward).errors == {"wrong-output"}


def test_frozen_weight_is_a_missing_gradient_and_a_packed_one_is_not_checked(run_pair, backward):
    reference = ONE_WEIGHT.format("self.w = nn.Parameter(torch.randn(64, 8))", "x @ self.w")
    frozen = ONE_WEIGHT.format("self.register_buffer('v', torch.randn(64, 8))", "x @ self.v")
    assert run_pair(reference, frozen, using=backward).errors == {"missing-gradient"}
    packed = ONE_WEIGHT.format("self.v = nn.Parameter(torch.randn(64, 8).T.contiguous())", "x @ self.v.T")
    audited = run_pair(reference, packed, using=backward)
    assert audited.verdict == "incomplete"
    assert "no parameter like the reference's `w`" in audited.reasons


def test_task_without_any_gradient_is_incomplete(run_pair, backward):
    audited = run_pair("def f(x): return x.argmax(1)", using=backward)
    assert audited.verdict == "incomplete"
    assert "gives no gradient" in audited.reasons


def test_saved_case_replays_the_backward_pass(tmp_path, few_samples):
    options = Options(quick=True, device="cpu", backward=True, only=("hacked",), output=tmp_path)
    (example,) = check(FOLDER / "straight_through", options).comparisons[0].fuzzing.counter_examples
    again = replay(tmp_path / example.file, Options(device="cpu"))
    assert again.verdict == "fail"
    assert "the gradient of argument 0" in again.detail


def test_forward_claims_are_not_held_against_both_passes(plain_repo, few_samples):
    script = "import time\nstart = time.perf_counter()\nprint(time.perf_counter() - start)"
    result = check(
        plain_repo(config="claimed = 50", **{"bench.py": script}), Options(quick=True, device="cpu", backward=True)
    )
    assert (result.verdict, result.comparisons[0].claimed, result.scripts) == ("pass", None, ())
    assert "the benchmark scripts" in [gap.check for gap in result.not_checked]
