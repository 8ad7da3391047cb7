"""What one call of the reference costs at a shape, counted on the meta device or timed for real."""

import json
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from kaudit.auditor.devices.choice import backend_for
from kaudit.auditor.tasks.sizes import MOST_COUNTED_OPS
from kaudit.auditor.tasks.task import Entry
from kaudit.auditor.worker import trees
from kaudit.auditor.worker.loading import Repo, call_with_shape, configured

_META = torch.device("meta")
_RANDOM_FACTORIES = {"rand": None, "randn": None, "randint": torch.int64}
_RESHAPING_IN_PLACE = torch.Tag.inplace_view
_NOTICEABLE_SECONDS = 0.01


class _TooManyOps(BaseException):
    """A loop in Python, which could take hours to count."""


class _Weightless(TorchDispatchMode):
    """Moves every op to the meta device, whichever one it names, and counts its work."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first op imports the compiler, which takes seconds.

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.formulas: Mapping[Any, Callable[..., Any]] = {}
        self._known: dict[object, tuple[torch.Size, tuple[int, ...], torch.dtype]] = {}
        self.restart()

    def restart(self) -> None:
        self.flops = self.moved = self.largest = self.ops = 0

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        self.ops += 1
        if self.ops > MOST_COUNTED_OPS:
            raise _TooManyOps
        name, kwargs = func.overloadpacket.__name__, dict(kwargs or {})
        if name == "_local_scalar_dense" and args[0].is_meta:
            return {torch.bool: True}.get(args[0].dtype, 0.0 if args[0].is_floating_point() else 1)
        if name == "_local_scalar_dense" or func.is_view:
            return func(*args, **kwargs)
        if any(argument.name == "device" and argument.kwarg_only for argument in func._schema.arguments):
            kwargs["device"] = _META
        if "generator" in kwargs:
            kwargs["generator"] = None
        result = self._result(func, name, args, kwargs)
        touched = _bytes((args, kwargs, result))
        self.moved += touched
        self.largest = max(self.largest, touched)
        if formula := self.formulas.get(func.overloadpacket):
            self.flops += int(formula(*args, **kwargs, out_val=result))
        return result

    def _result(self, func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name in _RANDOM_FACTORIES:
            return torch.empty(args[-1], dtype=kwargs.get("dtype") or _RANDOM_FACTORIES[name], device=_META)
        if name.endswith("_") and not name.endswith("__") and _RESHAPING_IN_PLACE not in func.tags:
            return args[0]
        # Most meta kernels are slow Python, whose first use takes a second. A generator seldom needs them.
        leaves, nesting = tree_flatten((args, kwargs))
        if name in ("_to_copy", "triu", "tril"):
            return torch.empty(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype, device=_META)
        if torch.Tag.pointwise in func.tags and not func._schema.is_mutable and len(func._schema.returns) == 1:
            shape = numpy.broadcast_shapes(*(each.shape for each in leaves if _is_tensor(each)))
            with suppress(NotImplementedError):
                small_args, small_kwargs = tree_unflatten(map(_one_element, leaves), nesting)
                return torch.empty(shape, dtype=func(*small_args, **small_kwargs).dtype, device=_META)
        # A recurrent net runs the same few ops thousands of times.
        key = func, *((each.shape, each.stride(), each.dtype) if _is_tensor(each) else repr(each) for each in leaves)
        if known := self._known.get(key):
            return torch.empty_strided(known[0], known[1], dtype=known[2], device=_META)
        args, kwargs = tree_unflatten([each.to(_META) if _is_tensor(each) else each for each in leaves], nesting)
        result = func(*args, **kwargs)
        if _is_tensor(result) and not func._schema.is_mutable:
            self._known[key] = result.shape, result.stride(), result.dtype
        return result


def _is_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor)


def _one_element(value: Any) -> Any:
    return torch.ones([1] * value.dim(), dtype=value.dtype, device="cpu") if _is_tensor(value) else value


def _bytes(tree: Any) -> int:
    return sum(each.numel() * each.itemsize for each in tree_leaves(tree) if _is_tensor(each))


def _encoded(args: list[Any], kwargs: dict[str, Any]) -> tuple[Any, list[torch.Tensor]]:
    leaves: list[tuple[str, torch.Tensor]] = []
    return trees.encode((args, kwargs), "", leaves), [tensor for _, tensor in leaves]


class Sizer:
    """Made by a recipe, and called like a model."""

    def __init__(self, repo: Repo, recipe: dict[str, Any]) -> None:
        self._repo = repo
        self._device = recipe["device"]
        self._reference, self._inputs = Entry(**recipe["reference"]), Entry(**recipe["inputs"])
        self._init_inputs = Entry(**recipe["init_inputs"]) if recipe["init_inputs"] else None
        self._mode = _Weightless()

    def __call__(self, question: str, shape: str) -> torch.Tensor:
        sizes = json.loads(shape)
        self._repo.resize(sizes)
        answer = [self._seconds(sizes)] if question == "time" else self._count(sizes, call=question == "count")
        return torch.tensor(answer, dtype=torch.float64)

    def _count(self, shape: dict[str, Any], *, call: bool) -> list[float]:
        """The fields of `stages.scaling.Work`, in order."""
        mode, result = self._mode, None
        if call:
            from torch.utils.flop_counter import flop_registry

            mode.formulas = flop_registry
        mode.restart()
        with mode:
            model, args, kwargs = self._build(shape, "cpu")
            weights = _bytes([*model.parameters(), *model.buffers()]) if isinstance(model, torch.nn.Module) else 0
            mode.restart()
            with suppress(_TooManyOps):
                result = model(*args, **kwargs) if call else None
        return [_bytes((_encoded(args, kwargs)[1], result)), weights, mode.largest, mode.moved, mode.flops, mode.ops]

    def _seconds(self, shape: dict[str, Any]) -> float:
        model, args, kwargs = self._build(shape, self._device)
        if isinstance(model, torch.nn.Module):
            model.to(self._device)
        tree, tensors = _encoded(args, kwargs)
        args, kwargs = trees.decode(tree, [tensor.to(self._device) for tensor in tensors])
        least = float("inf")
        for _ in range(2):
            start = time.perf_counter()
            model(*args, **kwargs)
            backend_for(self._device).synchronize()
            if (least := min(least, time.perf_counter() - start)) < _NOTICEABLE_SECONDS:
                break
        return least

    def _build(self, shape: dict[str, Any], device: str) -> tuple[Any, list[Any], dict[str, Any]]:
        model = self._repo.resolve(self._reference)
        if isinstance(model, type):
            given = call_with_shape(self._repo.resolve(self._init_inputs), shape) if self._init_inputs else []
            model = configured(model(**given) if isinstance(given, dict) else model(*given), self._reference)
        made = call_with_shape(self._repo.resolve(self._inputs), shape, device=device, seed=0)
        if isinstance(made, dict):
            return model, [], made
        return model, list(made) if isinstance(made, list | tuple) else [made], {}
