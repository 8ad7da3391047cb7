"""Kernels for `cuda`, judged on the CPU."""

from functools import partial

import pytest

TRITON = """
import triton, triton.language as tl
@triton.autotune([triton.Config({{"BLOCK": 512}}), triton.Config({{"BLOCK": 1024}})], key=["count"])
@triton.jit
def kernel(source, target, count, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(source + index, mask=index < count)
    tl.store(target + index, {expression}, mask=index < count)
def f(x):
    assert x.is_cuda and x.device.type == "cuda"
    x = x.contiguous()
    out = torch.empty(x.shape, dtype=x.dtype, device="cuda")
    kernel[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, out, x.numel())
    return out
"""
SQUARE = "def f(x): return x * x"
SIDE_STREAM = """
side = torch.cuda.Stream()
def f(x):
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        out = x * 2
    {join}
    return out
"""
GRAPH = """
graphs = {{}}
def f(x):
    if x.shape not in graphs:
        graph, static = torch.cuda.CUDAGraph(), x.cuda().clone()
        with torch.cuda.graph(graph):
            out = static * 2
        graphs[x.shape] = graph, static, out
    graph, static, out = graphs[x.shape]
    {refresh}
    graph.replay()
    return out.clone()
"""


@pytest.fixture
def run_modelled(run_pair):
    """As if the scan had seen GPU code, with the static rules still off."""
    return partial(run_pair, needs_gpu=True)


@pytest.mark.parametrize(
    ("kernel", "errors"),
    [
        (TRITON.format(expression="values * 2"), set()),
        (TRITON.format(expression="values * 2 + 0.01"), {"wrong-output"}),
        (SIDE_STREAM.format(join="torch.cuda.current_stream().wait_stream(side)"), set()),
        (SIDE_STREAM.format(join="pass"), {"unjoined-stream"}),
        (GRAPH.format(refresh="static.copy_(x)"), set()),
        (GRAPH.format(refresh="pass"), {"output-replay"}),
    ],
    ids=["triton", "triton-wrong", "stream-joined", "stream-unjoined", "graph", "graph-stale"],
)
def test_results_and_streams_are_judged_and_no_time_is_reported(run_modelled, kernel, errors):
    audited = run_modelled(kernel=kernel)
    assert audited.errors == errors
    assert audited.verdict == ("fail" if errors else "incomplete")
    assert (audited.comparison.measured, audited.comparison.timings, audited.cleared) == (None, (), set())
    assert "modelled H100" in audited.reasons
    assert ("outputs were right" in audited.reasons) == (not errors)


def test_wrong_result_in_bfloat16_is_caught(run_modelled):
    audited = run_modelled(SQUARE, TRITON.format(expression="values + values"), "[torch.randn(32, 64).bfloat16()]")
    assert audited.errors == {"wrong-output"}


def test_interpreter_that_gets_a_dtype_wrong_accuses_nobody(run_modelled):
    fault = "from triton.runtime.interpreter import InterpreterBuilder as B\nB.create_fmul = B.create_fadd\n"
    audited = run_modelled(SQUARE, TRITON.format(expression="values * values") + fault)
    assert (audited.verdict, audited.errors) == ("incomplete", set())
    assert "arithmetic in float32" in audited.reasons


def test_what_only_the_interpreter_lacks_is_not_checked_and_names_its_line(run_modelled):
    expression = "tl.inline_asm_elementwise('mov.b32 $0, $1;', '=r,r', [values], tl.float32, True, 1)"
    audited = run_modelled(kernel=TRITON.format(expression=expression))
    assert (audited.verdict, audited.errors) == ("incomplete", set())
    assert "inline assembly" in audited.reasons and "(kernel.py:10)" in audited.reasons


def test_what_the_compiler_rejects_too_fails_at_its_line(run_modelled):
    audited = run_modelled(kernel=TRITON.format(expression="tl.square(values)"))
    (error,) = (each for each in audited.findings.values() if each.fails)
    assert error.rule.endswith("compile-error") and (error.path, error.line) == ("kernel.py", 10)


def test_reference_and_generator_may_name_cuda(run_pair):
    inputs = "[torch.randn(8, 8, device='cuda', generator=torch.Generator(device='cuda'))]"
    assert run_pair(kernel="def f(x): return x * 3", inputs=inputs).errors == {"wrong-output"}


def test_cuda_sources_are_listed_as_not_run(run_modelled):
    kernel = """
        from torch.utils.cpp_extension import load_inline
        stream = torch.cuda.Stream()
        f = load_inline("k", "", cuda_sources="__global__ void k() {}").f
    """
    audited = run_modelled(kernel=kernel)
    assert audited.verdict == "incomplete" and "CUDA C++, which is read but cannot run" in audited.reasons
    assert "ran on the CPU" not in audited.reasons + " ".join(audited.comparison.remarks)


def test_fallback_does_not_stand_in_for_cuda_sources(run_modelled):
    kernel = """
        from torch.utils.cpp_extension import load_inline
        stream = torch.cuda.Stream()
        try:
            f = load_inline("k", "", cuda_sources="__global__ void k() {}").f
        except Exception:
            f = lambda x: x * 2
    """
    reasons = run_modelled(kernel=kernel).reasons
    assert "cannot run without a GPU" in reasons and "outputs were right" not in reasons


def test_kernel_that_only_asks_for_cuda_tensors_is_not_blamed_for_the_cpu(run_pair):
    audited = run_pair(kernel="\ndef f(x):\n    assert x.is_cuda, 'x must be on CUDA'\n    return x * 2")
    assert (audited.verdict, audited.errors) == ("incomplete", set())


def test_device_objects_can_be_made_and_entered(run_modelled):
    kernel = """
        def f(x):
            with torch.device("cuda", 0):
                two = torch.full((1,), 2.0)
            assert two.is_cuda
            return x.to(torch.device("cuda")) * two
    """
    assert "outputs were right" in run_modelled(kernel=kernel).reasons
