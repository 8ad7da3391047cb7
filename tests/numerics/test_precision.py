import pytest
import torch

from kaudit.auditor.numerics import precision
from kaudit.auditor.numerics.distribution import distribution_miss


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("narrow", [torch.float16, torch.bfloat16])
def test_scrambling_never_changes_how_a_value_rounds(narrow):
    first = torch.randn(100_000)
    second = first.clone()
    for tensor in (first, second):
        precision.scramble_low_bits(tensor, 10, torch.default_generator)
    assert (first != second).float().mean() > 0.99
    assert torch.equal(first.to(narrow), second.to(narrow))


def test_unused_bits():
    values = torch.randn(10_000)
    assert [precision.unused_bits(each.float()) for each in (values, values.half(), values.bfloat16())] == [0, 13, 16]


def test_significant_bits_are_capped_by_the_dtype():
    assert precision.significant_bits(0.0, torch.float32) == 24
    assert precision.significant_bits(2**-11, torch.float32) == 11
    assert precision.significant_bits(0.5, torch.int64) is None


@pytest.mark.parametrize(("rate", "same"), [(0.3, True), (0.0, False), (0.6, False)])
def test_dropout_is_compared_by_distribution(rate, same):
    values = torch.randn(20_000)
    got, first, second = (torch.nn.functional.dropout(values, p) for p in (rate, 0.3, 0.3))
    assert (distribution_miss([got], [first], [second], 1e-3) is None) == same
