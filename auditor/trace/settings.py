"""The process-wide and thread-wide settings that change how fast torch runs."""

import ast
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch


def _attribute(owner: Any, name: str) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    return lambda: getattr(owner, name), lambda value: setattr(owner, name, value)


_FLAGS: dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]] = {
    "threads": (torch.get_num_threads, torch.set_num_threads),
    "default dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "float32 matmul precision": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    # The public setter imports the compiler.
    "deterministic algorithms": (torch.are_deterministic_algorithms_enabled, torch._C._set_deterministic_algorithms),
    "cudnn.allow_tf32": _attribute(torch.backends.cudnn, "allow_tf32"),
    "cudnn.benchmark": _attribute(torch.backends.cudnn, "benchmark"),
    "cudnn.enabled": _attribute(torch.backends.cudnn, "enabled"),
    "mkldnn.enabled": _attribute(torch.backends.mkldnn, "enabled"),
}
_PER_BACKEND = "set for each backend"
GRADIENTS, AUTOCAST = "gradients", "autocast"


def backend_flags() -> dict[str, str]:
    flags = {}
    for name, (read, _) in _FLAGS.items():
        try:
            flags[name] = str(read())
        except RuntimeError:  # torch refuses the older getters once the newer setters were used.
            flags[name] = _PER_BACKEND
    return flags


def current_settings() -> dict[str, str]:
    cast = [str(torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)]
    return backend_flags() | {GRADIENTS: str(torch.is_grad_enabled()), AUTOCAST: cast[0] if cast else "off"}


def set_flags(wanted: Mapping[str, str]) -> None:
    for name, now in backend_flags().items():
        if (text := wanted.get(name, now)) not in (now, _PER_BACKEND):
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
