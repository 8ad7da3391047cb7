"""Whether a kernel's intermediate values count as found among torch's."""

import numpy
import pytest
import torch

from kaudit.auditor.worker.library.departures import Departures, _Statement


def occurs(values, *reference):
    departures = Departures("")
    departures.keep(reference)
    return departures._occurs(_Statement(samples={1: values.abs().tolist()}))


@pytest.fixture
def normal():
    return torch.randn(1 << 20, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(("slope", "is_right"), [(1.0, True), (1.3, False)])
def test_saturated_values_are_not_found_by_chance(normal, slope, is_right):
    lanes = (slope * 3 * normal[:2048]).tanh()
    assert occurs(lanes[lanes.abs() < 1], (3 * normal).tanh()) is is_right


def test_lone_value_counts_only_in_a_small_tensor(normal):
    rows = normal[: 40 * 1023].view(40, 1023)
    wrong = torch.tensor(numpy.linspace(0.5, 1.5, 100, dtype=numpy.float32))
    assert not any(occurs(each[None], *rows) for each in wrong)
    assert occurs(rows[0].var()[None] * (1 + 1e-6), *rows, rows[0].var()[None])
