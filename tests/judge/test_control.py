"""A machine on which a part of the harness stops the control kernel."""

from dataclasses import replace

import pytest

from kaudit.auditor.ipc.failures import CannotCheck, Outcome, WorkerFailure
from kaudit.auditor.judge import control


@pytest.fixture
def prove(context, monkeypatch):
    def with_fault(fails):
        def start(context, *args, original=control.start_worker):
            if fails(context):
                raise WorkerFailure("control kernel", Outcome.RAISED, "raised Error 304")
            return original(context, *args)

        monkeypatch.setattr(control, "start_worker", start)
        return control.prove(context)

    return with_fault


@pytest.mark.parametrize(
    ("part", "lost"), [("private mounts", set()), ("files", {"files", "signals"}), ("system calls", {"system calls"})]
)
def test_only_the_part_at_fault_is_left_out(part, lost, prove, context):
    proven = prove(lambda context: part not in context.left_out)
    assert {layer.name for layer in proven.sandbox if not layer.active} == lost | {
        layer.name for layer in context.sandbox if not layer.active
    }
    assert proven.detour.endswith(f"raised Error 304. It works without the sandbox's `{part}`.")


def test_passing_fault_costs_no_layer(prove, context):
    faults = iter([True, True])
    assert prove(lambda context: next(faults, False)) == context


def test_fault_that_no_part_explains_stops_the_audit(prove):
    with pytest.raises(CannotCheck, match=r"Error 304\. No part of the sandbox is the cause"):
        prove(lambda context: True)


def test_gpu_without_ipc_keeps_its_sandbox(context, monkeypatch):
    def run_control(context, seconds):
        if not context.device.through_host:
            raise CannotCheck("The CUDA driver refused cuIpcGetMemHandle.")
        return context.sandbox

    monkeypatch.setattr(control, "_run_control", run_control)
    monkeypatch.setattr(context.device, "uses_main_memory", False)
    proven = control.prove(context)
    assert (proven.left_out, proven.detour.endswith("It works without CUDA IPC.")) == ((), True)


def test_audit_names_the_detour(run_pair, context):
    audited = run_pair(using=replace(context, detour="It works without CUDA IPC."))
    assert "It works without CUDA IPC." in audited.comparison.remarks
