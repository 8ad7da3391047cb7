"""Runs a trusted kernel through the whole harness, so that no fault of the machine is laid on an audited one."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from itertools import product

import torch

from kaudit.auditor.devices.through_host import ThroughHost
from kaudit.auditor.files import machine
from kaudit.auditor.ipc.failures import CannotCheck, WorkerFailure
from kaudit.auditor.ipc.layout import CallLayout, TensorLayout
from kaudit.auditor.judge.arm import Arm, RunOptions
from kaudit.auditor.judge.batch import Batch
from kaudit.auditor.judge.buffers import GrowingBuffer
from kaudit.auditor.judge.context import AuditContext
from kaudit.auditor.judge.session import start_worker
from kaudit.auditor.model import SandboxLayer
from kaudit.auditor.sandbox.budget import Budget
from kaudit.auditor.sandbox.policy import FILES, PRIVATE_MOUNTS, SYSTEM_CALLS
from kaudit.auditor.sandbox.workspace import workspace

_VALUES = 1024
_PATIENCE, _LATER_PATIENCE = 120.0, 20.0
_DETOURS: tuple[tuple[tuple[str, ...], bool], ...] = (
    ((PRIVATE_MOUNTS,), False),  # They only let a worker do more, so they are the first to go.
    ((), True),
    *product([(FILES,), (SYSTEM_CALLS,), (FILES, SYSTEM_CALLS)], [False, True]),
)
"""What is left out of the sandbox, and whether tensors travel through main memory. The safer ones come first."""
_LAYERS = {
    FILES: ("Landlock: reads the system and its own copy, writes its own folders", "needs Landlock (Linux 5.13)"),
    "signals": ("Landlock: cannot signal the judge or the other arm", "needs Landlock scopes (Linux 6.12)"),
    SYSTEM_CALLS: ("seccomp: no network, no other process's memory", "needs the libseccomp library"),
    "limits": ("memory, output, processes and time", "needs a process's resident size in /proc, to limit memory"),
}


def prove(context: AuditContext) -> AuditContext:
    """The fullest set-up in which the control kernel works. Raises CannotCheck if there is none."""
    try:
        return replace(context, sandbox=_run_control(context, _PATIENCE))
    except CannotCheck as reason:
        failure = reason
    for lesser, parts in _lesser_contexts(context):
        with suppress(CannotCheck):
            sandbox = _run_control(lesser, _LATER_PATIENCE)
            with suppress(CannotCheck):  # A passing fault must not cost a layer of the sandbox.
                return replace(context, sandbox=_run_control(context, _LATER_PATIENCE))
            return replace(lesser, sandbox=sandbox, detour=f"{failure} It works without {' and '.join(parts)}.")
    raise CannotCheck(f"{failure} No part of the sandbox is the cause.")


def _lesser_contexts(context: AuditContext) -> Iterator[tuple[AuditContext, list[str]]]:
    for left_out, through_host in _DETOURS:
        if not (through_host and context.device.uses_main_memory):
            parts = [*(f"the sandbox's `{name}`" for name in left_out), *["CUDA IPC"] * through_host]
            device = ThroughHost(context.device) if through_host else context.device
            yield replace(context, left_out=left_out, device=device), parts


def _run_control(context: AuditContext, seconds: float) -> tuple[SandboxLayer, ...]:
    """Returns the sandbox's layers, or raises CannotCheck."""
    values = torch.arange(_VALUES, dtype=torch.float32)
    layout = CallLayout(
        tree={"named": False, "arguments": [[0, {"tensor": 0}]]},
        tensors=(TensorLayout(dtype="float32", shape=(_VALUES,), strides=(1,)),),
        names=("argument 0",),
        storages=((0, values.nbytes),),
        size=values.nbytes,
    )
    batch = Batch((layout,), ((0, 0),), values.view(torch.uint8))
    with ExitStack() as stack:
        space = stack.enter_context(workspace("control", context.launcher.scratch, use_cache=False, keep_always=False))
        space.repo.mkdir()
        inputs = stack.enter_context(closing(GrowingBuffer(context.device)))
        try:
            worker = start_worker(context, "control kernel", Budget(seconds), space)
            arm = stack.enter_context(closing(Arm(worker, context.device, inputs)))
            layers = worker.catch_up()
            runs = [arm.run(batch, RunOptions(cache=cache)) for cache in (None, "cold")]
        except WorkerFailure as failure:
            raise CannotCheck(f"kaudit's own control kernel {failure.message}.") from None
    if not all(torch.equal(run.outputs.of_call()[0].cpu(), -values) and not run.unfinished for run in runs):
        raise CannotCheck("kaudit's own control kernel gave wrong results on this device.")

    def detail(name: str, on: bool) -> str:
        cause = FILES if name == "signals" else name
        return "stops the control kernel on this machine" if cause in context.left_out else _LAYERS[name][not on]

    cgroup, watched = context.launcher.cgroup is not None, machine.can_watch_memory()
    return (
        *(SandboxLayer(name=name, active=on, detail=detail(name, on)) for name, on in layers.items()),
        SandboxLayer(name="environment", active=True, detail="an allow-list of variables"),
        SandboxLayer(name="limits", active=watched, detail=_LAYERS["limits"][not watched]),
        SandboxLayer(
            name="freezing", active=True, detail="cgroup freezer" if cgroup else "SIGSTOP, with a watch on CPU time"
        ),
    )
