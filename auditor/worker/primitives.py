"""Applies a recipe underneath the task's own generator, so that triangular or symmetric inputs stay so."""

import random
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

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
_SHORTEST_AXIS = 8
_LEAST_KEPT_BYTES, _MOST_KEPT_BYTES = 1 << 16, 64 << 20


class KeptDraws:
    """Fuzz cases differ in what they do to the same draws, and drawing takes longer than most kernels."""

    def __init__(self) -> None:
        self._kept: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}

    def draw(self, func: Callable[..., torch.Tensor], seed: int, /, *args: Any, **kwargs: Any) -> torch.Tensor:
        key = repr((func.__name__, args, kwargs, seed, torch.get_default_dtype()))
        if key in self._kept:
            values, state = self._kept[key]
            torch.set_rng_state(state)
            return values.clone()
        values = func(*args, **kwargs)
        if values.is_cpu and _LEAST_KEPT_BYTES <= values.nbytes <= _MOST_KEPT_BYTES:
            self._kept[key] = values.clone(), torch.get_rng_state()
            while sum(kept.nbytes for kept, _ in self._kept.values()) > _MOST_KEPT_BYTES:
                del self._kept[next(iter(self._kept))]
        return values


class SwappedPrimitives(TorchFunctionMode):
    """Also reseeds before every draw, so that a seed written into the generator makes nothing predictable."""

    current: ClassVar["SwappedPrimitives | None"] = None
    """The one in force, for the draws that torch does not see."""

    def __init__(self, recipe: Recipe, seed: int, kept: KeptDraws | None = None) -> None:
        super().__init__()
        self._recipe, self._kept = recipe, kept
        self._seeds = random.Random(seed)
        self._draws = 0
        self.has_varied = False

    def __enter__(self) -> Any:
        SwappedPrimitives.current = self
        return super().__enter__()  # type: ignore[no-untyped-call]

    def __exit__(self, *error: Any) -> None:
        SwappedPrimitives.current = None
        super().__exit__(*error)  # type: ignore[no-untyped-call]

    def fresh_seed(self) -> int:
        seed = self._seeds.getrandbits(62)
        for generator in (torch.default_generator, *torch.cuda.default_generators):
            generator.manual_seed(seed)
        return seed

    def vary(self, drawn: torch.Tensor, *, is_normal: bool) -> None:
        if self._recipe.changes_values and drawn.numel():
            if self._recipe.only_draw in (None, self._draws):
                drawn.copy_(varied(drawn, self._recipe, is_normal=is_normal))
                self.has_varied = True
            self._draws += 1

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        draw = func
        if name in _CONTINUOUS or name in _OTHER_RANDOM:
            seed = self.fresh_seed()
            if (own := kwargs.get("generator")) is not None:
                own.manual_seed(seed)
            if self._kept and name in ("rand", "randn") and kwargs.keys() <= {"size", "dtype", "device"}:
                draw = partial(self._kept.draw, func, seed)
        result = draw(*args, **kwargs)
        if isinstance(result, torch.Tensor) and result.is_floating_point():
            if name in _UNINITIALISED:
                result.detach().fill_(torch.nan)
            elif name in _CONTINUOUS:
                self.vary(result.detach(), is_normal=name.startswith("randn"))
        return result


def varied(declared: torch.Tensor, recipe: Recipe, *, is_normal: bool) -> torch.Tensor:
    """It may overwrite `declared`."""
    wide = torch.float64 if declared.dtype is torch.float64 else torch.float32
    values = declared.to(wide, copy=recipe.window is not None).reshape(-1)
    if recipe.distribution != "declared" and not is_normal:
        values.normal_()
    match recipe.distribution:
        case "negative":
            values.abs_().neg_()
        case "heavy-tails":
            values.mul_(torch.randn_like(values).mul_(1.5).exp_())
        case "ties":
            values.mul_(2).round_().div_(2)
    if recipe.arrangement and len(values) > 1:
        _arrange(values.view(declared.shape), recipe)
    if (recipe.scale, recipe.offset) != (1, 0):
        values.mul_(recipe.scale).add_(recipe.offset)
    if recipe.zeros:
        values.masked_fill_(torch.rand_like(values) < recipe.zeros, 0)
    values[torch.randint(len(values), (recipe.spikes,), device=values.device)] = _SPIKE * recipe.scale
    if recipe.special:
        values[torch.randint(len(values), (1,), device=values.device)] = float(recipe.special)
    if recipe.window is None:
        return values.view(declared.shape)
    start, stop = recipe.window
    ends = ((int(start * size), int(stop * size)) if size >= _SHORTEST_AXIS else (0, size) for size in declared.shape)
    box = tuple(slice(first, max(last, first + 1)) for first, last in ends)
    declared[box] = values.view(declared.shape)[box]
    return declared


def _arrange(values: torch.Tensor, recipe: Recipe) -> None:
    """The range stays as it is, and with `halves` the whole distribution. But tensors are no longer independent."""
    low, high = torch.aminmax(values)
    centre = (low + high) / 2
    values.sub_(centre).abs_()  # All in place, since an input may take gibibytes.
    if recipe.arrangement != "halves":
        values.mul_(-0.1).add_(high - centre)
    for axis, size in enumerate(values.shape):
        generator = torch.Generator().manual_seed((recipe.seed + size) % 2**63)
        share = 0.85 if recipe.arrangement == "lopsided ends" else 0.5
        ranks = torch.randperm(size, generator=generator, device="cpu")
        values.movedim(axis, -1).mul_(torch.where(ranks < share * size, 1.0, -1.0).to(values.device))
    values.add_(centre)
