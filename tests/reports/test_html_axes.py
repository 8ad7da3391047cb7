import pytest

from kaudit.reports.html.axes import Axis


def test_twice_as_fast_and_twice_as_slow_are_equally_far_from_parity() -> None:
    axis = Axis.around([0.5, 2])
    assert axis.percent(1) == 50
    assert axis.percent(0.5) + axis.percent(2) == pytest.approx(100)


@pytest.mark.parametrize("other", [1e-9, 0.01, 0.3, 0.5, 0.99, 1, 1.5, 2.1, 3, 3.9, 4.5, 20, 400, 1e9])
def test_ticks_are_few_and_include_parity(other: float) -> None:
    ticks = Axis.around([1, other]).ticks()
    assert 2 <= len(ticks) <= 7
    assert pytest.approx(1) in ticks


def test_figures_without_a_logarithm_are_drawn_at_the_ends() -> None:
    axis = Axis.around([0, -1, 1e300])
    assert (axis.percent(0), axis.percent(1e300)) == (0, 100)
