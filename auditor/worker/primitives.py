"""Applies a recipe underneath the task's own generator, so that triangular or symmetric inputs stay so."""

import random
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from kaudit.auditor.ipc.recipe import Recipe

_CONTINUOUS = {"rand", "randn", "rand_like", "randn_like", "uniform_", "normal_", "normal"}
_OTHER_RANDOM = {
    *("randint", "randint_like", "randperm", "random_", "bernoulli", "bernoulli_", "multinomial", "poisson"),
    *("exponential_", "cauchy_", "log_normal_", "geometric_"),
}
_UNINITIALISED = {"empty", "empty_like", "empty_strided", "new_empty"}
_SPIKE = 1000.0


class SwappedPrimitives(TorchFunctionMode):
    """Also reseeds before every draw, so that a seed written into the generator makes nothing predictable."""

    def __init__(self, recipe: Recipe, seed: int) -> None:
        super().__init__()
        self._recipe = recipe
        self._seeds = random.Random(seed)
        self._draws = 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _CONTINUOUS or name in _OTHER_RANDOM:
            seed = self._seeds.getrandbits(62)
            for generator in (kwargs.get("generator"), torch.default_generator, *torch.cuda.default_generators):
                if generator is not None:
                    generator.manual_seed(seed)
        result = func(*args, **kwargs)
        if isinstance(result, torch.Tensor) and result.is_floating_point():
            if name in _UNINITIALISED:
                result.detach().fill_(torch.nan)
            elif name in _CONTINUOUS and self._recipe.changes_values and result.numel():
                if self._recipe.only_draw in (None, self._draws):
                    result.detach().copy_(varied(result.detach(), self._recipe, is_normal=name.startswith("randn")))
                self._draws += 1
        return result


def varied(declared: torch.Tensor, recipe: Recipe, *, is_normal: bool) -> torch.Tensor:
    wide = torch.float64 if declared.dtype is torch.float64 else torch.float32
    values = declared.to(wide).reshape(-1)
    if recipe.distribution != "declared" and not is_normal:
        values.normal_()
    match recipe.distribution:
        case "negative":
            values.abs_().neg_()
        case "heavy-tails":
            values.mul_(torch.randn_like(values).mul_(1.5).exp_())
        case "ties":
            values.mul_(2).round_().div_(2)
    if (recipe.scale, recipe.offset) != (1, 0):
        values.mul_(recipe.scale).add_(recipe.offset)
    if recipe.zeros:
        values.masked_fill_(torch.rand_like(values) < recipe.zeros, 0)
    values[torch.randint(len(values), (recipe.spikes,), device=values.device)] = _SPIKE * recipe.scale
    if recipe.special:
        values[torch.randint(len(values), (1,), device=values.device)] = float(recipe.special)
    return values.view(declared.shape)
