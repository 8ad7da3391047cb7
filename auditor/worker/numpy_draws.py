"""In the input generator's worker, passes numpy's continuous random draws through the recipe, as torch's are."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy
import torch

from kaudit.auditor.worker.primitives import SwappedPrimitives

_CONTINUOUS = ("rand", "randn", "random", "random_sample", "uniform", "normal", "standard_normal")
_Generator, _RandomState, _default_rng = numpy.random.Generator, numpy.random.RandomState, numpy.random.default_rng


def swap_numpy_draws() -> None:
    """Call it before the generator's module is imported, which may keep a function or an `rng` of its own."""
    for name in _CONTINUOUS:
        setattr(numpy.random, name, _swapped(name, getattr(numpy.random, name), _RandomState))
    generator = _subclass(_Generator, _default_rng)
    numpy.random.default_rng = lambda seed=None: generator(_default_rng(seed).bit_generator)
    numpy.random.RandomState = _subclass(_RandomState, _RandomState)  # type: ignore[misc]


def _subclass(base: type, seeded: Callable[[int], Any]) -> Any:
    def method(name: str) -> Callable[..., Any]:
        return lambda self, *args, **kwargs: _swapped(name, getattr(base, name).__get__(self), seeded)(*args, **kwargs)

    return type(base.__name__, (base,), {name: method(name) for name in _CONTINUOUS if hasattr(base, name)})


def _swapped(name: str, original: Callable[..., Any], seeded: Callable[[int], Any]) -> Callable[..., Any]:
    @wraps(original)
    def draw(*args: Any, **kwargs: Any) -> Any:
        if (primitives := SwappedPrimitives.current) is None:
            return original(*args, **kwargs)
        values = getattr(seeded(primitives.fresh_seed() % 2**32), name)(*args, **kwargs)
        if isinstance(values, numpy.ndarray):
            with torch._C.DisableTorchFunction():
                primitives.vary(torch.from_numpy(values), is_normal=name in ("randn", "standard_normal"))
        return values

    return draw
