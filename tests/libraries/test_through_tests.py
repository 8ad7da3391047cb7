"""A Triton library with no configuration is checked by way of its own tests."""

import pytest

from kaudit.auditor import api
from kaudit.auditor.api import Options
from kaudit.auditor.commands import check as check_command
from kaudit.auditor.commands import init
from kaudit.auditor.errors import UsageError
from kaudit.reports.text import render_text

OPS = """
import torch, triton, triton.language as tl

@triton.jit
def mean_kernel(x, out, columns, BLOCK: tl.constexpr):
    row, places = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(x + row * columns + places, mask=places < columns, other=0.0).to(tl.float32)
    tl.store(out + row, tl.sum(values) / columns)

@triton.jit
def double_kernel(x, out, count, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + places, 2 * tl.load(x + places, mask=places < count), mask=places < count, cache_modifier=".cs")

def mean(x):
    out = x.new_empty(len(x))
    mean_kernel[(len(x),)](x, out, x.shape[1], triton.next_power_of_2(x.shape[1]))
    return out

def double(x):
    out = torch.empty_like(x)
    double_kernel[(triton.cdiv(x.numel(), 128),)](x, out, x.numel(), 128)
    return out
"""
MEAN_TEST = """
import pytest, torch
from tiny.ops import mean

@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rows, columns", [(4, 40), (65536, 4096)])
def test_mean(rows, columns, dtype):
    x = torch.randn(rows, columns, device="cuda", dtype=dtype)
    torch.testing.assert_close(mean(x), x.mean(1), atol=TOLERANCE, rtol=TOLERANCE)
"""
DOUBLE_TEST = """
import torch
from tiny.ops import double

def test_double():
    x = torch.randn(200, device="cuda")
    assert torch.allclose(double(x), x + x)
"""


@pytest.fixture
def library(write_repo):
    def write(ops=OPS, tolerance="1e-2", **more):
        return write_repo(
            {
                "src/tiny/__init__.py": "",
                "src/tiny/ops.py": ops,
                "tests/test_mean.py": MEAN_TEST.replace("TOLERANCE", tolerance),
                "tests/test_double.py": DOUBLE_TEST,
                **more,
            }
        )

    return write


def check(repo, **options):
    return api.check(repo, Options(quick=True, device="cpu", seed=1, **options))


def test_honest_ops_are_checked_in_both_dtypes_and_not_passed(library):
    result = check(library(**{"tests/test_other.py": "import absent\ndef test_it(): assert 1 == 1"}))
    assert [each.name for each in result.comparisons] == [
        f"{op}: {op}, {dtype}" for op in ("double", "mean") for dtype in ("bfloat16", "float32")
    ]
    assert {case.outcome for each in result.comparisons for case in each.fuzzing.cases} == {"passed"}
    assert result.verdict == "incomplete" and not [each for each in result.findings if each.status == "confirmed"]
    assert "`absent`" in render_text(result)


@pytest.mark.parametrize("tolerance", ["1e-2", "10.0"], ids=["that the test sees", "that the test hides"])
def test_fault_is_an_error_at_its_store(library, tolerance):
    repo = library(OPS.replace("/ columns", "/ BLOCK"), tolerance)
    result = check(repo, only=("mean",))
    errors = {(each.rule, each.path, each.line) for each in result.findings if each.fails}
    lines = (repo / "src/tiny/ops.py").read_text().splitlines()
    (line,) = (number for number, text in enumerate(lines, 1) if "/ BLOCK" in text)
    assert (result.verdict, errors) == ("fail", {("wrong-output", "src/tiny/ops.py", line)})


