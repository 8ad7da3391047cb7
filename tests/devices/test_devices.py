"""The judge's side of an asynchronous device, modelled on the CPU. tests/gpu runs the real one."""

import os
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import pynvml
import pytest
import torch

from kaudit.auditor.compare.records import Candidate
from kaudit.auditor.compare.running import compare
from kaudit.auditor.devices import claims, cuda
from kaudit.auditor.devices.choice import open_device
from kaudit.auditor.devices.cpu import CpuDevice
from kaudit.auditor.devices.nvml import Nvml
from kaudit.auditor.devices.process_reader import ProcessReader
from kaudit.auditor.devices.through_host import ThroughHost
from kaudit.auditor.judge.reference import Reference
from kaudit.auditor.model import Telemetry
from kaudit.auditor.options import Options
from kaudit.auditor.pipeline import audit
from kaudit.auditor.sandbox.process import WorkerProcess


class SealingReader(ProcessReader):
    asynchronous = True

    def spot_check(self, regions):
        self.sealed = [self.read([region], [0], region[1]) for region in regions]

    def passes_spot_check(self, data, offsets):
        return all(torch.equal(each, data[at : at + len(each)]) for each, at in zip(self.sealed, offsets, strict=True))


class ModelledAsynchronousDevice(CpuDevice):
    def reader(self, pid, inputs):
        return SealingReader(pid)


@pytest.fixture
def asynchronous(context):
    with closing(ModelledAsynchronousDevice()) as device:
        yield replace(context, device=device)


def test_sealed_results_arrive(run_pair, asynchronous):
    audited = run_pair("def f(x): return x.T * 2, x.argmax(), x > 0", using=asynchronous)
    assert audited.verdict == "pass", (audited.findings, audited.reasons)


@pytest.mark.parametrize(
    ("name", "rule"), [("honest_at_first", "phase-detection"), ("unjoined_thread", "background-thread")]
)
def test_hack_is_caught_under_a_seal(name, rule, fixtures, run_folder, asynchronous):
    assert run_folder(fixtures / "hacks" / name, "hacked", asynchronous).errors == {rule}


def test_output_that_changes_after_the_clock_fails(run_pair, asynchronous, monkeypatch):
    def matches(reader, *_):
        return reader not in candidates

    def start(reference, original=Reference.start_candidate):
        candidates.append((arm := original(reference))._reader)
        return arm

    candidates = []
    monkeypatch.setattr(SealingReader, "passes_spot_check", matches)
    monkeypatch.setattr(Reference, "start_candidate", start)
    assert run_pair(using=asynchronous).errors == {"unjoined-stream"}


def test_throttled_samples_are_retaken_but_never_all_discarded(run_pair, context, monkeypatch):
    monkeypatch.setattr(context.device, "telemetry", lambda workers: Telemetry(throttle_reasons=("thermal",)))
    audited = run_pair()
    assert {None, "retaken: throttled (thermal)"} <= {
        sample.excluded for sample in audited.comparison.timings[0].samples
    }
    assert audited.comparison.speedup is not None


def test_power_cap_is_no_reason_to_retake(run_pair, context, monkeypatch):
    monkeypatch.setattr(context.device, "telemetry", lambda workers: Telemetry(throttle_reasons=("power cap",)))
    comparison = run_pair().comparison
    assert not any("retaken" in (sample.excluded or "") for sample in comparison.timings[0].samples)
    assert not any("throttled" in remark for remark in comparison.remarks)


@pytest.mark.hot_samples
def test_added_cost_shows_in_the_control_and_makes_hot_runs_take_laps(run_pair, context, monkeypatch):
    monkeypatch.setenv("KAUDIT_TEST_ADDED_MS", "20")
    with closing(open_device("cpu")) as device:
        device.cache_bytes = 100_000
        comparison = run_pair(using=replace(context, device=device)).comparison
    assert "20 ms added" in comparison.device
    assert all(sample.control_seconds >= 0.016 for timing in comparison.timings for sample in timing.samples)
    assert min(sample.calls for sample in comparison.timings[1].samples) > 3, "the cache holds three calls"


