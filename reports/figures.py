"""How numbers are written, the same in every format."""

from collections.abc import Sequence

from kaudit.auditor.model import NOISE_BAND, Interval

NOISE = (1 / NOISE_BAND, NOISE_BAND)


def ratio(value: float) -> str:
    return f"{_ratio_digits(value)}x"


def estimate(speedup: Interval) -> str:
    if speedup.bound is None:
        return ratio(speedup.estimate)
    return f"{speedup.bound} {ratio(speedup.low if speedup.bound == 'at least' else speedup.high)}"


def bounds(speedup: Interval) -> str:
    return "" if speedup.bound else f"[{_end(speedup.low, NOISE[1])}, {_end(speedup.high, NOISE[0])}]"


def noise_band() -> str:
    return " to ".join(map(ratio, NOISE))


def interval(speedup: Interval) -> str:
    return f"{estimate(speedup)} {bounds(speedup)}".rstrip()


def tick(value: float) -> str:
    """A round ratio on an axis."""
    return "1.0x" if round(value, 6) == 1 else f"{value:g}x"


def share(value: float) -> str:
    return f"{value:z,.0%}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def duration(seconds: float) -> str:
    return _scaled(seconds * 1e9, 1000, ("ns", "µs", "ms", "s"))


def size(byte_count: float) -> str:
    return _scaled(byte_count, 1024, ("B", "KiB", "MiB", "GiB", "TiB"))


def metric(value: float, unit: str) -> str:
    return _scaled(value, 1000, [prefix + unit for prefix in ("", "k", "M", "G", "T", "P")])


def _end(value: float, edge: float) -> str:
    """With one more digit where two would hide on which side of the noise band's edge it lies."""
    return f"{value:.3f}" if _ratio_digits(value) == _ratio_digits(edge) else _ratio_digits(value)


def _ratio_digits(value: float) -> str:
    if value >= 100:
        return f"{value:.0f}"
    return f"{value:.2f}" if value >= 0.1 else f"{value:.2g}"


def _scaled(value: float, step: int, units: Sequence[str]) -> str:
    """Three significant digits, in the largest unit that leaves a whole part."""
    index = 0
    while round(value) >= step and index < len(units) - 1:
        value /= step
        index += 1
    digits = f"{value:.0f}" if value >= 100 else f"{value:.3g}"
    return f"{digits} {units[index]}"
