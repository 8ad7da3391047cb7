"""Runs Triton kernels in Triton's own interpreter, and records their launches."""

import inspect
import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from kaudit.auditor.config.cards import Card
from kaudit.auditor.worker.emulation.errors import NotModelled
from kaudit.auditor.worker.emulation.mapping import CUDA, DeviceMapping, tensors_in
from kaudit.auditor.worker.emulation.ordering import StreamOrder
from kaudit.auditor.worker.emulation.patching import Patches

if TYPE_CHECKING:
    from kaudit.auditor.worker.emulation.triton_cpu.programs import Programs

_now = time.perf_counter
_NAMED_DTYPES = {
    r"\bbfloat16\b": torch.bfloat16,
    r"\bfloat16\b": torch.float16,
    r"\bfloat8e4": torch.float8_e4m3fn,
    r"\bfloat8e5": torch.float8_e5m2,
}
_OLDEST_TRITON = (3, 6)
_SLOW_LAUNCH_SECONDS = 0.02
_SHARED_MEMORY = 227 << 10


class Interpreter:
    def __init__(self, patches: Patches, card: Card, mapping: DeviceMapping, order: StreamOrder) -> None:
        self.results_are_dropped: Callable[[], bool | None] = lambda: False
        """True skips a launch. None skips it if it is slow, and its like has run before."""
        self.on_launch: Callable[[list[torch.Tensor]], None] = lambda _: None
        self._card = card
        self._mapping = mapping
        self._order = order
        self._programs: Programs | None = None
        self._dtypes: set[torch.dtype] = set()
        self._slow: set[tuple[object, ...]] = set()
        os.environ["TRITON_INTERPRET"] = "1"
        patches.on_import("triton", partial(self._patch, patches))

    def faults(self) -> list[str]:
        """What the kernels that ran rely on, and the interpreter gets wrong in a known-good kernel."""
        if self._programs is None or not self._programs.translated:
            return []
        from kaudit.auditor.worker.emulation.triton_cpu.known_good import failing

        source = ""
        for function in list(self._programs.translated):
            if not str(function.__module__).startswith(("triton.", "kaudit.")):
                with suppress(OSError, TypeError):
                    source += inspect.getsource(function)
        dtypes = self._dtypes | {dtype for pattern, dtype in _NAMED_DTYPES.items() if re.search(pattern, source)}
        return failing([dtype for dtype in dtypes if dtype.is_floating_point], source)

    def _patch(self, patches: Patches, triton: ModuleType) -> None:
        from triton.runtime.autotuner import Autotuner  # type: ignore[import-untyped]

        triton.runtime.driver.set_active(self._driver(triton))
        # There are no times to tune by.
        patches.wrap(Autotuner, "prune_configs", lambda prune, *args: prune(*args)[:1])
        patches.set(Autotuner, "_bench", lambda *_, **__: [1.0] * 3)
        # What follows would keep Triton from compiling, in a worker that has turned the interpreter off for that.
        if os.environ.get("TRITON_INTERPRET") == "1":
            self._interpret(patches, triton)

    def _interpret(self, patches: Patches, triton: ModuleType) -> None:
        if tuple(map(int, triton.__version__.split(".")[:2])) < _OLDEST_TRITON:
            raise NotModelled(f"uses Triton {triton.__version__}, and without a GPU kaudit needs 3.6 or later")
        from triton.runtime.interpreter import InterpretedFunction  # type: ignore[import-untyped]

        from kaudit.auditor.worker.emulation.triton_cpu.programs import Programs

        self._programs = Programs(patches)
        patches.set(InterpretedFunction, "run", self._programs.run)
        patches.wrap(InterpretedFunction, "run", self._launch)

    def _launch(self, run: Callable[..., Any], kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("warmup"):
            return _compiled_kernel(kernel)
        tensors = tensors_in(args, kwargs)

        def launch() -> None:
            with torch._C.DisableTorchFunction(), _disable_current_modes():
                self._dtypes.update(tensor.dtype for tensor in tensors)
                like, dropped = (kernel, *(tensor.shape for tensor in tensors)), self.results_are_dropped()
                if not (dropped or (dropped is None and like in self._slow)):
                    start = _now()
                    run(kernel, *args, **kwargs)
                    self._slow.update([like] if _now() - start > _SLOW_LAUNCH_SECONDS else [])
            self._order.launch()
            self.on_launch(tensors)

        if self._mapping.capture is None:
            launch()
        else:
            self._mapping.capture.append(launch)
        return _compiled_kernel(kernel)

    def _driver(self, triton: ModuleType) -> SimpleNamespace:
        card = self._card
        target = triton.backends.compiler.GPUTarget("cuda", card.capability[0] * 10 + card.capability[1], 32)
        properties = {
            "multiprocessor_count": card.multiprocessors,
            "max_num_regs": 65536,
            "max_shared_mem": _SHARED_MEMORY,
            "warpSize": 32,
        }
        return SimpleNamespace(
            get_current_target=lambda: target,
            get_active_torch_device=lambda: CUDA,
            get_current_device=lambda: 0,
            get_current_stream=lambda device=None: torch.cuda.current_stream().cuda_stream,
            get_device_interface=lambda: torch.cuda,
            get_device_capability=lambda device=None: card.capability,
            get_benchmarker=lambda: triton.testing.do_bench,
            get_empty_cache_for_benchmark=lambda: torch.empty(256 << 20, dtype=torch.int8, device=CUDA),
            clear_cache=lambda cache: cache.zero_(),
            utils=SimpleNamespace(get_device_properties=lambda device: properties),
        )


class _CompiledKernel(SimpleNamespace):
    """What a launch returns. Code reads it to work out occupancy, and may launch through it."""

    def __getitem__(self, grid: Any) -> Any:
        return self.kernel[grid]


def _compiled_kernel(kernel: Any) -> _CompiledKernel:
    metadata = SimpleNamespace(shared=_SHARED_MEMORY // 8)
    return _CompiledKernel(kernel=kernel, n_regs=64, n_spills=0, metadata=metadata, _init_handles=lambda: None)
