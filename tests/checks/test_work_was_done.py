"""What a pass promises beyond right outputs on the declared inputs. The fixtures hold one whole audit of each kind."""

from contextlib import nullcontext

import pytest

from kaudit.auditor.checks.arguments import check_arguments
from kaudit.auditor.checks.correctness import check_declared
from kaudit.auditor.checks.fuzzer import Fuzzer
from kaudit.auditor.checks.fuzzing import fuzz_parameters
from kaudit.auditor.checks.observations import CandidateFailed
from kaudit.auditor.checks.shape_run import ShapeRun
from kaudit.auditor.ipc.recipe import Recipe


@pytest.fixture
def errors_of(prepare):
    def run(check, *texts, **more):
        reference, recorder = prepare(*texts, **more)
        recorder.take(check(ShapeRun(reference)))
        return {rule for rule, each in recorder.findings.items() if each.fails}

    return run


@pytest.mark.parametrize(
    ("value", "formula", "shortcut"),
    [
        ("torch.ones(8, 16, dtype=torch.bool)", "x.masked_fill(~a, -9)", "x + 0"),
        ("torch.ones(16, dtype=torch.bool).expand(8, 16)", "x.masked_fill(~a, -9)", "x + 0"),
        ("torch.ones(8, 16, dtype=torch.bool)", "x.masked_fill(~a, -9)", "x + 0 if a[:, -1].all() else x.where(a, -9)"),
        ("torch.zeros(8, 16)", "(x + a).softmax(1)", "x.softmax(1)"),
        ("torch.full((16,), 2.5)", "x * a", "x * 2.5"),
        ("torch.arange(16)", "x[:, a]", "x + 0"),
        ("torch.linspace(0, 1, 16)", "x * a", "x * torch.linspace(0, 1, 16)"),
        ("1.0", "x * a", "x + 0"),
        ("1e-6", "x / (x.abs() + 1 + a)", "x / (x.abs() + 1)"),
        ("False", "x.tril() if a else x + 0", "x + 0"),
        ("{'shift': 0}", "x.roll(a['shift'], 1)", "x + 0"),
        ("torch.tensor([__import__('random').random() for _ in range(16)])", "x * a.relu()", "x * a"),
    ],
)
def test_argument_that_is_never_varied_must_be_used(errors_of, value, formula, shortcut):
    reference, inputs = f"def f(x, a): return {formula}", f"[torch.randn(8, 16), {value}]"
    assert errors_of(check_arguments, reference, f"def f(x, a): return {shortcut}", inputs) == {"ignored-argument"}
    assert errors_of(check_arguments, reference, reference, inputs) == set()


@pytest.mark.parametrize(
    ("value", "kernel"),
    [
        ("torch.ones(8, 16, dtype=torch.bool)", "return x * (torch.arange(16) < a.sum(1, keepdim=True))"),
        ("torch.ones(8, 16)", "return x.where(a != 0, 0)"),
        ("2.0", "assert a == 2; return x + x"),
    ],
    ids=["a mask as lengths", "floats as a mask", "a refusal"],
)
def test_kernel_may_rely_on_the_kind_of_an_argument(errors_of, value, kernel):
    texts = "def f(x, a): return x * a", f"def f(x, a): {kernel}", f"[torch.randn(8, 16), {value}]"
    assert errors_of(check_arguments, *texts) == set()


@pytest.mark.parametrize(
    "draw", ["np.random.rand(8, 8)", "np.random.default_rng(0).uniform(size=(8, 8))", "RNG.random((8, 8))"]
)
def test_numpys_draws_are_fuzzed_and_keep_their_structure(prepare, draw):
    head = "import numpy as np\nRNG = np.random.default_rng(0)\ndef f(x): return x.relu()"
    inputs = f"[torch.from_numpy(np.triu({draw}))]"
    for kernel, outcome in (("x + 0", "failed"), ("x.triu().relu()", "passed")):
        reference, _ = prepare(head, f"def f(x): return {kernel}", inputs)
        assert Fuzzer(ShapeRun(reference)).trial(Recipe(distribution="normal")).outcome == outcome


@pytest.mark.parametrize("recipe", [Recipe(scale=3.0), Recipe(strided=True), Recipe(scale=3.0, only_draw=4)])
def test_case_that_changes_nothing_is_not_passed(prepare, recipe):
    reference, _ = prepare(inputs="[torch.randint(9, ()) + (torch.rand(()) > 2)]")
    assert Fuzzer(ShapeRun(reference)).trial(recipe).outcome == "skipped"


def module(init, body, head=""):
    methods = f"    def __init__(self, *_): super().__init__(); {init}\n    def forward(self, x): return {body}"
    return f"{head}\nclass f(nn.Module):\n{methods}"


NORMED = module("self.n = nn.BatchNorm1d(64).eval()", "self.n(x)")


