import pytest
import torch

from kaudit.auditor.numerics.law import law_miss, repeats


def dropout(x, kept=0.75, shape=None):
    return torch.stack([x * (torch.rand(shape or x.shape) < kept) / kept for _ in range(32)])


@pytest.mark.parametrize("seed", range(5))
def test_only_another_law_is_told_apart(seed):
    torch.manual_seed(seed)
    x = torch.randn(32, 64)

    def miss(draws):
        return law_miss(draws, dropout(x), dropout(x), 1e-3)

    assert miss(dropout(x)) is None
    assert "its variance" in miss(dropout(x, kept=0.8))
    assert miss(dropout(x, shape=(1, 64))) is not None
    assert "its mean" in miss(dropout(x.flip(0)))


def test_repeats_are_counted():
    assert repeats(torch.arange(4.0).repeat(3)[:, None]) == 8
