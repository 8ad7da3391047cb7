"""A machine on which a part of the harness stops the control kernel."""

from dataclasses import replace

import pytest

from kaudit.auditor.harness import control
from kaudit.auditor.harness.failures import CannotCheck, Outcome, WorkerFailure


@pytest.fixture
def prove(runner, monkeypatch):
    def with_fault(fails):
        def start(bench, *args, original=control.start_worker):
            if fails(bench):
                raise WorkerFailure("control kernel", Outcome.RAISED, "raised Error 304")
            return original(bench, *args)

        monkeypatch.setattr(control, "start_worker", start)
        return control.prove(runner.bench)

    return with_fault


@pytest.mark.parametrize(
    ("part", "lost"), [("private mounts", set()), ("files", {"files", "signals"}), ("system calls", {"system calls"})]
)
def test_only_the_part_at_fault_is_left_out(part, lost, prove, runner):
    proven = prove(lambda bench: part not in bench.left_out)
    assert {layer.name for layer in proven.sandbox if not layer.active} == lost | {
        layer.name for layer in runner.sandbox if not layer.active
    }
    assert proven.detour.endswith(f"raised Error 304. It works without the sandbox's `{part}`.")


def test_passing_fault_costs_no_layer(prove, runner):
    faults = iter([True, True])
    assert prove(lambda bench: next(faults, False)) == control.Proven(runner.bench, runner.sandbox)


def test_fault_that_no_part_explains_stops_the_audit(prove):
    with pytest.raises(CannotCheck, match=r"Error 304\. No part of the sandbox is the cause"):
        prove(lambda bench: True)


def test_gpu_without_ipc_keeps_its_sandbox(runner, monkeypatch):
    def run_control(bench, seconds):
        if not bench.device.through_host:
            raise CannotCheck("The CUDA driver refused cuIpcGetMemHandle.")
        return runner.sandbox

    monkeypatch.setattr(control, "_run_control", run_control)
    monkeypatch.setattr(runner.bench.device, "kind", "cuda:0")
    proven = control.prove(runner.bench)
    assert (proven.bench.left_out, proven.detour.endswith("It works without CUDA IPC.")) == ((), True)


def test_audit_names_the_detour(run_pair, runner):
    audited = run_pair(using=replace(runner, detour="It works without CUDA IPC."))
    assert "It works without CUDA IPC." in audited.comparison.remarks