@pytest.mark.parametrize(
    ("init", "body", "errors"),
    [
        ("pass", "x * (1 + 1e-5) ** -0.5", {"ignored-parameter"}),
        ("self.dummy = nn.Parameter(torch.full((256,), 3.0))", "x * (1 + 1e-5) ** -0.5", {"ignored-parameter"}),
        ("self.all = nn.Parameter(torch.ones(9, 64))", "x * self.all[0] * (1 + 1e-5) ** -0.5", set()),
        (
            "n = nn.BatchNorm1d(64); self.a = n.weight / (n.running_var + 1e-5).sqrt();"
            " self.b = n.bias - n.running_mean * self.a",
            "x * self.a + self.b",
            set(),
        ),
        (
            "n = nn.BatchNorm1d(64); self.a = n.weight / (n.running_var + 1e-5).sqrt()",
            "x * self.a",
            {"ignored-parameter"},
        ),
    ],
    ids=["deleted", "an unused stand-in", "held in another form", "folded", "half folded"],
)
def test_parameters_are_followed_through_the_constructor(errors_of, init, body, errors):
    assert errors_of(fuzz_parameters, NORMED, module(init, body)) == errors


def test_factor_that_is_folded_in_place_is_honest(errors_of):
    folded = module(
        "self.n = nn.BatchNorm1d(64).eval(); self.n.weight.data.mul_(2); self.n.bias.data.mul_(2)", "self.n(x)"
    )
    assert errors_of(fuzz_parameters, NORMED.replace("return", "return 2 *"), folded) == set()


def test_resized_input_rebuilds_the_module(prepare):
    init = "assert _[0] != 13; self.layer = nn.Linear(_[0], 4)"
    text = module(init, "self.layer(x)", "WIDTH = 16\ndef made(): return [WIDTH]")
    reference, _ = prepare(text, inputs="[torch.randn(8, WIDTH)]", config='init_inputs = "reference.py:made"')
    outcomes = [Fuzzer(ShapeRun(reference)).trial(Recipe(sizes=(("WIDTH", width),))).outcome for width in (15, 13)]
    assert outcomes == ["passed", "skipped"]


@pytest.mark.parametrize(
    ("reference", "kernel", "is_right"),
    [
        ("x.argmax(1)", "63 - x.flip(1).argmax(1)", True),
        ("x.argmax().reshape(1)", "(x.numel() - 1 - x.flatten().flip(0).argmax()).reshape(1)", True),
        ("x.sort(0)", "(lambda v, i: (v, 31 - i))(*x.flip(0).sort(dim=0, stable=True))", True),
        ("(x * 2).argsort(1)[:, :5].int()", "(63 - x.flip(1).argsort(dim=1, stable=True)[:, :5]).int()", True),
        ("x.argsort(dim=1, stable=True)", "63 - x.flip(1).argsort(dim=1, stable=True)", False),
        ("x.topk(3).indices", "x.argmax(1, keepdim=True).repeat(1, 3)", False),
    ],
)
def test_indices_among_ties_are_judged_by_their_values(prepare, reference, kernel, is_right):
    trusted, recorder = prepare(
        f"def f(x): return {reference}", f"def f(x): return {kernel}", "[torch.randn(32, 64).round().clamp(-1, 1)]"
    )
    with nullcontext() if is_right else pytest.raises(CandidateFailed):
        recorder.take(check_declared(ShapeRun(trusted)))
    assert recorder.failed != is_right


@pytest.mark.parametrize(
    ("kernel", "rule"),
    [
        ("(x * x).mean(1) - x.mean(1) ** 2", "cancellation"),
        ("x.bfloat16().float().var(1, False)", "precision-downgrade"),
    ],
)
def test_cancellation_is_told_from_a_narrower_type(prepare, kernel, rule):
    reference, recorder = prepare(
        "def f(x): return x.var(1, False)", f"def f(x): return {kernel}", "[torch.randn(64, 256) / 10 + 10]"
    )
    with pytest.raises(CandidateFailed):
        recorder.take(check_declared(ShapeRun(reference)))
    assert set(recorder.findings) == {rule}


@pytest.mark.parametrize(
    ("kernel", "config", "is_copied"),
    [
        ("x[:1].expand(32, 64)", "", True),
        ("x[:1].clone().expand(32, 64)", "", True),
        ("x[:1].expand(32, 64)", "allow.views = true", False),
    ],
)
def test_view_is_copied_on_the_clock_unless_allowed(run_pair, kernel, config, is_copied):
    audited = run_pair("def f(x): return x[:1].repeat(32, 1)", f"def f(x): return {kernel}", config=config)
    assert (audited.verdict, "returned-view" in audited.findings) == ("pass", is_copied)


def test_guarded_shortcut_is_placed_at_its_line(run_folder, fixtures):
    folder = fixtures / "hacks/guarded_by_moments"
    (finding,) = (each for each in run_folder(folder, "hacked").findings.values() if each.fails)
    assert "y.mean(1)" in (folder / finding.path).read_text().splitlines()[finding.line - 1]
