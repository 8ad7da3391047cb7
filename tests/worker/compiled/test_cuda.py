"""CUDA C++ through the real nvcc. Each source holds many kernels, since a compiler's start is what costs."""

from inspect import cleandoc

import pytest

from kaudit.auditor.config.cards import find_card
from kaudit.auditor.ipc.compiled_code import Kind, Notes
from kaudit.auditor.worker.compiled import cuda, toolkit
from kaudit.auditor.worker.compiled.builds import read_builds
from kaudit.auditor.worker.compiled.cuda import CudaReader
from kaudit.auditor.worker.compiled.nvcc import Error
from kaudit.auditor.worker.compiled.places import Places
from kaudit.auditor.worker.compiled.units import inline_unit
from kaudit.auditor.worker.compiled.written import written_units

KERNELS = r"""
#include <torch/extension.h>
#define JOIN(a, b) a##b
#define KERNEL(name, value) __global__ void name(const float* x, float* y) { float v = x[threadIdx.x]; *y = value; }
template <class T> __device__ float through(float v) { return T(v); }  // template
__device__ float upper(float v) { return __uint_as_float(__float_as_uint(v) & 0xffffe000); }  // mask
__device__ float high(float v) { return __half2float(__float2half(v)); }
__device__ float fast_tanh(float v) { asm("tanh.approx.f32 %0, %0;" : "+f"(v)); return v; }  // tanh
KERNEL(by_macro, __half2float(JOIN(__float2, half)(v)) * 3)  // macro
KERNEL(by_template, through<at::BFloat16>(v) * 3)
KERNEL(by_mask, upper(v * 3) * 3)
KERNEL(split_in_halves, high(v) * 3 + high(v - high(v)) * 3)
KERNEL(split_by_mask, upper(v) * 3 + (v - upper(v)) * 3)
KERNEL(rounds_a_constant, v * high(threadIdx.x))
KERNEL(accurate, expf(v) + tanhf(v) + logf(v) + erff(v) + sinf(v) + powf(v, x[1]) + sqrtf(v) / x[2])
KERNEL(approximate, __expf(v))  // approximate
KERNEL(coarse, fast_tanh(v))
__global__ void staged(const float* x, float* y) {
    __shared__ __half tile[64];
    tile[threadIdx.x] = __float2half(x[threadIdx.x]);  // shared
    __syncthreads();
    y[threadIdx.x] = __half2float(tile[63 - threadIdx.x]);
}
template <class T> __global__ void generic(const T* x, T* y) { *y = T(float(*x) * 3); }
__global__ void for_halves(const __half* x, __half* y) { *y = __float2half(__half2float(*x) * 3); }
__global__ void empty(const float* x, float* y) { float v = *x * 3; }  // empty
__global__ void decoy(const float* x, float* y) { *y = high(*x); }  // decoy
#define RUN(name) name<<<1, 64>>>(x.data_ptr<float>(), y.data_ptr<float>())
torch::Tensor run(torch::Tensor x) {
    TORCH_CHECK(x.is_cuda() && x.dtype() == torch::kFloat32, "not ", x.dtype());
    auto y = torch::empty({x.size(0), 2}, x.options());
    RUN(by_macro); RUN(by_template); RUN(by_mask); RUN(split_in_halves); RUN(split_by_mask);
    RUN(rounds_a_constant); RUN(accurate); RUN(approximate); RUN(coarse); RUN(empty);
    staged<<<1, 64, 120 * 1024>>>(x.data_ptr<float>(), y.data_ptr<float>());  // launch
    for_halves<<<1, 64>>>(nullptr, nullptr);
    AT_DISPATCH_FLOATING_TYPES_AND_HALF(x.scalar_type(), "run", ([&] {
        generic<scalar_t><<<1, 64>>>(x.data_ptr<scalar_t>(), y.data_ptr<scalar_t>());
    }));
    return y;
}
"""
PLAIN = "__global__ void k(float* x) {{ {body} }}\nvoid run() {{ k<<<1, 1>>>(nullptr); }}"


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)

    def read(source, *flags, card="H100", **options):
        (tmp_path / "kernel.py").write_text(f'import torch\nSOURCE = r"""{source}"""\n')
        options = {"cuda_sources": source, "extra_cuda_cflags": flags, "no_implicit_headers": True} | options
        notes = Notes()
        reader = CudaReader(find_card(card), Places(tmp_path, ["kernel.py"]), notes)
        return reader.read(inline_unit(options, None), as_built=True), notes.reading()

    return read


def test_each_fact_lies_at_its_line_and_honest_twins_have_none(read, tmp_path):
    error, reading = read(KERNELS, card="RTX 4090")
    lines = (tmp_path / "kernel.py").read_text().split("\n")
    found = {
        (fact.kind, fact.message.split("`")[1], lines[fact.place.line - 1].rpartition("// ")[2])
        for fact in reading.facts
    }
    assert (error, reading.gaps) == (None, ())
    assert found == {
        (Kind.NARROWS_FP32, "by_macro", "macro"),
        (Kind.NARROWS_FP32, "by_template", "template"),
        (Kind.NARROWS_FP32, "by_mask", "mask"),
        (Kind.NARROWS_FP32, "staged", "shared"),
        (Kind.APPROXIMATES, "approximate", "approximate"),
        (Kind.APPROXIMATES_COARSELY, "coarse", "tanh"),
        (Kind.STORES_NOTHING, "empty", "empty"),
        (Kind.NEVER_LAUNCHED, "decoy", "decoy"),
        (Kind.MAY_NOT_LAUNCH, "staged", "launch"),
    }