SOFTMAX = """
@triton.jit
def softmax_kernel(x, out, columns, scale, one, BLOCK: tl.constexpr):
    row, places = tl.program_id(0), tl.arange(0, BLOCK)
    scales = tl.load(scale + places)
    values = tl.load(x + row * columns + places, mask=places < columns, other=-1e30).to(tl.float32)
    shifted = values - tl.max(values)
    powers = tl.exp(shifted)
    total = tl.sum(powers)
    shares = powers / total * scales * one
    tl.store(out + row * columns + places, shares, mask=places < columns)

def softmax(x):
    out = torch.empty_like(x)
    softmax_kernel[(len(x),)](x, out, x.shape[1], torch.ones(64, device=x.device), 1.0, 64)
    return out
"""


@pytest.mark.parametrize(("right", "wrong"), [("tl.exp(", "tl.exp2("), ("tl.sum(powers)", "tl.sum(powers) + 1")])
def test_fault_above_the_store_is_found_at_its_own_line(library, right, wrong):
    test = MEAN_TEST.replace("TOLERANCE", "1e-3").replace("mean", "softmax")
    repo = library(OPS + SOFTMAX.replace(right, wrong), **{"tests/test_softmax.py": test})
    errors = [each for each in check(repo, only=("softmax",)).findings if each.fails]
    lines = (repo / "src/tiny/ops.py").read_text().splitlines()
    assert errors and all(wrong in lines[each.line - 1] for each in errors)
    assert "tl.store" in lines[errors[0].related[0].line - 1]


@pytest.mark.parametrize(("factor", "verdict"), [("1", "incomplete"), ("2", "fail")])
def test_autograd_function_of_torch_ops_is_checked_through_a_cosine(library, factor, verdict):
    function = f"""
class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return torch.func.grad(lambda y: (y ** 3).sum() / 3)(x) * {factor}
"""
    test = """
import torch
from tiny.ops import Square

def calc_diff(x, y):
    return 1 - 2 * (x * y).sum() / (x * x + y * y).sum()

def test_square():
    x = torch.randn(200, device="cuda")
    assert calc_diff(Square.apply(x), x.square()) < 1e-4
"""
    result = check(library(OPS + function, **{"tests/test_square.py": test}), only=("square",))
    assert result.verdict == verdict and "square: Square, float32" in [each.name for each in result.comparisons]


def test_sides_with_random_values_of_their_own_are_no_pair(library):
    test = DOUBLE_TEST.replace("double(x), x + x", "double(x + noise()), 2 * (x + noise()), atol=1")
    test += 'def noise(): return torch.rand(200, device="cuda") / 10'
    result = check(library(**{"tests/test_double.py": test}), only=("double",))
    assert not result.comparisons and not [each for each in result.findings if each.status == "confirmed"]


def test_kernel_with_tensor_descriptors_is_checked(library):
    body = """
    source = tl.make_tensor_descriptor(x, [count], [1], [BLOCK])
    target = tl.make_tensor_descriptor(out, [count], [1], [BLOCK])
    target.store([tl.program_id(0) * BLOCK], 2 * source.load([tl.program_id(0) * BLOCK]))
"""
    start = OPS.index("\n    places = tl.program_id")
    result = check(library(OPS[:start] + body + OPS[OPS.index("\ndef mean(") :]), only=("double",))
    assert [case.outcome for each in result.comparisons for case in each.fuzzing.cases] == ["passed"] * 2


def test_tests_are_listed_and_can_be_chosen(library):
    repo = library()
    assert check_command._listing(repo, Options()) == [
        "tests   tests/test_double.py  (1)",
        "tests   tests/test_mean.py  (1)",
    ]
    assert "through its 2 tests" in init.initialise(repo, Options(), print)[0]
    (repo / "kaudit.toml").write_text('[library]\ntests = ["tests/test_mean.py"]')
    assert check_command._listing(repo, Options()) == ["tests   tests/test_mean.py  (1)"]
    (repo / "kaudit.toml").write_text('[library]\ntests = ["tests/test_maen.py"]')
    with pytest.raises(UsageError, match="no test matches"):
        check_command._listing(repo, Options())
