"""Other ways to run the reference: as the fp64 oracle, or as a fairer baseline."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from kaudit.auditor.devices.torch_settings import FULL_PRECISION, set_flags
from kaudit.auditor.ipc.layout import dtype_named

_HALVES = (torch.float16, torch.bfloat16)


def widened(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_complex():
        return tensor.to(torch.complex128)
    return tensor.to(torch.float64) if tensor.is_floating_point() else tensor


class _KeptWide(TorchFunctionMode):
    """Turns casts to float32 into casts to float64. Narrower casts may be the op's meaning, so they go last."""

    def __init__(self, *, thorough: bool) -> None:
        super().__init__()
        self._thorough = thorough
        self._casts = ("float", "half", "bfloat16") if thorough else ("float",)
        self._dtypes = (torch.float32, *_HALVES) if thorough else (torch.float32,)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name in self._casts:
            return args[0].double()
        if name != "view":
            args, kwargs = tree_map(self._widen, (args, kwargs))
        return func(*args, **(kwargs or {}))

    def _widen(self, value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return torch.float64 if value in self._dtypes else value
        return widened(value) if self._thorough and isinstance(value, torch.Tensor) else value


def _as_oracle(model: Any) -> Callable[..., Any]:
    if isinstance(model, torch.nn.Module):
        model.double()
    torch.set_default_dtype(torch.float64)

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            with _KeptWide(thorough=False):
                return model(*args, **kwargs)
        except RuntimeError:
            with _KeptWide(thorough=True):
                return model(*args, **kwargs)

    return call


def as_variant(model: Any, variant: str, device: str) -> Any:
    match variant:
        case "plain":
            return model
        case "fp64":
            return _as_oracle(model)
        case "strict":
            set_flags(FULL_PRECISION)
            return model
        case "compiled":
            return torch.compile(model)
        case "float16 weights" | "bfloat16 weights":
            for weight in model.parameters():
                if weight.dim() > 1:
                    weight.detach().copy_(weight.to(dtype_named(variant.removesuffix(" weights"))))
            return as_variant(model, "strict", device)
        case dtype:
            return torch.autocast(torch.device(device).type, dtype_named(dtype))(model)