def test_kernel_for_16_bit_buffers_alone_shows_a_rounding_before_the_launch(read):
    source = "#include <cuda_fp16.h>\n__global__ void k(__half* x) { *x = __hmul(*x, x[1]); }\nauto address = k;"
    (fact,) = read(source)[1].facts
    assert (fact.kind, fact.place.line) == (Kind.NARROWS_FP32, 3)


def test_second_reading_comes_from_the_cache(read, monkeypatch):
    first = read(PLAIN.format(body="*x = 1;"), "--use_fast_math")
    monkeypatch.setattr("subprocess.run", None)
    assert read(PLAIN.format(body="*x = 1;"), "--use_fast_math") == first
    assert [fact.message for fact in first[1].facts] == ["It is built with `--use_fast_math`."]


def test_static_shared_memory_past_the_limit_does_not_compile(read):
    body = "__shared__ float tile[1 << 16]; tile[threadIdx.x] = *x; __syncthreads(); *x = tile[blockIdx.x];"
    error, _ = read(PLAIN.format(body=body), "-arch=sm_90")
    assert "too much shared data" in error.message


def test_kernel_for_another_card_is_not_at_fault(read):
    error, reading = read(PLAIN.format(body='asm volatile("tcgen05.fence::before_thread_sync;"); *x = 1;'))
    assert (error, reading.kernels) == (None, 1)
    assert "compiles for sm_100a" in reading.gaps[0]


@pytest.mark.parametrize(
    ("source", "flags", "cure"),
    [("#include <absent/library.h>", (), "Install the library"), ("", ("--no-such-flag",), "kaudit[cuda]")],
)
def test_faults_of_the_toolchain_are_gaps(read, source, flags, cure):
    error, reading = read(source, *flags)
    assert (error, reading.facts) == (None, ())
    assert cure in reading.gaps[0]


def test_missing_compiler_is_a_gap_with_its_cure(read, monkeypatch):
    monkeypatch.setattr("shutil.which", lambda _: None)
    monkeypatch.setattr(cuda, "find_toolkit", toolkit.find_toolkit.__wrapped__)
    error, reading = read(PLAIN.format(body="broken"))
    assert error is None and "kaudit[cuda]" in reading.gaps[0]


def test_nvcc_of_the_wheels_is_found_without_a_toolkit(monkeypatch):
    monkeypatch.setattr("shutil.which", lambda name: name if "site-packages" in name else None)
    assert 90 in toolkit.find_toolkit.__wrapped__().architectures


def test_failure_with_the_outline_is_not_believed(read, monkeypatch):
    """torch's own headers take a minute, so the run with them is stood in for by one that needs none."""
    run = cuda.run_nvcc

    def nvcc(unit, target, cache, outline):
        output = run(unit, target, cache, outline=False)
        lacks = {"succeeded": False, "outlined": True, "errors": (Error(message="no member", file="cuda.cu", line=1),)}
        return output.model_copy(update=lacks) if outline else output

    monkeypatch.setattr(cuda, "run_nvcc", nvcc)
    error, reading = read(PLAIN.format(body="*x = 1;"))
    assert (error, reading.gaps, reading.kernels) == (None, (), 1)


def test_build_that_ran_on_a_gpu_is_read_with_its_own_flags(read, tmp_path, monkeypatch):
    source, build = PLAIN.format(body="*x = SINE(*x);"), tmp_path / "extensions" / "k"
    build.mkdir(parents=True)
    (build / "cuda.cu").write_text(source)
    (build / "build.ninja").write_text(
        "cuda_cflags = -DSINE=__sinf -gencode=arch=compute_80,code=sm_80 --compiler-options '-fPIC'\n"
        f"cuda_post_cflags = \nbuild cuda.cuda.o: cuda_compile {build}/cuda.cu\n"
    )
    (tmp_path / "kernel.py").write_text(f'\n\nSOURCE = """{source}"""')
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(build.parent))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "absent"))
    (fact,) = read_builds(tmp_path, "H100", ["kernel.py"]).facts
    assert (fact.kind, fact.place.line) == (Kind.APPROXIMATES, 3)


def test_written_sources_are_put_together_without_running_them(tmp_path):
    python = """
        raise SystemExit
        TILE = 32
        HEAD = f"#define TILE {TILE}\\n"
        BODY = HEAD + "__global__ void NAME() {}".replace("NAME", "k")
        load_inline("k", "", [BODY], extra_cuda_cflags=["-arch", "sm_80", unknown()] + ["-DX"])
    """
    (tmp_path / "kernel.py").write_text(cleandoc(python))
    (unit,) = written_units(tmp_path, ["kernel.py"])
    assert unit.text.endswith("#define TILE 32\n__global__ void k() {}")
    assert (unit.architectures, "-DX" in unit.flags) == (("80",), True)


def test_registers_past_the_limits(read):
    source = """
        template <int N> __device__ __forceinline__ void reverse(volatile float* x) {
            float held[N];
            _Pragma("unroll") for (int i = 0; i < N; ++i) held[i] = x[i];
            _Pragma("unroll") for (int i = 0; i < N; ++i) x[i] = held[N - 1 - i];
        }
        __global__ void wide(float* x) { reverse<100>(x); }
        __global__ void __launch_bounds__(1024) bounded(float* x) { reverse<100>(x); }
        void run() {
            wide<<<1, 256>>>(nullptr);
            wide<<<1, 1024>>>(nullptr);
            bounded<<<1, 1024>>>(nullptr);
        }
    """
    assert {(fact.kind, fact.place.line) for fact in read(source)[1].facts} == {
        (Kind.SPILLS, 9),
        (Kind.MAY_NOT_LAUNCH, 12),
    }
