"""Runs a kernel's programs, one after another, on the tensors' own memory."""

# mypy: disable-error-code="import-untyped"

import inspect
import itertools
from collections.abc import Callable
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np
import triton.language as tl
from triton.language.extra import cuda
from triton.runtime import interpreter
from triton.runtime.jit import _normalize_ty

from kaudit.auditor.worker.emulation.patching import Patches
from kaudit.auditor.worker.emulation.triton_cpu import arithmetic, libdevice, syntax


class Programs:
    def __init__(self, patches: Patches) -> None:
        self.translated: dict[FunctionType, Callable[..., Any]] = {}
        """The kernels and helpers that have run."""
        # Triton binds the language to its interpreter anew for each call of a helper. That is slow, and it misses
        # names that a module took at import, as in `from triton.language import exp`.
        scope = interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
        patches.callback(scope.restore)
        for module in (cuda, cuda.libdevice):
            interpreter._patch_builtin(module, interpreter.interpreter_builder, scope)
        for name in ("gdc_wait", "gdc_launch_dependents"):  # They order launches, which here never overlap.
            patches.set(cuda, name, lambda: None)
        patches.set(tl, "range", syntax.steps)
        patches.set(tl.tensor, "__index__", lambda scalar: int(scalar.handle.data.item()))
        arithmetic.install(patches)
        libdevice.install(patches)
        patches.set(
            interpreter.InterpretedFunction,
            "__call__",
            lambda helper, /, *args, **kwargs: self._runnable(helper.fn)(*args, **kwargs),
        )

    def run(self, kernel: Any, /, *args: Any, grid: Any, **kwargs: Any) -> None:
        """An error passes through unwrapped, so that its traceback ends at the kernel's own line."""
        signature = inspect.signature(kernel.fn)
        # The other keywords are the compiler's, such as `num_warps`.
        bound = signature.bind(*args, **{name: kwargs[name] for name in kwargs.keys() & signature.parameters.keys()})
        bound.apply_defaults()
        for hook in kernel.pre_run_hooks:
            hook(*args, **kwargs)
        sizes = [int(size) for size in (grid(dict(bound.arguments)) if callable(grid) else grid)]
        sizes += [1] * (3 - len(sizes))
        values = [_argument(value, signature.parameters[name].annotation) for name, value in bound.arguments.items()]
        program, builder = self._runnable(kernel.fn), interpreter.interpreter_builder
        builder.set_grid_dim(*sizes)
        with np.errstate(all="ignore"):
            for index in itertools.product(*map(range, sizes)):
                builder.set_grid_idx(*index)
                program(*values)

    def _runnable(self, function: FunctionType) -> Callable[..., Any]:
        if function not in self.translated:
            self.translated[function] = syntax.translate(function)
        return self.translated[function]


def _argument(value: Any, annotation: Any = inspect.Parameter.empty) -> Any:
    """A launch argument as the compiled kernel would receive it."""
    declared = "" if annotation is inspect.Parameter.empty else _normalize_ty(annotation)
    if "constexpr" in declared or isinstance(value, tl.constexpr):
        return value.value if isinstance(value, tl.constexpr) else value
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map(_argument, value))
    if not isinstance(value, int | float):
        return interpreter._implicit_cvt(value)
    semantic = interpreter.interpreter_semantic
    if isinstance(annotation, tl.dtype):
        return semantic.scalar_constant(value, annotation)
    return semantic.scalar_constant(value, tl.float32) if isinstance(value, float) else semantic.to_tensor(value)
