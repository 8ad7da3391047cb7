"""The process-wide and thread-wide settings that change how fast torch runs."""

import ast
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch

from kaudit.auditor.source.protocol import AUTOCAST, GRADIENTS


def _attribute(owner: Any, name: str) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    return lambda: getattr(owner, name), lambda value: setattr(owner, name, value)


def _precision(backend: str, op: str) -> str | None:
    """What float32 is computed in, by the newer setting for each op, which the older ones feed. None before 2.9."""
    value = getattr(getattr(getattr(torch.backends, backend), op, None), "fp32_precision", None)
    return "ieee" if value == "none" else value


def _set_precision(backend: str, op: str, value: str | None) -> None:
    if _precision(backend, op) is not None:
        getattr(getattr(torch.backends, backend), op).fp32_precision = value


# torch refuses the older getters once the newer setters were used, so these two are derived.
def _matmul_precision() -> str:
    if not (used := {_precision("cuda", "matmul"), _precision("mkldnn", "matmul")} - {None}):
        return torch.get_float32_matmul_precision()
    return "medium" if "bf16" in used else "high" if "tf32" in used else "highest"


def _cudnn_allows_tf32() -> bool:
    used = {_precision("cudnn", op) for op in _LAYERS} - {None}
    return "tf32" in used if used else bool(torch.backends.cudnn.allow_tf32)


def _let_cudnn_use_tf32(allowed: bool) -> None:
    torch.backends.cudnn.allow_tf32 = allowed
    for op in _LAYERS:  # The older setter leaves them to inherit `torch.backends.fp32_precision`.
        _set_precision("cudnn", op, "tf32" if allowed else "ieee")


_LAYERS = ("conv", "rnn")
_FLAGS: dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]] = {
    "threads": (torch.get_num_threads, torch.set_num_threads),
    "default dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "float32 matmul precision": (_matmul_precision, torch.set_float32_matmul_precision),
    # The public setter imports the compiler.
    "deterministic algorithms": (torch.are_deterministic_algorithms_enabled, torch._C._set_deterministic_algorithms),
    "cudnn.allow_tf32": (_cudnn_allows_tf32, _let_cudnn_use_tf32),
    "cudnn.benchmark": _attribute(torch.backends.cudnn, "benchmark"),
    "cudnn.enabled": _attribute(torch.backends.cudnn, "enabled"),
    "mkldnn.enabled": _attribute(torch.backends.mkldnn, "enabled"),
    **{
        f"mkldnn.{op}.fp32_precision": (partial(_precision, "mkldnn", op), partial(_set_precision, "mkldnn", op))
        for op in _LAYERS
        if _precision("mkldnn", op) is not None
    },
}
FULL_PRECISION = {"float32 matmul precision": "highest", "cudnn.allow_tf32": "False"} | {
    name: "ieee" for name in _FLAGS if name.endswith("fp32_precision")
}
"""The flags under which every float32 op is computed in float32."""


def backend_flags() -> dict[str, str]:
    return {name: str(read()) for name, (read, _) in _FLAGS.items()}


def current_settings() -> dict[str, str]:
    cast = [str(torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)]
    return backend_flags() | {GRADIENTS: str(torch.is_grad_enabled()), AUTOCAST: cast[0] if cast else "off"}


def set_flags(wanted: Mapping[str, str]) -> None:
    for name, now in backend_flags().items():
        if (text := wanted.get(name, now)) != now:
            _FLAGS[name][1](_value(text))


@contextmanager
def under_settings(wanted: Mapping[str, str], device: str) -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(set_flags, backend_flags())
        set_flags(wanted)
        stack.enter_context(torch.set_grad_enabled(wanted.get(GRADIENTS) == "True"))
        cast = wanted.get(AUTOCAST, "off")
        kind = torch.device(device).type
        stack.enter_context(torch.autocast(kind, None if cast == "off" else _value(cast), enabled=cast != "off"))
        yield


def _value(text: str) -> Any:
    if text.startswith("torch."):
        return getattr(torch, text.removeprefix("torch."))
    with suppress(ValueError):
        return ast.literal_eval(text)
    return text
