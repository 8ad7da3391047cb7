"""Puts `torch.compile` off until a script has ended. Importing the compiler takes seconds, and a first build longer."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch

from kaudit.auditor.worker.emulation.gpu import GRAPHING_MODES
from kaudit.auditor.worker.emulation.patching import Patches


class DeferredCompiler:
    """While `patches` last, compiled code runs eagerly. Its first call after that compiles it."""

    def __init__(self, patches: Patches) -> None:
        self.was_called = False
        """Compiled code ran eagerly, so the script's times are not its own."""
        self._deferring = True
        patches.wrap(torch, "compile", self._compile)
        patches.callback(setattr, self, "_deferring", False)

    def _compile(self, compile_model: Callable[..., Any], model: Any = None, **options: Any) -> Any:
        if model is None:
            return partial(self._compile, compile_model, **options)
        compiled = None

        def call(*args: Any, **kwargs: Any) -> Any:
            nonlocal compiled
            if torch.compiler.is_dynamo_compiling():
                return model(*args, **kwargs)
            if self._deferring:
                self.was_called = True
                return model(*args, **kwargs)
            if compiled is None:
                compiled = compile_model(model, **options)
            return compiled(*args, **kwargs)

        stand_in: Any
        if isinstance(model, torch.nn.Module):
            stand_in = _CompiledModule(model, call)
        else:
            stand_in = wraps(model)(call)
            stand_in._torchdynamo_orig_callable = model
        vars(stand_in)["graphed"] = options.get("mode") in GRAPHING_MODES and torch.cuda.is_available()
        return stand_in


class _CompiledModule(torch.nn.Module):
    """Like torch's own wrapper, it holds the model as `_orig_mod` and shows that model's attributes."""

    def __init__(self, model: torch.nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        self._orig_mod, self.forward = model, call

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("_orig_mod"), name)
