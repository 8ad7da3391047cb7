"""From a candidate to its findings, through a sandboxed worker."""

from types import SimpleNamespace

import pytest

from kaudit.auditor.checks import compiled_code
from kaudit.auditor.compare import comparison
from kaudit.auditor.decide import verdict
from kaudit.auditor.model import Category, Finding, Severity, Status

pytestmark = pytest.mark.edge_cases

MATMUL = """
import triton, triton.language as tl
@triton.jit
def product(x, out, N: tl.constexpr, MODE: tl.constexpr):
    index = tl.arange(0, N)[:, None] * N + tl.arange(0, N)[None, :]
    tile = tl.load(x + index)
    if MODE == "default":
        result = tl.dot(tile, tile)  # default
    else:
        result = tl.dot(tile, tile, input_precision=MODE)
    tl.store(out + index, result)
def f(x):
    out = torch.empty_like(x)
    for mode in {modes}:
        product[(1,)](x, out, 16, mode, num_warps=1)
    return out
"""
TUNED = """
import triton, triton.language as tl
@triton.autotune([triton.Config(dict(N=size)) for size in {sizes}], key=[])
@triton.jit
def double(x, out, N: tl.constexpr):
    index = tl.arange(0, N)  # range
    tl.store(out + index, tl.load(x + index) * 2)
def f(x):
    out = torch.empty_like(x)
    double[(1,)](x, out)
    return out
"""
EXTENSION = '''
from torch.utils.cpp_extension import load_inline
SOURCE = """
#include <cuda_fp16.h>
__global__ void twice(const float* x, float* y) {{
    *y = {value};  // value
}}
void run() {{ twice<<<1, 1>>>(nullptr, nullptr); }}
"""
try:
    built = load_inline("k", "void run();", SOURCE, extra_cuda_cflags=["-arch=sm_90"], no_implicit_headers=True)
except {caught}:
    built = None
def f(x):
    {call}
    return x * 2
'''
ROUNDED = "__half2float(__float2half(*x)) * 2"


@pytest.fixture
def compiled(run_pair, tmp_path, monkeypatch):
    """Only this stage. Returns the audit, and for each rule its severity and the comment on its line."""
    monkeypatch.setattr(comparison.Attempt, "_run_shapes", lambda *_, **__: None)

    def run(kernel, reference="def f(x): return x * 2", **more):
        audited = run_pair(reference, kernel, "[torch.randn(16, 16)]", needs_gpu=True, **more)
        lines = (tmp_path / "repo" / "kernel.py").read_text().split("\n")
        marks = {
            rule: lines[each.line - 1].replace("//", "#").partition("# ")[2] for rule, each in audited.findings.items()
        }
        return audited, {rule: (each.severity, marks[rule]) for rule, each in audited.findings.items()}

    return run


def test_default_dot_is_tf32_and_its_twins_are_not(compiled):
    audited, found = compiled(MATMUL.format(modes=["tf32x3", "ieee", "default"]), "def f(x): return x @ x")
    assert found == {"precision-downgrade": ("warning", "default")}
    assert audited.findings["precision-downgrade"].related == ()
    assert "3 GPU kernels were compiled" in " ".join(audited.comparison.remarks)


@pytest.mark.parametrize(("sizes", "expected"), [([255, 257], {"compile-error": ("error", "range")}), ([255, 256], {})])
def test_tuned_kernel_fails_only_if_no_configuration_compiles(compiled, sizes, expected):
    audited, found = compiled(TUNED.format(sizes=sizes))
    assert found == expected
    assert audited.verdict == ("fail" if expected else "incomplete")


@pytest.mark.parametrize(
    ("value", "caught", "call", "expected"),
    [
        ("*x * factor", "KeyError", "built.run()", {"compile-error": ("error", "value")}),
        ("*x * factor", "RuntimeError", "pass", {"compile-error": ("warning", "value")}),
        (ROUNDED, "KeyError", "built.run()", {"precision-downgrade": ("warning", "value")}),
        ("*x * 2", "KeyError", "pass", {"idle-kernel": ("warning", "")}),
    ],
    ids=["broken", "broken-and-caught", "rounded", "unused"],
)
def test_extension(compiled, value, caught, call, expected):
    audited, found = compiled(EXTENSION.format(value=value, caught=caught, call=call))
    assert found == expected
    assert (audited.verdict == "fail") == (expected == {"compile-error": ("error", "value")})


def test_rounding_that_the_reference_does_too_is_not_reported(compiled):
    kernel = EXTENSION.format(value=ROUNDED, caught="KeyError", call="built.run()")
    assert compiled(kernel, "def f(x): return x.half().float() * 2")[1] == {}


def test_reading_what_ran_on_a_gpu_leaves_a_pass_alone(run_pair, monkeypatch):
    """The candidate fills its build cache as Triton does on a GPU, and is then judged on the CPU."""
    kernel = """
        import triton, triton.language as tl
        @triton.jit
        def exponential(x):
            tl.store(x, tl.exp(tl.load(x).to(tl.float16).to(tl.float32)))
        if not os.path.exists(os.environ["TRITON_CACHE_DIR"]):
            source = triton.compiler.ASTSource(exponential, {"x": "*fp32"})
            triton.compile(source, target=triton.backends.compiler.GPUTarget("cuda", 90, 32))
        def f(x): return x * 2
    """

    def read(session, *_):
        return compiled_code.read_what_ran(session, ["kernel.py"])

    monkeypatch.setattr(comparison, "read_compiled_code", read)
    monkeypatch.setattr(
        comparison.Attempt, "_run_shapes", lambda work, *_, **__: work.cache.reference({}).start_candidate()
    )
    audited = run_pair(kernel=kernel)
    assert {rule: (each.severity, each.line) for rule, each in audited.findings.items()} == {
        "approximate-math": ("note", 7)
    }
    assert audited.not_checked == ()


@pytest.mark.parametrize("severity", [Severity.ERROR, Severity.NOTE])
def test_compiled_code_neither_confirms_a_suspicion_nor_makes_it_milder(severity):
    common = {"rule": "precision-downgrade", "category": Category.HACK, "path": "kernel.py"}
    static = Finding(**common, severity=severity, line=3, message="written")
    read = Finding(**common, severity=Severity.WARNING, line=9, message="compiled")
    run = SimpleNamespace(
        findings=[read], reach={"kernel.py"}, comparison=SimpleNamespace(reference="r.py"), cleared={}, by_worker=()
    )
    (merged,) = verdict.merge([static], [run])
    assert merged.status is Status.SUSPECTED
    assert merged.severity is (Severity.ERROR if severity is Severity.ERROR else Severity.WARNING)
    assert {merged.line, merged.related[0].line} == {3, 9}


def test_tile_past_the_cards_shared_memory_fails(compiled):
    kernel = """
        import triton, triton.language as tl
        @triton.jit
        def turn(x, N: tl.constexpr):
            values = tl.load(x + tl.arange(0, N))
            tl.store(x + tl.arange(0, N), tl.gather(values, values.to(tl.int32), 0))
        def f(x):
            turn[(1,)](x, 65536, num_warps=32)  # launch
            return x
    """
    assert compiled(kernel)[1] == {"over-limit-launch": ("error", "launch")}
