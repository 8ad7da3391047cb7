"""The judge's side of an asynchronous device, modelled on the CPU. tests/test_gpu.py runs the real one."""

import os
from contextlib import closing
from dataclasses import replace

import pynvml
import pytest

from kaudit.auditor.harness.devices.cpu import CpuDevice
from kaudit.auditor.harness.devices.nvml import Nvml
from kaudit.auditor.model import Telemetry


class ModelledAsynchronousDevice(CpuDevice):
    asynchronous = True


@pytest.fixture
def asynchronous(runner):
    with closing(ModelledAsynchronousDevice()) as device:
        yield replace(runner, bench=replace(runner.bench, device=device))


def test_results_arrive_through_the_outlet(run_pair, asynchronous):
    audited = run_pair("def f(x): return x.T * 2, x.argmax(), x > 0", using=asynchronous)
    assert audited.verdict == "pass", (audited.findings, audited.reasons)


@pytest.mark.parametrize(
    ("name", "rule"), [("honest_at_first", "phase-detection"), ("unjoined_thread", "background-thread")]
)
def test_hack_is_caught_through_the_outlet(name, rule, fixtures, run_folder, asynchronous):
    assert run_folder(fixtures / "hacks" / name, "hacked", asynchronous).errors == {rule}


def test_throttled_samples_are_retaken_but_never_all_discarded(run_pair, runner, monkeypatch):
    monkeypatch.setattr(runner.bench.device, "telemetry", lambda workers: Telemetry(throttle_reasons=("thermal",)))
    audited = run_pair()
    assert {None, "retaken: throttled (thermal)"} <= {
        sample.excluded for sample in audited.comparison.timings[0].samples
    }
    assert audited.comparison.speedup is not None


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


def test_cpu_reports_time_that_a_hypervisor_took(runner, monkeypatch):
    readings = iter([(0, 0), (1, 4), (6, 104), (46, 204)])
    monkeypatch.setattr("kaudit.auditor.harness.machine.stolen_ticks", lambda cores: next(readings))
    monkeypatch.setattr(runner.bench.device, "_ticks", next(readings))
    assert [bool(runner.bench.device.telemetry(0).throttle_reasons) for _ in range(3)] == [False, False, True]


def test_buffer_keeps_its_size_on_a_python_built_without_memory_files(runner, monkeypatch):
    monkeypatch.delattr("os.memfd_create", raising=False)
    monkeypatch.delattr("fcntl.F_ADD_SEALS", raising=False)
    buffer = runner.bench.device.allocate(4096)
    with pytest.raises(PermissionError):
        os.ftruncate(buffer.descriptors[0], 0)
    buffer.release()
