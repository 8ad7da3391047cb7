"""Treats the numpy arrays that a function without arguments uses, such as one given to `timeit`, as its arguments.

numpy's writes and indexing cannot be watched, so such a function is traced as one call.
"""

import dis
import inspect
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

import torch

from kaudit.auditor.worker.trace.arrays import is_array


@dataclass(frozen=True)
class Rebound:
    function: FunctionType
    names: tuple[str, ...]

    def __call__(self, *arrays: Any) -> Any:
        function, free = self.function, self.function.__code__.co_freevars
        for name, array in zip(self.names, arrays, strict=True):
            if function.__closure__ and name in free:
                function.__closure__[free.index(name)].cell_contents = array
            else:
                function.__globals__[name] = array
        return function()


def captured_arrays(function: Any) -> dict[str, Any]:
    """Empty for a lambda or a wrapper around another function, which are seen through instead."""
    if not inspect.isfunction(function) or function.__name__ == "<lambda>":
        return {}
    scope = function.__globals__
    values = {name: scope[name] for name in _global_names(function.__code__) if name in scope} | closure_of(function)
    if any(inspect.isfunction(each) or isinstance(each, torch.Tensor | torch.nn.Module) for each in values.values()):
        return {}
    return {name: values[name] for name in sorted(values) if is_array(values[name])}


def closure_of(function: Any) -> dict[str, Any]:
    """Its free variables that have a value."""
    values = {}
    for number, cell in enumerate(getattr(function, "__closure__", None) or ()):
        with suppress(ValueError):
            values[function.__code__.co_freevars[number]] = cell.cell_contents
    return values


@lru_cache(1024)
def _global_names(code: CodeType) -> frozenset[str]:
    own = frozenset(each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    return own.union(*(_global_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))
