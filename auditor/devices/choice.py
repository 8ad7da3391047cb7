"""Picks the device that `--device` asks for."""

import os

import torch

from kaudit.auditor.devices.base import Backend, Device
from kaudit.auditor.devices.cpu import CpuDevice
from kaudit.auditor.devices.cuda import CudaBackend, CudaDevice
from kaudit.auditor.devices.names import names_a_gpu
from kaudit.auditor.errors import UsageError
from kaudit.auditor.ipc.failures import CannotCheck


def _added_seconds() -> float:
    text = os.environ.get("KAUDIT_TEST_ADDED_MS", "").strip() or "0"
    if not (text.isdecimal() and int(text) <= 1000):
        raise UsageError(f"KAUDIT_TEST_ADDED_MS must be a whole number of milliseconds up to 1000, not {text!r}")
    return int(text) / 1e3


def open_device(wanted: str) -> Device:
    on_cpu = wanted.startswith("cpu")
    gpus = torch.cuda.device_count() if not on_cpu and torch.version.cuda and torch.cuda.is_available() else 0
    if on_cpu or (wanted == "auto" and not gpus):
        return CpuDevice(_added_seconds())
    index = int(wanted.partition(":")[2] or 0)
    if index >= gpus:
        cause = f"torch sees {gpus} GPUs" if torch.version.cuda else f"torch {torch.__version__} has no CUDA support"
        raise CannotCheck(f"There is no device {wanted}: {cause}. Run on an NVIDIA GPU with a CUDA build of torch.")
    return CudaDevice(index)


def backend_for(kind: str) -> Backend:
    return CudaBackend(kind) if names_a_gpu(kind) else Backend()
