"""A model's parameters: how to pair them across the arms, and how to give them new values."""

import hashlib
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

_NOT_READS = {"__get__", "__set__", "detach", "size", "dim", "numel", "stride", "ndimension", "__len__"}
_SAMPLED_VALUES = 4096


class ReadWatcher(TorchFunctionMode):
    """Notes whose values a constructor reads. It may have packed those, and would not see a later change."""

    def __init__(self) -> None:
        super().__init__()
        self._read: set[StorageWeakRef] = set()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name not in _NOT_READS and not name.startswith("is_"):
            writes_first = name.endswith("_") and not name.endswith("__")
            for value in tree_leaves(args[1:] if writes_first else (args, kwargs)):
                if isinstance(value, torch.Tensor) and value.layout is torch.strided:
                    self._read.add(StorageWeakRef(value.untyped_storage()))
        return func(*args, **kwargs)

    def was_read(self, tensor: torch.Tensor) -> bool:
        return StorageWeakRef(tensor.untyped_storage()) in self._read


def floating_parameters(model: Any) -> list[tuple[str, torch.Tensor]]:
    named = model.named_parameters() if isinstance(model, torch.nn.Module) else ()
    usable = ((name, value) for name, value in named if not torch.nn.parameter.is_lazy(value))
    return [(name, value) for name, value in usable if value.is_floating_point() and value.numel()]


def fingerprint(parameter: torch.Tensor) -> str:
    """Of shape and initial values, since the arms may name their parameters differently."""
    flat = parameter.detach().reshape(-1)
    sample = flat[:: max(len(flat) // _SAMPLED_VALUES, 1)].double().cpu().numpy().tobytes()
    return hashlib.blake2b(repr(tuple(parameter.shape)).encode() + sample, digest_size=8).hexdigest()


def vary(model: Any, fingerprints: Collection[str], seed: int) -> None:
    for _, parameter in floating_parameters(model):
        if (mark := fingerprint(parameter)) in fingerprints:
            generator = torch.Generator().manual_seed((seed + int(mark, 16)) % 2**63)
            values = parameter.detach().float().cpu()
            spread = values.abs().mean().item() or 1.0
            # Keeping the sign keeps a scale or a variance valid.
            away_from_zero = torch.where(values < 0, -1.0, 1.0)
            parameter.detach().copy_(values + away_from_zero * spread * torch.rand(values.shape, generator=generator))
