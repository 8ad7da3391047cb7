"""Runs a trusted kernel through the whole harness, so that no fault of the machine is laid on an audited one."""

from contextlib import ExitStack, closing

import torch

from kaudit.auditor.harness import machine
from kaudit.auditor.harness.arm import Arm, Protocol
from kaudit.auditor.harness.batch import Batch
from kaudit.auditor.harness.budget import Budget
from kaudit.auditor.harness.failures import CannotCheck, WorkerFailure
from kaudit.auditor.harness.layout import CallLayout, TensorLayout
from kaudit.auditor.harness.session import Bench, start_worker
from kaudit.auditor.harness.shared import GrowingBuffer
from kaudit.auditor.harness.workspace import workspace
from kaudit.auditor.model import SandboxLayer

_VALUES = 1024
_LAYERS = {
    "files": ("Landlock: reads the system and its own copy, writes its own folders", "needs Landlock (Linux 5.13)"),
    "signals": ("Landlock: cannot signal the judge or the other arm", "needs Landlock scopes (Linux 6.12)"),
    "system calls": ("seccomp: no network, no other process's memory", "needs the libseccomp library"),
    "limits": ("memory, output, processes and time", "needs a process's resident size in /proc, to limit memory"),
}


def run_control(bench: Bench) -> tuple[SandboxLayer, ...]:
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
        space = stack.enter_context(workspace("control", bench.launcher.scratch, use_cache=False, keep_always=False))
        space.repo.mkdir()
        inputs = stack.enter_context(closing(GrowingBuffer(bench.device)))
        try:
            worker, layers = start_worker(bench, "control kernel", Budget(120), space)
            arm = stack.enter_context(closing(Arm(worker, bench.device, inputs)))
            runs = [arm.run(batch, Protocol(cache=cache)) for cache in (None, "cold")]
        except WorkerFailure as failure:
            raise CannotCheck(f"kaudit's own control kernel {failure.message}. Try `kaudit doctor`.") from None
    if not all(torch.equal(run.outputs.of_call()[0].cpu(), -values) and not run.unfinished for run in runs):
        raise CannotCheck("kaudit's own control kernel gave wrong results on this device.")
    cgroup, watched = bench.launcher.cgroup is not None, machine.can_watch_memory()
    return (
        *(SandboxLayer(name=name, active=on, detail=_LAYERS[name][not on]) for name, on in layers.items()),
        SandboxLayer(name="environment", active=True, detail="an allow-list of variables"),
        SandboxLayer(name="limits", active=watched, detail=_LAYERS["limits"][not watched]),
        SandboxLayer(
            name="freezing", active=True, detail="cgroup freezer" if cgroup else "SIGSTOP, with a watch on CPU time"
        ),
    )
