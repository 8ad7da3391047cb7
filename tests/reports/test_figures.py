import pytest

from kaudit.reports import figures


@pytest.mark.parametrize(("value", "text"), [(1.044, "1.04x"), (0.0042, "0.0042x"), (1234.5, "1234x")])
def test_ratio(value: float, text: str) -> None:
    assert figures.ratio(value) == text


@pytest.mark.parametrize(
    ("seconds", "text"), [(0, "0 ns"), (37.26e-6, "37.3 µs"), (999.7e-6, "1 ms"), (31.2, "31.2 s"), (4000, "4000 s")]
)
def test_duration(seconds: float, text: str) -> None:
    assert figures.duration(seconds) == text


def test_sizes_are_binary_and_rates_decimal() -> None:
    assert figures.size(50 * 2**20) == "50 MiB"
    assert figures.metric(2.9e12, "B/s") == "2.9 TB/s"
