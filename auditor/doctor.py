"""Says what this machine can check, and how to get the rest."""

import importlib.util
import os
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from kaudit.auditor.cache import cache_folder
from kaudit.auditor.harness.failures import CannotCheck
from kaudit.auditor.options import Options
from kaudit.auditor.runners import runner


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    detail: str
    required: bool = False


def examine(options: Options) -> Iterator[Check]:
    try:
        with runner(options) as opened:
            device, facts = opened.bench.device, opened.environment()
            yield Check("harness", True, f"the control kernel ran on {device.kind} with torch {facts['torch']}")
            if opened.detour:
                yield Check("whole path", False, opened.detour)
            yield Check("device", True, f"{device.name}; last-level cache {device.cache_bytes / 2**20:.0f} MiB")
            on_gpu, telemetry = device.kind != "cpu", device.telemetry(0)
            yield Check("GPU", on_gpu, device.name if on_gpu else "none in use, so GPU kernels are only read")
            if on_gpu:
                shared = not device.through_host
                yield Check("CUDA IPC", shared, "works" if shared else "not in use, so speedups are only lower bounds")
                read = telemetry.clock_mhz is not None
                yield Check("NVML", read, "readable" if read else "not readable, so throttling goes unseen")
            others = min(device.telemetry(0).other_processes or 0 for _ in range(20))
            yield Check("idle", not others, f"{others} other processes are using the device")
            for layer in opened.sandbox:
                yield Check(f"sandbox: {layer.name}", layer.active, layer.detail)
    except CannotCheck as reason:
        yield Check("harness", False, str(reason), required=True)
    search = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    for tool, purpose in ((os.environ.get("CXX", "c++"), "C++"), ("ninja", "load_inline"), ("nvcc", "CUDA C++")):
        found = shutil.which(tool, path=search)
        yield Check(tool, found is not None, found or f"not found; {purpose} kernels need it")
    has_triton = importlib.util.find_spec("triton") is not None
    yield Check("triton", has_triton, "installed" if has_triton else "not installed; Triton kernels need it")
    cache = cache_folder()
    writable = os.access(next(folder for folder in (cache, *cache.parents) if folder.exists()), os.W_OK)
    yield Check("cache", writable, str(cache) if writable else f"{cache} is not writable; set KAUDIT_CACHE_DIR")
