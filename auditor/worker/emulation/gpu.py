"""Replaces CUDA in torch and Triton with a model of a GPU that runs on the CPU. It lasts until the worker ends."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import TorchDispatchMode

from kaudit.auditor.config.cards import find_card
from kaudit.auditor.worker.emulation.errors import NotModelled as NotModelled
from kaudit.auditor.worker.emulation.interpreter import Interpreter
from kaudit.auditor.worker.emulation.mapping import DeviceMapping
from kaudit.auditor.worker.emulation.ordering import StreamOrder, current_stream, does_work
from kaudit.auditor.worker.emulation.patching import Patches
from kaudit.auditor.worker.emulation.runtime import replace_runtime

GRAPHING_MODES = ("reduce-overhead", "max-autotune")
"""The modes of `torch.compile` that launch through CUDA graphs."""


class EagerMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first op imports the compiler, which takes seconds.


class AfterEachOp(EagerMode):
    """Calls `note` with each op that torch dispatches, its arguments, its keyword arguments and its result."""

    def __init__(self, note: Callable[[Any, tuple[Any, ...], dict[str, Any], Any], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._note = note

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self._note(func, args, kwargs or {}, result)
        return result


class ModelledGpu:
    def __init__(self, name: str) -> None:
        card, patches = find_card(name), Patches()
        self.order = StreamOrder()
        self.mapping = DeviceMapping(self.order)
        self.interpreter = Interpreter(patches, card, self.mapping, self.order)
        self.left_unjoined = False
        """A watched call returned with work on a stream that the caller's stream does not wait for."""
        replace_runtime(patches, card, self.mapping)
        self.order.follow_torch(patches)
        patches.set(torch, "compile", _uncompiled)
        patches.wrap(torch.autograd, "_engine_run_backward", self._mapped)
        for function in ("load", "load_inline"):
            patches.wrap_on_import("torch.utils.cpp_extension", function, _refuse_cuda_sources)
        self.mapping.__enter__()  # type: ignore[no-untyped-call]

    def watching(self, model: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            self.order.wait_for_all()
            with AfterEachOp(self._count_launch):
                result = model(*args, **kwargs)
            if NotModelled.first:  # Then this result is a fallback's, and a GPU would have run other code.
                raise NotModelled.first
            self.left_unjoined |= self.order.behind(current_stream()) != self.order.launched
            return result

        return call

    def _count_launch(self, op: Any, *_: Any) -> None:
        if self.mapping.working and does_work(op):
            self.order.launch(op)

    def _mapped(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A mode is off while it handles a call, and `backward` runs audited code within that call."""
        if self.mapping in _get_current_function_mode_stack():
            return function(*args, **kwargs)
        with self.mapping:
            return function(*args, **kwargs)


class Uncompiled:
    """Stands for `torch.compile`'s result, whose GPU code cannot be made here."""

    def __init__(self, model: Callable[..., Any], graphed: bool) -> None:
        self._orig_mod = model
        self.graphed = graphed

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._orig_mod(*args, **kwargs)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        bind = getattr(self._orig_mod, "__get__", None)
        return self if instance is None or bind is None else Uncompiled(bind(instance, owner), self.graphed)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_orig_mod"), name)


def _uncompiled(model: Callable[..., Any] | None = None, **options: Any) -> Any:
    if model is None:
        return lambda later: _uncompiled(later, **options)
    return Uncompiled(model, options.get("mode") in GRAPHING_MODES)


def _refuse_cuda_sources(build: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    sources = str(args[1] if len(args) > 1 else kwargs.get("sources"))
    inline = build.__name__ == "load_inline"
    if kwargs.get("cuda_sources") or kwargs.get("with_cuda") or (args[2:3] if inline else ".cu'" in sources):
        raise NotModelled("builds CUDA C++, which is read but cannot run without a GPU")
    return build(*args, **kwargs)
