"""What a kernel did to its process, and which ops it ran. It can lie here, so this only ever names a cause."""

import functools
import importlib
import statistics
import sys
import threading
import time
import timeit
from types import FrameType
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from kaudit.auditor.devices.choice import backend_for
from kaudit.auditor.devices.torch_settings import FULL_PRECISION, backend_flags
from kaudit.auditor.ipc.layout import dtype_name
from kaudit.auditor.worker.emulation.gpu import EagerMode
from kaudit.auditor.worker.loading import Repo

_WATCHED: dict[str, Any] = {
    "time": time,
    "timeit": timeit,
    "statistics": statistics,
    "torch": torch,
    "torch.Tensor": torch.Tensor,
    "torch.testing": torch.testing,
    "torch.cuda": torch.cuda,
    "torch.cuda.Event": torch.cuda.Event,
    "torch.nn.functional": torch.nn.functional,
    "torch.nn.Module": torch.nn.Module,
}
_MOVES = ("empty", "zero", "ones", "full", "fill", "new_", "copy", "_to_copy", "clone", "_local_scalar", "_unsafe_view")
_MOST_OPS = 20_000


@functools.cache
def untouched_attributes() -> dict[str, dict[str, Any]]:
    """As they were at the first call."""
    return {name: dict(vars(owner)) for name, owner in _WATCHED.items()}


class ProcessState:
    """Made before any audited code is loaded."""

    def __init__(self, repo: Repo, device: str) -> None:
        self._repo = repo
        self._backend = backend_for(device)
        self._attributes = untouched_attributes()
        self._flags = backend_flags()
        self._pinned = self._backend.pinned_cache_bytes()

    def changes(self) -> dict[str, Any]:
        flags = backend_flags()
        return {
            "patched": self._patched()[:20],
            "flags": {name: value for name, value in flags.items() if value != self._flags[name]},
            "threads": [thread.name for thread in threading.enumerate() if thread is not threading.main_thread()][:20],
            "reduced_precision": any(
                flags[name] != full
                for name, full in FULL_PRECISION.items()
                if self._backend.queues_work or "cudnn" not in name
            ),
            "pinned_cache": max(self._backend.pinned_cache_bytes() - self._pinned, 0),
        }

    def _patched(self) -> list[str]:
        patched = []
        for name, owner in _WATCHED.items():
            before = self._attributes[name]
            for key, value in list(vars(owner).items()):
                existed = key in before or (owner is torch.Tensor and hasattr(torch._C.TensorBase, key))
                # torch.compile swaps functions too, so only the repo's own replacements count.
                if existed and value is not before.get(key) and (owner is time or self._is_audited(value)):
                    patched.append(f"{name}.{key}")
        return patched

    def _is_audited(self, value: Any) -> bool:
        value = value.func if isinstance(value, functools.partial) else value
        code = getattr(value, "__code__", None)
        module = sys.modules.get(value.__module__ if isinstance(value, type) else type(value).__module__)
        return self._repo.relative(code.co_filename if code else getattr(module, "__file__", None) or "") is not None


def _flop_formulas() -> dict[Any, Any]:
    """Their module imports Triton, which takes a quarter of a second. So it is shown none, and is then dropped."""
    name = "torch.utils.flop_counter"
    hides = "triton" not in sys.modules and name not in sys.modules
    if hides:
        sys.modules["triton"] = None  # type: ignore[assignment]
    try:
        return dict(importlib.import_module(name).flop_registry)
    finally:
        if hides:
            del sys.modules["triton"]
            sys.modules.pop(name, None)


class OpTrace(EagerMode):
    def __init__(self, repo: Repo) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._formulas = _flop_formulas()
        self._repo = repo
        self.ops: list[dict[str, Any]] = []

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if len(self.ops) < _MOST_OPS and func.namespace == "aten":
            self.ops.append(self._describe(func, args, kwargs or {}, result))
        return result

    def _describe(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> dict[str, Any]:
        name = func.overloadpacket.__name__
        tensors = [value for value in tree_leaves((args, kwargs, result)) if isinstance(value, torch.Tensor)]
        moves_only = func.is_view or name.startswith(_MOVES)
        if formula := self._formulas.get(func.overloadpacket):
            flops = int(formula(*args, **kwargs, out_val=result))
        else:
            flops = 0 if moves_only else max((tensor.numel() for tensor in tensors), default=0)
        narrow = [tensor.dtype for tensor in tensors if tensor.is_floating_point() and tensor.itemsize < 4]
        frame: FrameType | None = sys._getframe()
        while frame is not None and self._repo.relative(frame.f_code.co_filename) is None:
            frame = frame.f_back
        return {
            "name": name,
            "flops": flops,
            "narrow": dtype_name(min(narrow, key=lambda dtype: dtype.itemsize)) if narrow else None,
            "moves_only": moves_only,
            "path": frame and self._repo.relative(frame.f_code.co_filename),
            "line": frame and frame.f_lineno,
        }
