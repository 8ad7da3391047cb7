import math

import pytest
import torch
from hypothesis import given, settings, strategies

from kaudit.auditor.config.schema import Tolerance
from kaudit.auditor.numerics.margin import Margin

NAN, INF = math.nan, math.inf


def normal(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


@settings(derandomize=True, database=None, max_examples=30, deadline=None)
@given(strategies.integers(-20, 20), strategies.integers(0, 999))
def test_default_margin_does_not_depend_on_scale(exponent, position):
    reference = normal(1000) * 10.0**exponent
    wrong = reference.clone()
    wrong[position] += 10.0**exponent
    assert Margin().check([reference * (1 + 1e-5)], [reference]) is None
    assert f"at [{position}]" in Margin().check([wrong], [reference]).detail


@pytest.mark.parametrize(
    ("got", "right"),
    [([1.00001, -INF, NAN], True), ([1, INF, NAN], False), ([1, -INF, 0], False), ([NAN, -INF, NAN], False)],
)
def test_non_finite_values_count_by_position_and_sign(got, right):
    assert (Margin().check([torch.tensor(got)], [torch.tensor([1, -INF, NAN])]) is None) == right


@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2, torch.complex64]
)
def test_one_rounding_passes_and_zeros_do_not(dtype):
    values = normal(500)
    reference = values.to(dtype)
    assert Margin().check([(values * (1 + torch.finfo(dtype).eps / 2)).to(dtype)], [reference]) is None
    assert Margin().check([torch.zeros_like(reference)], [reference])


@pytest.mark.parametrize("values", [[True, False], [3, 4], [2**60, 2**60 + 1]])
def test_integers_must_be_equal(values):
    reference = torch.tensor(values)
    assert Margin().check([reference.clone()], [reference]) is None
    assert Margin().check([reference.flip(0)], [reference])


def test_kernel_that_is_more_accurate_than_the_reference_passes():
    oracle = normal(100).double()
    reference, margin = (oracle + 0.05).float(), Margin(Tolerance(atol=1e-4))
    assert margin.check([oracle.float()], [reference])
    assert margin.check([oracle.float()], [reference], [oracle]) is None


def test_share_of_rows():
    reference = normal(100, 8)
    got = reference.clone()
    got[7] *= 1.01
    assert Margin(Tolerance(relative_l2=1e-4, share=0.99)).check([got], [reference]) is None
    got[8] *= 1.01
    assert "2 of 100 rows" in Margin(Tolerance(relative_l2=1e-4, share=0.99)).check([got], [reference]).detail
    assert Margin(Tolerance(relative_l2=1e-4, share=0.98, per="element")).check([got], [reference]) is None


def test_bitwise_tells_the_zeros_apart():
    assert Margin(Tolerance(bitwise=True)).check([torch.tensor([0.0])], [torch.tensor([-0.0])])


def test_zeros_fail_even_when_the_tolerance_exceeds_the_output():
    reference = normal(100) * 1e-6
    assert "exceeds the output" in Margin(Tolerance(atol=1e-2)).check([reference * 0], [reference]).detail


def test_layouts_tolerance_binds_only_the_declared_inputs():
    reference, margin = normal(100), Margin(demanded=Tolerance(atol=1e-4, rtol=1e-4))
    assert margin.check([reference + 8e-4], [reference])
    assert margin.check([reference + 8e-4], [reference], declared=False) is None


@pytest.mark.parametrize("got", [[], [torch.zeros(3, 1)], [torch.zeros(3).double()]])
def test_count_shape_and_dtype_must_match(got):
    assert Margin().check(got, [torch.zeros(3)]).excess == INF
