"""`kaudit doctor`: what this machine can check, and how to get the rest."""

import importlib.util
import os
from collections.abc import Iterator
from dataclasses import dataclass

import typer

from kaudit.auditor.commands import flags
from kaudit.auditor.commands.terminal import EXIT_CODES, say
from kaudit.auditor.compare.harness import open_context
from kaudit.auditor.files.cache import cache_folder
from kaudit.auditor.files.programs import build_tools, find_program
from kaudit.auditor.ipc.failures import CannotCheck
from kaudit.auditor.model import Verdict
from kaudit.auditor.options import Options


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    detail: str
    required: bool = False


def doctor(device: flags.Device = "auto") -> None:
    """Check what this machine can audit. Exits with 3 if it cannot run kernels."""
    checks = list(examine(Options(device=device)))
    for each in checks:
        say(f"{'ok' if each.ok else 'NO':<4}{each.name:<24}{each.detail}")
    if any(each.required and not each.ok for each in checks):
        raise typer.Exit(EXIT_CODES[Verdict.INCOMPLETE])


def examine(options: Options) -> Iterator[Check]:
    try:
        with open_context(options) as opened:
            device, facts = opened.device, opened.environment()
            yield Check("harness", True, f"the control kernel ran on {device.kind} with torch {facts['torch']}")
            if opened.detour:
                yield Check("whole path", False, opened.detour)
            yield Check("device", True, f"{device.name}; last-level cache {device.cache_bytes / 2**20:.0f} MiB")
            on_gpu, telemetry = device.runs_gpu_code, device.telemetry(0)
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
    for tool, purpose in build_tools().items():
        found = find_program(tool)
        yield Check(tool, found is not None, found or f"not found; {purpose} kernels need it")
    has_triton = importlib.util.find_spec("triton") is not None
    yield Check("triton", has_triton, "installed" if has_triton else "not installed; Triton kernels need it")
    cache = cache_folder()
    writable = os.access(next(folder for folder in (cache, *cache.parents) if folder.exists()), os.W_OK)
    yield Check("cache", writable, str(cache) if writable else f"{cache} is not writable; set KAUDIT_CACHE_DIR")
