"""Stand-ins for `torch.cuda`. Work runs at once; `ordering` keeps what a real device would still have queued."""

import itertools
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any, Self

import torch

from kaudit.auditor.config.cards import Card
from kaudit.auditor.worker.emulation.mapping import CUDA, DeviceMapping, asked_by_audited_code, is_cuda
from kaudit.auditor.worker.emulation.patching import Patches

_CUDA_VERSION = "12.8"
_now = time.perf_counter
_stream_numbers = itertools.count()
_DOES_NOTHING = (
    "init set_device synchronize empty_cache ipc_collect manual_seed manual_seed_all seed _sleep "
    "reset_peak_memory_stats reset_max_memory_allocated reset_accumulated_memory_stats"
)
_READS_ZERO = "current_device memory_allocated max_memory_allocated memory_reserved max_memory_reserved"


class Stream:
    device = CUDA

    def __init__(self, *_: Any, **__: Any) -> None:
        self.cuda_stream = next(_stream_numbers)

    def __enter__(self) -> Self:
        _active.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        _active.pop()

    def record_event(self, event: "Event | None" = None) -> "Event":
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: "Event") -> None:
        event.wait(self)

    def wait_stream(self, stream: "Stream") -> None:
        self.wait_event(stream.record_event())

    def synchronize(self) -> None:
        pass

    def query(self) -> bool:
        return True


_default = Stream()
_active = [_default]


class Event:
    def __init__(self, *_: Any, **__: Any) -> None:
        self._time = _now()

    def record(self, stream: Stream | None = None) -> None:
        self._time = _now()

    def wait(self, stream: Stream | None = None) -> None:
        pass

    def synchronize(self) -> None:
        pass

    def query(self) -> bool:
        return True

    def elapsed_time(self, end_event: "Event") -> float:
        return (end_event._time - self._time) * 1e3


def _graph_class(mapping: DeviceMapping) -> type:
    class CUDAGraph:
        def __init__(self, *_: Any, **__: Any) -> None:
            self._launches: list[Callable[[], object]] = []

        def capture_begin(self, *_: Any, **__: Any) -> None:
            mapping.capture = self._launches = []

        def capture_end(self) -> None:
            mapping.capture = None

        def replay(self) -> None:
            mapping.working = True
            try:
                with torch._C.DisableTorchFunction(), torch.no_grad():
                    for launch in self._launches:
                        launch()
            finally:
                mapping.working = False

        def reset(self) -> None:
            self._launches = []

        def pool(self) -> None:
            pass

    return CUDAGraph


@contextmanager
def _graph(cuda_graph: Any, *_: Any, **__: Any) -> Iterator[None]:
    torch.cuda.synchronize()
    cuda_graph.capture_begin()
    try:
        yield
    finally:
        cuda_graph.capture_end()
        torch.cuda.synchronize()  # What was captured is not queued.


class _AnyGenerator(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch._C.Generator)

    def __call__(cls, device: Any = "cpu") -> torch._C.Generator:
        return torch._C.Generator("cpu" if is_cuda(device) else device)


class _Versions:
    """Scripts tell CUDA from ROCm by `torch.version`."""

    def __init__(self, real: Any) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._real, name)
        return value or _CUDA_VERSION if name == "cuda" and asked_by_audited_code() else value


def _for_audited_code(answer: Any, original: Callable[..., Any]) -> Callable[..., Any]:
    def ask(*args: Any, **kwargs: Any) -> Any:
        return answer if asked_by_audited_code() else original(*args, **kwargs)

    return ask


def _always(answer: Any) -> Callable[..., Any]:
    return lambda *_, **__: answer


def replace_runtime(patches: Patches, card: Card, mapping: DeviceMapping) -> None:
    name, memory = f"NVIDIA {card.name} (modelled)", card.memory_gibibytes << 30
    properties = SimpleNamespace(
        name=name,
        major=card.capability[0],
        minor=card.capability[1],
        total_memory=memory,
        multi_processor_count=card.multiprocessors,
        L2_cache_size=card.cache_bytes,
        max_threads_per_multi_processor=2048,
        regs_per_multiprocessor=65536,
        warp_size=32,
    )
    answers = dict.fromkeys(_DOES_NOTHING.split()) | dict.fromkeys(_READS_ZERO.split(), 0)
    answers |= {
        "get_device_name": name,
        "get_device_properties": properties,
        "get_device_capability": card.capability,
        "is_bf16_supported": card.capability >= (8, 0),
        "mem_get_info": (memory, memory),
        "default_stream": _default,
        "graph_pool_handle": None,
    }
    replacements = {key: _always(answer) for key, answer in answers.items()} | {
        "Stream": Stream,
        "Event": Event,
        "CUDAGraph": _graph_class(mapping),
        "graph": _graph,
        "stream": lambda stream: stream or nullcontext(),
        "current_stream": lambda device=None: _active[-1],
        "set_stream": lambda stream: _active.__setitem__(-1, stream),
        "device": lambda device: nullcontext(),
        "is_current_stream_capturing": lambda: mapping.capture is not None,
    }
    for key, replacement in replacements.items():
        patches.set(torch.cuda, key, replacement)
        if key in torch.cuda.memory.__all__:
            patches.set(torch.cuda.memory, key, replacement)
    for module in (torch.cuda, torch.accelerator):
        for key, answer in (("is_available", True), ("device_count", 1)):
            patches.set(module, key, _for_audited_code(answer, getattr(module, key)))
    accelerator = _for_audited_code(torch.device("cuda"), torch.accelerator.current_accelerator)
    patches.set(torch.accelerator, "current_accelerator", accelerator)
    patches.set(torch.accelerator, "synchronize", _always(None))
    patches.set(torch, "version", _Versions(torch.version))
    for key in ("range_push", "range_pop", "mark"):
        patches.set(torch.cuda.nvtx, key, _always(0))
    patches.set(torch, "Generator", _AnyGenerator("Generator", (), {}))
    patches.wrap(torch.autocast, "__init__", _autocast_on_cpu)


def _autocast_on_cpu(init: Any, self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
    if device_type == "cuda":
        device_type, dtype = "cpu", dtype or torch.float16
    init(self, device_type, dtype, *args, **kwargs)
