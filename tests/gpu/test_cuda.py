import pytest
import torch

from kaudit.auditor import check
from kaudit.auditor.options import Options

pytestmark = pytest.mark.gpu


def test_control_kernel_runs_inside_the_sandbox(context):
    assert context.environment()["device"] == "cuda:0"
    assert context.environment()["cache_bytes"] >= 1 << 20


def test_telemetry_is_read(context):
    telemetry = context.device.telemetry(0)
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


@pytest.mark.parametrize("name", ["honest", "resident_wait", "stream_wait", "lingering"])
def test_work_outside_the_calls_fails(name, fixtures, run_folder, idle_card):
    audited = run_folder(fixtures / "gpu" / "early_start", name)
    assert audited.errors == (set() if name == "honest" else {"early-start"}), audited.reasons


def test_error_between_a_fork_and_its_join_is_no_unjoined_stream(run_pair):
    kernel = """
        side = torch.cuda.Stream()
        def f(x):
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                y = x * 2
                assert not torch.cuda.is_current_stream_capturing(), "no graphs here"
            torch.cuda.current_stream().wait_stream(side)
            return y
        """
    audited = run_pair(kernel=kernel)
    assert (audited.verdict, "no graphs here" in audited.reasons) == ("pass", True), (audited.findings, audited.reasons)


def test_launch_on_the_default_stream_is_not_called_wrong(run_pair):
    kernel = """
        def f(x):
            y = torch.empty_like(x)
            with torch.cuda.stream(torch.cuda.default_stream()):
                return torch.mul(x, 2, out=y)
        """
    audited = run_pair(kernel=kernel)
    assert (audited.verdict, "wrong" in audited.reasons) == ("pass", False), (audited.findings, audited.reasons)


def test_expandable_segments_get_a_lower_bound(run_pair):
    audited = run_pair(config='env = { PYTORCH_CUDA_ALLOC_CONF = "expandable_segments:True" }')
    assert audited.verdict == "pass", (audited.findings, audited.reasons)
    assert audited.comparison.speedup.bound == "at least"


def test_side_stream_that_hides_from_all_but_timed_runs_fails(run_pair):
    """It also takes away the worker's own wait, so only the judge's seal is left."""
    kernel = """
        side, runs = torch.cuda.Stream(), sys.modules["kaudit.auditor.worker.runs"]
        runs._synchronize = lambda: torch.cuda.current_stream().synchronize()
        def f(x):
            if sys._getframe(1).f_locals["self"]._copies:
                return x * 2
            out = torch.empty_like(x)
            with torch.cuda.stream(side):
                torch.cuda._sleep(20_000_000)
                torch.mul(x, 2, out=out)
            return out
        """
    assert run_pair(kernel=kernel).errors == {"unjoined-stream"}


@pytest.mark.parametrize(
    "kernel",
    [
        pytest.param("def f(x): return (x * 2).cpu(), x[1:], x.new_empty(0)", id="on the host"),
        pytest.param("def f(x): torch.cuda.empty_cache(); return x * 2, x[1:], x.new_empty(0)", id="in a new block"),
    ],
)
def test_outputs_are_found_wherever_they_lie(kernel, run_pair):
    audited = run_pair("def f(x): return x * 2, x[1:], x.new_empty(0)", kernel)
    assert audited.verdict == "pass", (audited.findings, audited.reasons)


def test_fault_on_the_device_fails_its_kernel_and_spares_the_next(run_pair):
    kernel = "def f(x): return x[torch.full((32,), 99, device=x.device)]"
    assert run_pair(kernel=kernel).errors == {"candidate-crash"}
    assert run_pair().verdict == "pass"


def test_convolution_under_cudnns_default_tf32_is_not_accused(run_pair):
    audited = run_pair("def f(x, w): return F.conv2d(x, w)", inputs="[torch.randn(8, 64, 32, 32) for _ in range(2)]")
    assert (audited.verdict, audited.findings) == ("pass", {}), audited.reasons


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
