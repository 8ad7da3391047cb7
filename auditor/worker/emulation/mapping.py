"""Maps tensors on `cuda` to the CPU, and remembers which they are."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _device
from torch.utils._pytree import tree_leaves

from kaudit.auditor.worker.emulation.ordering import StreamOrder, current_stream

CUDA = torch.device("cuda", 0)
_ANSWERS = {"device": CUDA, "is_cuda": True, "is_cpu": False, "get_device": 0}
_READS_BACK = {"tolist", "__repr__", "__format__", "numpy", "__array__"}
_IN_PLACE_OPERATORS = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__"}
_FORWARDERS = {"__torch_function__", "handle_torch_function"}
_ON_BEHALF_OF_A_SCRIPT = ("kaudit.auditor.worker.trace.callees", "__call__")
"""Under the tracer, every call that a script makes comes from here."""


def is_cuda(device: Any) -> bool:
    return type(device) is int or (isinstance(device, str | torch.device) and str(device).startswith("cuda"))


def tensors_in(*trees: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, torch.Tensor)]


def is_plain(tensor: torch.Tensor) -> bool:
    """Dense, and not of a subclass that wraps other tensors."""
    return tensor.layout is torch.strided and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def writes_in_place(name: str) -> bool:
    return name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))


def asked_by_audited_code() -> bool:
    """torch's own code and ours get the truth, since they act on it."""
    frame = sys._getframe(2)
    while frame.f_back is not None and frame.f_code.co_name in _FORWARDERS:
        frame = frame.f_back
    module = str(frame.f_globals.get("__name__"))
    if (module, frame.f_code.co_name) == _ON_BEHALF_OF_A_SCRIPT:
        return True
    return module.partition(".")[0] not in ("torch", "kaudit") or module.startswith("torch.utils.benchmark")


class DeviceMapping(TorchFunctionMode):
    def __init__(self, order: StreamOrder) -> None:
        super().__init__()
        self.working = False
        """An op on the device is running."""
        self.capture: list[Callable[[], object]] | None = None
        self._order = order
        self.everything = True
        """All tensors count as on the device, as under the harness. A script chooses for itself."""

    def holds(self, tensor: torch.Tensor) -> bool:
        with torch._C.DisableTorchFunction():
            tensor = _unwrapped(tensor)
            return is_plain(tensor) and getattr(tensor.untyped_storage(), "on_modelled_gpu", self.everything)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if func is torch.device:  # It has the name of a tensor's attribute.
            return func(*args, **kwargs)
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")  # type: ignore[attr-defined]
        if name in _ANSWERS:
            return _ANSWERS[name] if self.holds(args[0]) and asked_by_audited_code() else func(*args, **kwargs)
        if name in ("pin_memory", "record_stream"):
            return args[0]
        if name in ("cuda", "cpu", "to"):
            return self._move(name, args[0], args[1:], kwargs)
        device = kwargs.get("device")
        if device is None and func in _device._device_constructors():
            device = _device.CURRENT_DEVICE
        kwargs.pop("pin_memory", None)
        if device is None:
            on_device = any(map(self.holds, tensors := tensors_in(args, kwargs))) or (self.everything and not tensors)
        elif on_device := is_cuda(device):
            kwargs["device"] = "cpu"
        if not on_device:
            return func(*args, **kwargs)
        if name in _READS_BACK:
            self._order.wait_for(current_stream())
        return self._on_device(name, partial(func, *args, **kwargs), args)

    def _on_device(self, name: str, call: Callable[[], Any], args: tuple[Any, ...]) -> Any:
        if self.capture is not None and writes_in_place(name):
            self.capture.append(call)  # A capture runs nothing.
            return args[0]
        before, self.working = self.working, True
        try:
            result = call()
        finally:
            self.working = before
        if writes_in_place(name):
            if name == "copy_" and not self.holds(args[0]):
                self._order.wait_for(current_stream())
            return result
        _place(result, True)
        if self.capture is not None and "empty" not in name and tensors_in(result):
            self.capture.append(partial(_again, call, result))
        return result

    def _move(self, name: str, tensor: torch.Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
        was = self.holds(tensor)
        wanted, dtype = name == "cuda" or (name == "to" and was), tensor.dtype
        for value in (*args, *kwargs.values()) if name == "to" else ():
            if isinstance(value, torch.Tensor):
                wanted, dtype = self.holds(value), value.dtype
            elif isinstance(value, torch.dtype):
                dtype = value
            elif type(value) is int or isinstance(value, str | torch.device):
                if str(value) == "meta":
                    return tensor.to(*args, **kwargs)
                wanted = is_cuda(value) or self.everything
        if self.everything:
            wanted = was
        layout = kwargs.get("memory_format") or torch.preserve_format
        call = partial(tensor.to, dtype, copy=was != wanted or bool(kwargs.get("copy")), memory_format=layout)
        moved: torch.Tensor = self._on_device(name, call, (tensor,)) if was or wanted else call()
        _place(moved, wanted)
        if (was != wanted or (name == "cpu" and was)) and not kwargs.get("non_blocking"):
            self._order.wait_for(current_stream())
        return moved


def _unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """What `vmap` or `grad` gives to a function has no storage of its own."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def _place(result: Any, on_device: bool) -> None:
    for tensor in map(_unwrapped, tensors_in(result)):
        if tensor.layout is torch.strided:
            tensor.untyped_storage().on_modelled_gpu = on_device  # type: ignore[attr-defined]


def _again(call: Callable[[], Any], captured: Any) -> None:
    """A replay writes to the memory that the capture chose."""
    for old, new in zip(tensors_in(captured), tensors_in(call()), strict=True):
        if old.data_ptr() != new.data_ptr():
            old.detach().copy_(new)
