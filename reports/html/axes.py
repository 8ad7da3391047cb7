"""Logarithmic axes, on which twice as fast and twice as slow are the same distance."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

_MOST_TICKS = 6
_MOST_SIZE_TICKS = 5
# The model admits zero and negative figures, which have no logarithm. They are drawn at the axis's end.
_SMALLEST, _LARGEST = 1e-15, 1e18


@dataclass(frozen=True)
class Axis:
    low: float
    high: float

    @classmethod
    def around(cls, values: Iterable[float]) -> "Axis":
        """Holds every value with a margin, and is never so narrow that noise looks like an effect."""
        drawable = [value for value in values if _SMALLEST < value < _LARGEST] or [1.0]
        low, high = min(drawable), max(drawable)
        margin = max((high / low) ** 0.08, 1.1)
        return cls(low / margin, high * margin)

    def percent(self, value: float) -> float:
        clamped = min(max(value, self.low), self.high)
        return round(100 * math.log(clamped / self.low) / math.log(self.high / self.low), 2)

    def from_top(self, value: float) -> float:
        """The position on an upright axis."""
        return round(100 - self.percent(value), 1)

    def holds(self, value: float) -> bool:
        return self.low <= value <= self.high

    def ticks(self) -> list[float]:
        """A few round values. They include 1 when the axis holds it."""
        if self.high / self.low < 2.5:
            return self._even_ticks()
        exponents = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)) + 1)
        for leading_digits in ((1, 1.5, 2, 3, 5, 7), (1, 2, 5), (1, 3)):
            ticks = self._within(digit * 10.0**exponent for exponent in exponents for digit in leading_digits)
            if len(ticks) <= _MOST_TICKS:
                return ticks
        stride = math.ceil((len(exponents) - 2) / _MOST_TICKS)
        return self._within(10.0**exponent for exponent in exponents if exponent % stride == 0)

    def binary_ticks(self) -> list[float]:
        """A few powers of two, for sizes in bytes."""
        exponents = range(math.ceil(math.log2(self.low)), math.floor(math.log2(self.high)) + 1)
        stride = math.ceil(len(exponents) / _MOST_SIZE_TICKS)
        return [2.0**exponent for exponent in exponents if exponent % stride == 0] or [math.sqrt(self.low * self.high)]

    def _even_ticks(self) -> list[float]:
        least_step = (self.high - self.low) / (_MOST_TICKS - 1)
        decade = 10.0 ** math.floor(math.log10(least_step))
        step = next(digit * decade for digit in (1, 2, 5, 10) if digit * decade >= least_step)
        return self._within(multiple * step for multiple in range(math.ceil(self.high / step) + 1))

    def _within(self, values: Iterable[float]) -> list[float]:
        return [value for value in values if self.holds(value)]
