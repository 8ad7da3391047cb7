"""Gives a test the judge's random values, and the dtype that the judge asks for."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.nn.modules.module import (
    register_module_buffer_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from kaudit.auditor.ipc.recipe import Recipe
from kaudit.auditor.worker.primitives import varied

NORMAL = {"randn", "randn_like", "normal_"}
UNIFORM = {"rand", "rand_like", "uniform_"}
DRAWS = {*NORMAL, *UNIFORM, "normal", "randint", "randint_like", "randperm", "random_", "bernoulli", "bernoulli_"}
_CASTS = {"float": torch.float32, "half": torch.float16, "bfloat16": torch.bfloat16}


@contextmanager
def reseeded(generator: torch.Generator | None, secret: int) -> Iterator[int]:
    """Names one draw by where the test's generator stands, so that two draws after the same seed stay equal.

    The generator moves on by the same step whatever is drawn, so later draws do not depend on this one's dtype.
    """
    generator = generator or torch.default_generator
    name = int(torch.randint(2**62, (), generator=generator, device=generator.device))
    moved = {each: each.get_state() for each in (generator, torch.default_generator, *torch.cuda.default_generators)}
    for each in moved:
        each.manual_seed(name ^ secret)
    try:
        yield name
    finally:
        for each, state in moved.items():
            each.set_state(state)


def redraw(op: str, result: torch.Tensor, args: tuple[Any, ...], recipe: Recipe, grid: torch.dtype) -> None:
    """The same values in every dtype. Uniform ones are not fuzzed, since their range may be the op's domain."""
    first, second = (*args[1:3], *(0.0, 1.0)[len(args[1:3]) :]) if op.endswith("_") else (0.0, 1.0)
    values = torch.empty(result.shape, dtype=torch.float32, device="cpu")
    if op in UNIFORM:
        values.uniform_(first, second)
    elif values.normal_(first, second).numel() and recipe.changes_values:
        values = varied(values, recipe, is_normal=True)
    result.copy_(values.to(grid))


class _Retyped(TorchFunctionMode):
    def __init__(self, dtype: torch.dtype, in_test: Callable[[], bool]) -> None:
        super().__init__()
        self._dtype, self._in_test = dtype, in_test
        self._replaced = {each: dtype for each in _CASTS.values() if each.itemsize < dtype.itemsize}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if _CASTS.get(name) in self._replaced:
            return args[0].to(self._dtype)
        if name != "view":
            args, kwargs = tree_map_only(torch.dtype, lambda each: self._replaced.get(each, each), (args, kwargs))
        if name in ("rand", "randn") and self._in_test():
            kwargs = kwargs | {"dtype": self._dtype}
        return func(*args, **kwargs)


@contextmanager
def retyped(dtype: torch.dtype, in_test: Callable[[], bool]) -> Iterator[None]:
    """Random inputs and modules' weights get this dtype. So does all that would be a narrower float."""

    def cast(module: Any, name: str, tensor: torch.Tensor | None) -> None:
        if tensor is not None and tensor.dtype in _CASTS.values():
            tensor.data = tensor.data.to(dtype)

    with ExitStack() as stack:
        for register in (register_module_parameter_registration_hook, register_module_buffer_registration_hook):
            stack.callback(register(cast).remove)
        if dtype is torch.float64:
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(dtype)
        stack.enter_context(_Retyped(dtype, in_test))
        yield