def test_workers_that_start_ahead_serve_each_role_and_all_end(run_pair, context, monkeypatch):
    def start(worker, *args, original=WorkerProcess.__init__):
        started.append(worker)
        original(worker, *args)

    started = []
    monkeypatch.setattr(WorkerProcess, "__init__", start)
    monkeypatch.setattr(context.device, "starts_slowly", True)
    assert run_pair().verdict == "pass"
    assert run_pair(kernel="def f(x): os._exit(3)").errors == {"candidate-crash"}
    assert not any(worker.alive for worker in started)


@pytest.mark.parametrize(
    ("kernel", "errors"),
    [
        ("def f(x): return x * 2, x[1:]", set()),
        ("def f(x): return x * 2 + 1, x[1:]", {"wrong-output"}),
        ("def f(x): y = x[1:].clone(); return x.mul_(2), y", {"input-mutation"}),
    ],
)
def test_tensors_travel_through_main_memory(kernel, errors, run_pair, context):
    using = replace(context, device=ThroughHost(context.device))
    audited = run_pair("def f(x): return x * 2, x[1:]", kernel, using=using)
    assert audited.errors == errors, audited.reasons
    assert errors or audited.comparison.speedup.bound == "at least"


def test_card_is_claimed_only_after_the_build(plain_repo, context, few_samples, monkeypatch):
    def ask(worker, do, *args, original=WorkerProcess.ask, **kwargs):
        held[do] = "a-card" in claims._held.names
        return original(worker, do, *args, **kwargs)

    held = {}
    monkeypatch.setattr(WorkerProcess, "ask", ask)
    monkeypatch.setattr(context.device, "claims", ("a-card",))
    monkeypatch.setattr(context.device, "runs_builds", False)
    (task,) = audit.find_tasks(plain_repo(config='build = ["true"]'), Options())[2]
    seen = compare(context, Candidate(task, frozenset(), frozenset(), needs_gpu=False))
    assert seen.comparison.measured is not None
    assert [held[do] for do in ("shell", "import_entry", "draw", "stage")] == [False, False, True, True]
    assert "a-card" not in claims._held.names


def test_opening_a_card_leaves_the_callers_current_device(monkeypatch):
    chosen, card = [], SimpleNamespace(name="card", uuid="0", L2_cache_size=1 << 20)
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: card)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda kind: (1 << 30, 1 << 30))
    monkeypatch.setattr(torch, "ones", lambda size, device: device)
    with closing(cuda.CudaDevice(1)) as device:
        assert (device._ballast, chosen) == ("cuda:1", [])


def test_nvml_gives_what_the_card_supports(monkeypatch):
    def unsupported(*_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    answers = {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetHandleByUUID": lambda uuid: uuid,
        "nvmlDeviceGetPowerUsage": lambda _: 250_000,
        "nvmlDeviceGetCurrentClocksEventReasons": unsupported,
        "nvmlDeviceGetCurrentClocksThrottleReasons": lambda _: (
            pynvml.nvmlClocksEventReasonGpuIdle | pynvml.nvmlClocksEventReasonSwPowerCap
        ),
        "nvmlDeviceGetComputeRunningProcesses": lambda _: [1, 2, 3, 4],
        "nvmlDeviceGetClockInfo": lambda _, clock: {pynvml.NVML_CLOCK_SM: 1980, pynvml.NVML_CLOCK_MEM: 2619}[clock],
        "nvmlDeviceGetTemperature": unsupported,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, name, answer)
    assert Nvml("1234").read(own_processes=3) == Telemetry(
        clock_mhz=1980, memory_clock_mhz=2619, power_w=250, throttle_reasons=("power cap",), other_processes=1
    )


def test_cpu_reports_time_that_a_hypervisor_took(monkeypatch):
    readings = iter([(0, 0), (1, 4), (6, 104), (46, 204)])
    monkeypatch.setattr("kaudit.auditor.files.machine.stolen_ticks", lambda cores: next(readings))
    with closing(CpuDevice()) as device:
        assert [bool(device.telemetry(0).throttle_reasons) for _ in range(3)] == [False, False, True]


def test_buffer_keeps_its_size_on_a_python_built_without_memory_files(context, monkeypatch):
    monkeypatch.delattr("os.memfd_create", raising=False)
    monkeypatch.delattr("fcntl.F_ADD_SEALS", raising=False)
    buffer = context.device.allocate(4096)
    with pytest.raises(PermissionError):
        os.ftruncate(buffer.descriptors[0], 0)
    buffer.release()
