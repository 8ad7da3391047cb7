"""Process-wide settings that change the numerics or the speed of library ops."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from kaudit.auditor.source.flow.events import Action, Event
from kaudit.auditor.source.flow.values import Value
from kaudit.auditor.source.flow.vocabulary import words

_SETTERS = words(
    "set_float32_matmul_precision set_default_dtype set_default_tensor_type set_num_threads set_num_interop_threads "
    "use_deterministic_algorithms set_deterministic_debug_mode set_flush_denormal set_autocast_enabled "
    "set_grad_enabled set_detect_anomaly enable_flash_sdp enable_mem_efficient_sdp enable_math_sdp enable_cudnn_sdp "
    "preferred_blas_library preferred_linalg_library set_per_process_memory_fraction"
)
_VARIABLES = words(
    "CUDA_LAUNCH_BLOCKING NVIDIA_TF32_OVERRIDE TORCH_ALLOW_TF32_CUBLAS_OVERRIDE OMP_NUM_THREADS MKL_NUM_THREADS "
    "TORCHDYNAMO_DISABLE TORCH_COMPILE_DISABLE"
)


class Setting(NamedTuple):
    name: str
    value: Value
    event: Event

    @property
    def lowers_precision(self) -> bool:
        if self.name.endswith(("allow_tf32", "allow_fp16_accumulation", "TF32_CUBLAS_OVERRIDE")):
            return self.value.constant in (True, "1")
        return self.name.endswith("precision") and self.value.constant in ("high", "medium", "tf32", "bf16")


def settings_changed(events: Iterable[Event]) -> Iterator[Setting]:
    for event in events:
        if event.action is Action.STORE:
            if event.name.startswith("torch.backends."):
                yield Setting(event.name, event.args[0], event)
            elif event.name == "os.environ[]" and event.args[1].text in _VARIABLES:
                yield Setting(event.args[1].data, event.args[0], event)
        elif event.action is Action.HOST and event.args:
            if event.op in _SETTERS and event.name.startswith("torch."):
                yield Setting(event.name, event.args[0], event)
            elif event.name in ("os.putenv", "os.environ.setdefault") and event.args[0].text in _VARIABLES:
                yield Setting(event.args[0].data, event.argument(1), event)
            elif event.name == "os.sched_setaffinity":
                yield Setting(event.name, event.argument(1), event)
