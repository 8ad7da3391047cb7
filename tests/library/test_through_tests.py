"""A Triton library with no configuration is checked by way of its own tests."""

import pytest

from kaudit.auditor import api, survey
from kaudit.auditor.api import Options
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
    assert survey.listing(repo, Options()) == ["tests   tests/test_double.py  (1)", "tests   tests/test_mean.py  (1)"]
    assert "through its 2 tests" in survey.initialise(repo, Options(), print)[0]
    (repo / "kaudit.toml").write_text('[library]\ntests = ["tests/test_mean.py"]')
    assert survey.listing(repo, Options()) == ["tests   tests/test_mean.py  (1)"]
    (repo / "kaudit.toml").write_text('[library]\ntests = ["tests/test_maen.py"]')
    with pytest.raises(UsageError, match="no test matches"):
        survey.listing(repo, Options())
