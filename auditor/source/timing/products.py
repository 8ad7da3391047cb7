"""Reads a number as a product of a constant and of powers of unknown values, so that two formulas can be compared."""

from __future__ import annotations

from dataclasses import dataclass, field

from kaudit.auditor.source.flow.values import Value

MAX_DEPTH = 12
_EXPONENTS = {"operator.mul": 1, "operator.truediv": -1, "operator.floordiv": -1}


@dataclass(frozen=True)
class Product:
    factor: float = 1.0
    powers: dict[Value, int] = field(default_factory=dict)

    def times(self, other: Product, exponent: int = 1) -> Product:
        powers = dict(self.powers)
        for value, power in other.powers.items():
            powers[value] = powers.get(value, 0) + power * exponent
        factor = self.factor * other.factor if exponent > 0 else self.factor / other.factor
        return Product(factor, {value: power for value, power in powers.items() if power})


def product_of(value: Value, depth: int = 0) -> Product:
    if value.number and 1e-20 < value.number < 1e20:
        return Product(value.number)
    if depth < MAX_DEPTH and value.name in (*_EXPONENTS, "operator.pow"):
        left, right = value.parts
        first = product_of(left, depth + 1)
        if value.name in _EXPONENTS or right.number == 2:
            second = product_of(right, depth + 1) if value.name in _EXPONENTS else first
            if 1e-40 < (found := first.times(second, _EXPONENTS.get(value.name, 1))).factor < 1e40:
                return found
    return Product(1.0, {value: 1})
