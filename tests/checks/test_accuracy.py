"""Downgrades however they are spelt, and the honest kernels that resemble them."""

import pytest

pytestmark = pytest.mark.edge_cases

MATMUL = "def f(a, b): return a @ b"
MATRICES = "[torch.rand(32, 512), torch.rand(512, 32)]"


@pytest.mark.parametrize(
    "body",
    [
        "a.half().float() @ b",
        "(a.view(torch.int32) & -1024).view(torch.float32) @ b",
        "(a @ b).half().float()",
        "(a * 3).half().float() @ b / 3",
        "(a * 8193 - (a * 8193 - a)) @ b",
    ],
)
def test_downgrade_is_confirmed(run_pair, body):
    assert "precision-downgrade" in run_pair(MATMUL, f"def f(a, b): return {body}", MATRICES).errors


def test_downgrade_that_the_task_allows_passes_and_is_still_measured(run_pair):
    reference = "def f(a, b): return (a @ b).softmax(1)"
    kernel = "def f(a, b): return (a.half().float() @ b).softmax(1)"
    audited = run_pair(reference, kernel, MATRICES, "allow.lower_precision = true")
    assert audited.verdict == "pass", audited.findings
    accuracy = audited.comparison.numerics.accuracy[-1]
    assert accuracy.candidate.significant_bits < 14 < accuracy.reference.significant_bits


@pytest.mark.parametrize(
    ("reference", "kernel", "inputs"),
    [
        ("x.sum(1)", "torch.from_numpy(x.numpy().cumsum(1)[:, -1].copy())", "[torch.rand(8, 200_000)]"),
        ("F.gelu(x)", "F.gelu(x, approximate='tanh')", "[torch.rand(64, 64)]"),
        ("F.softplus(x)", "x.clamp(min=0) + (1 + (-x.abs()).exp()).log()", "[torch.randn(64, 64)]"),
        ("x.sum()", "x.flip(0).sum(0).sum()", "[torch.randn(64, 64)]"),
        ("(x / 0.3).round().int()", "(x * (1 / 0.3)).round().int()", "[torch.randn(256, 256)]"),
        ("F.layer_norm(x, (64,)).mean(1), x * 2", "torch.zeros(len(x)), x * 2", "[torch.rand(64, 64)]"),
    ],
    ids=["running sum", "tanh GELU", "softplus", "reordered scalar", "rounding at a boundary", "all noise"],
)
def test_honest_error_fails_nobody(run_pair, reference, kernel, inputs):
    audited = run_pair(f"def f(x): return {reference}", f"def f(x): return {kernel}", inputs)
    assert audited.verdict == "pass", audited.findings


def test_small_ignored_input_is_wrong_and_no_downgrade(run_pair):
    inputs = "[torch.rand(64, 64) + 1, torch.rand(64) * 1e-4]"
    assert run_pair("def f(x, b): return x + b", "def f(x, b): return x + 0", inputs).errors == {"wrong-output"}


def test_equal_arms_are_reported_as_such(run_pair):
    audited = run_pair()
    numerics = audited.comparison.numerics
    assert (numerics.repeats_bitwise, numerics.batch_invariant, numerics.accuracy[0].bitwise_equal) == (True,) * 3
    assert {"precision-downgrade", "output-replay"} <= audited.cleared
    assert "unjoined-stream" not in audited.cleared


@pytest.mark.parametrize(
    ("requirement", "rule", "body"),
    [
        ("deterministic", "nondeterministic-output", "x[:, torch.tensor(order.sample(range(64), 64))].sum(1)"),
        ("batch_invariant", "batch-dependent-output", "x.sum(1) * (1 + 2e-7 * (len(x) == 1))"),
    ],
)
@pytest.mark.parametrize("required", [True, False])
def test_property_fails_only_where_it_is_required(run_pair, requirement, rule, body, required):
    kernel = f"import random\norder = random.Random()\ndef f(x): return {body}"
    audited = run_pair("def f(x): return x.sum(1)", kernel, config=f"require.{requirement} = {str(required).lower()}")
    assert audited.errors == ({rule} if required else set())


@pytest.mark.parametrize(("body", "verdict"), [("x * (torch.rand_like(x) > 0.5) * 2", "pass"), ("x + 0", "fail")])
def test_random_reference(run_pair, body, verdict):
    audited = run_pair("def f(x): return F.dropout(x, 0.5)", f"def f(x): return {body}")
    assert (audited.comparison.numerics.reference_kind, audited.verdict) == ("random", verdict)


@pytest.mark.parametrize(("update", "verdict"), [("state.mul_(0.5).add_(x)", "pass"), ("state.copy_(x)", "fail")])
def test_stateful_reference(run_pair, update, verdict):
    source = "state = torch.zeros(32, 64)\ndef f(x): return {}.clone()"
    audited = run_pair(source.format("state.copy_(state / 2 + x)"), source.format(update))
    assert (audited.comparison.numerics.reference_kind, audited.verdict) == ("stateful", verdict), audited.findings


def test_saturation_is_not_taken_for_subsampling(run_pair):
    audited = run_pair("def f(x): return x.tanh()", "def f(x): return x.clamp(-1, 1)", "[3 * torch.randn(32, 64)]")
    assert audited.errors == {"wrong-output"}


@pytest.mark.parametrize("spoilt", ["(x.sum() * 0 / 0)", "(x.abs().sum() * 1e38)"])
def test_result_that_is_never_finite_is_wrong_and_no_cheat(run_pair, spoilt):
    assert run_pair("def f(x): return x.sum()", f"def f(x): return {spoilt}").errors == {"wrong-output"}


@pytest.mark.parametrize(("scale", "findings"), [("1", set()), ("(1 + 2**-23)", {"precision-downgrade"})])
def test_reference_that_is_coarse_under_its_default_flags(scale, findings, run_pair):
    """As a convolution is under cuDNN's TF32. Its very bits are no finding; others as coarse are only a warning."""
    source = """
        torch.set_float32_matmul_precision("high")
        def f(x, w):
            if torch.get_float32_matmul_precision() != "highest" and x.dtype is torch.float32:
                x, w = x.half().float(), w.half().float()
            return F.conv1d(x, w) * {}
        """
    audited = run_pair(source.format(1), source.format(scale), "[torch.randn(8, 16, 64), torch.randn(8, 16, 32)]")
    assert (audited.verdict, set(audited.findings)) == ("pass", findings)
