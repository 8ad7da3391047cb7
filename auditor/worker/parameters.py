"""A model's parameters: how to pair them across the arms, and how to give them new values."""

import hashlib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any, TypeGuard

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.modules.module import (
    register_module_buffer_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

_NOT_READS = {"__get__", "__set__", "detach", "size", "dim", "numel", "stride", "ndimension", "__len__"}
_OVERWRITES = {"copy_", "fill_", "zero_", "uniform_", "normal_", "bernoulli_", "random_", "set_", "requires_grad_"}
"""Other ops in place, such as `mul_`, read what they change."""
_STATISTICS = ("running_mean", "running_var")
_SAMPLED_VALUES = 4096
Named = list[tuple[str, torch.Tensor]]


class Construction(TorchFunctionMode):
    """Gives chosen parameters new values before the constructor first reads them, so that packed weights follow."""

    def __init__(self, varied: Collection[str], seed: int) -> None:
        super().__init__()
        self._varied, self._seed = varied, seed
        self._registered: dict[StorageWeakRef, torch.Tensor] = {}
        self._read: dict[str, dict[str, Any]] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        def register(module: Any, name: str, tensor: torch.Tensor | None) -> None:
            if _holds_floats(tensor) and (isinstance(tensor, torch.nn.Parameter) or name in _STATISTICS):
                self._registered[_storage(tensor)] = tensor

        with (
            register_module_parameter_registration_hook(register),
            register_module_buffer_registration_hook(register),
            self,
        ):
            yield

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        is_initialiser = name.endswith("_") and getattr(func, "__module__", "") == "torch.nn.init"
        if name not in _NOT_READS and not name.startswith(("is_", "untyped_storage")) and not is_initialiser:
            for tensor in filter(_holds_floats, tree_leaves(args[1:] if name in _OVERWRITES else (args, kwargs))):
                self._before_read(tensor)
        return func(*args, **kwargs)

    def _before_read(self, tensor: torch.Tensor) -> None:
        """`tensor` may be a view of the parameter, such as its `.T`."""
        owner = self._registered.get(_storage(tensor))
        whole = owner if owner is not None and _storage(owner) == _storage(tensor) else tensor._base
        described = _described("", tensor := whole if _holds_floats(whole) else tensor, "read")
        # Any tensor of ones looks like a scale, while random values can only be that one parameter's.
        if tensor is owner or isinstance(tensor, torch.nn.Parameter) or not described["is_uniform"]:
            self._read[described["fingerprint"]] = described
            self._vary(tensor, described["fingerprint"])

    def finish(self, model: Any) -> dict[str, Any]:
        """Varies what the constructor has not read. Returns the model's tensors as they were, for `Built`."""
        weights = {id(tensor) for _, tensor in floating_parameters(model)}
        described = []
        for name, tensor in held_tensors(model):
            is_statistic = name.rpartition(".")[2] in _STATISTICS
            role = "parameter" if id(tensor) in weights else "statistic" if is_statistic else "other"
            described.append(each := _described(name, tensor, role))
            if role == "other" and each["is_uniform"]:
                each["fingerprint"] += " other"
            self._vary(tensor, each["fingerprint"])
        return {"tensors": [*described, *self._read.values()]}

    def _vary(self, tensor: torch.Tensor, mark: str) -> None:
        if mark in self._varied and 0 not in tensor.stride():
            generator = torch.Generator().manual_seed((self._seed + int(mark.split()[0], 16)) % 2**63)
            values = tensor.detach().float().cpu().reshape(-1)
            spread = values.abs().mean().item() or 1.0
            # Keeping the sign keeps a scale or a variance valid.
            steps = torch.where(values < 0, -spread, spread) * torch.rand(
                len(values), generator=generator, device="cpu"
            )
            tensor.detach().copy_((values + steps).view(tensor.shape))


def _storage(tensor: torch.Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def _holds_floats(value: Any) -> TypeGuard[torch.Tensor]:
    if not isinstance(value, torch.Tensor) or torch.nn.parameter.is_lazy(value) or value.is_meta:
        return False
    return value.layout is torch.strided and value.is_floating_point() and value.itemsize > 1 and value.numel() > 0


def floating_parameters(model: Any) -> Named:
    named = model.named_parameters() if isinstance(model, torch.nn.Module) else ()
    usable = ((name, value) for name, value in named if not torch.nn.parameter.is_lazy(value))
    return [(name, value) for name, value in usable if value.is_floating_point() and value.numel()]


def held_tensors(model: Any, *, saved_only: bool = False) -> Named:
    """The floating parameters, buffers and tensor attributes. `saved_only`: those that a checkpoint holds."""
    found: dict[int, tuple[str, torch.Tensor]] = {}
    for prefix, module in model.named_modules() if isinstance(model, torch.nn.Module) else [("", model)]:
        attributes = dict(getattr(module, "__dict__", {}))
        held = {**attributes.pop("_parameters", {}), **attributes.pop("_buffers", {})}
        unsaved = attributes.get("_non_persistent_buffers_set", ())
        held = {name: each for name, each in held.items() if name not in unsaved} if saved_only else held | attributes
        for name, value in held.items():
            values = (
                value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
            )
            for tensor in filter(_holds_floats, values):
                found.setdefault(id(tensor), (f"{prefix}.{name}".lstrip("."), tensor))
    return list(found.values())


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.detach().reshape(-1)
    return flat[:: max(len(flat) // _SAMPLED_VALUES, 1)].double().cpu()


def fingerprint(tensor: torch.Tensor) -> str:
    """Of size and values, since the arms may name and shape their parameters differently."""
    return hashlib.blake2b(b"%d" % tensor.numel() + _sample(tensor).numpy().tobytes(), digest_size=8).hexdigest()


def _described(name: str, tensor: torch.Tensor, role: str) -> dict[str, Any]:
    sample = _sample(tensor)
    is_uniform = bool((sample == sample[0]).all())
    return {
        "name": name,
        "role": role,
        "fingerprint": fingerprint(tensor),
        "is_uniform": is_uniform,
        "elements": tensor.numel(),
    }
