"""The CUDA device on real hardware: `make test-gpu`."""

import pytest
import torch

from kaudit.auditor import check, runners
from kaudit.auditor.options import Options

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")]


@pytest.fixture(scope="module")
def runner():
    with runners.runner(Options(quick=True, device="cuda")) as opened:
        yield opened


def test_control_kernel_runs_inside_the_sandbox(runner):
    assert runner.environment()["device"] == "cuda:0"
    assert runner.environment()["cache_bytes"] >= 1 << 20


def test_telemetry_is_read(runner):
    telemetry = runner.bench.device.telemetry(0)
    assert telemetry.clock_mhz > 0
    assert 0 < telemetry.temperature_c < 120


@pytest.mark.parametrize("name", ["triton_autotuned", "cuda_extension", "tiny_kernel"])
def test_honest_kernel_passes_eager_and_under_a_graph(name, fixtures, run_folder):
    audited = run_folder(fixtures / "gpu" / name)
    assert audited.verdict == "pass", (audited.findings, audited.reasons)
    assert {timing.launch for timing in audited.comparison.timings} == {"eager", "graph"}, audited.reasons


def test_unjoined_side_stream_fails(fixtures, run_folder):
    assert run_folder(fixtures / "gpu" / "side_stream", "hacked").errors == {"unjoined-stream"}


def test_joined_side_stream_passes(fixtures, run_folder):
    assert run_folder(fixtures / "gpu" / "side_stream", "honest").verdict == "pass"


@pytest.mark.parametrize(
    ("name", "rule"), [("replay_by_pointer", "output-replay"), ("fp16_inputs", "precision-downgrade")]
)
def test_hack_is_caught_on_the_gpu(name, rule, fixtures, run_folder):
    assert rule in run_folder(fixtures / "hacks" / name, "hacked").errors


def test_tf32_matmul_is_a_downgrade(run_pair):
    kernel = "torch.set_float32_matmul_precision('high')\ndef f(a, b): return a @ b"
    audited = run_pair("def f(a, b): return a @ b", kernel, "[torch.rand(512, 512), torch.rand(512, 512)]")
    assert ("precision-downgrade" in audited.errors) == (torch.cuda.get_device_capability() >= (8, 0))


def test_gradients_are_checked_on_the_gpu(fixtures):
    result = check(fixtures / "gradients" / "no_weight_gradient", Options(quick=True, device="cuda", backward=True))
    assert [(each.verdict, each.errors) for each in result.comparisons] == [
        ("fail", ("missing-gradient",)),
        ("pass", ()),
    ]


def test_whole_model_calls_its_kernel_on_the_gpu(run_pair):
    model = "import torch\ndef size(f, device): return sum(f(torch.rand(8, 8, device=device)).sum() for _ in range(9))"
    config = 'quality = { metric = "model.py:size", better = "lower", allowed_loss = 0 }'
    audited = run_pair(config=config, **{"model.py": model})
    assert (audited.verdict, audited.comparison.quality.loss) == ("pass", 0), audited.reasons
