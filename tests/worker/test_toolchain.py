"""Faults of the machine are told from the kernel's, and builds and flags are as the task's own harness has them."""

import subprocess
import sysconfig
from types import SimpleNamespace

import pytest
import torch
from torch.utils import cpp_extension

from kaudit.auditor.checks.fuzzer import Fuzzer
from kaudit.auditor.checks.precision import full_precision_reference
from kaudit.auditor.checks.process_state import check_matmul_precision
from kaudit.auditor.checks.shape_run import ShapeRun
from kaudit.auditor.config.cards import find_card
from kaudit.auditor.files import embedded
from kaudit.auditor.ipc.recipe import Recipe
from kaudit.auditor.judge.reference import outputs_of
from kaudit.auditor.tasks.definitions import Spec
from kaudit.auditor.worker.errors import describe_error
from kaudit.auditor.worker.formats.solutions import _build


def build_log(line):
    return RuntimeError(f"Error building extension 'k': [1/2] nvcc -c k.cu\nFAILED: k.o\n{line}\nninja: build stopped")


@pytest.mark.parametrize(
    ("error", "cure"),
    [
        (RuntimeError("Failed to find C compiler. Please specify via CC environment variable"), "Install the compiler"),
        (FileNotFoundError(2, "No such file or directory", "/opt/bin/gcc-12"), "Install the compiler"),
        (build_log("/bin/sh: 1: c++: not found"), "Install the compiler"),
        (build_log("gcc: fatal error: cannot execute 'cc1plus': execvp: No such file"), "Install the compiler"),
        (build_log("x.h:12:10: fatal error: Python.h: No such file or directory"), "Python's headers"),
        (subprocess.CalledProcessError(1, "cc", stderr=b"fatal error: 'Python.h' file not found"), "Python's headers"),
        (build_log("nvcc fatal   : Unsupported gpu architecture 'sm_70'"), "'sm_70'. This CUDA toolkit"),
        (build_log("k.cu:1:10: fatal error: cutlass/cutlass.h: No such file or directory"), "CUTLASS_DIR"),
        (build_log("k.cu:1:10: fatal error: cuda_runtime.h: No such file or directory"), "CUDA_HOME"),
        (build_log("/usr/bin/ld: cannot find -lcuda: No such file or directory"), "LIBRARY_PATH"),
        (build_log("#error -- unsupported GNU version! gcc versions later than 13"), "Set CC and CXX"),
        (ImportError("libcudart.so.12: cannot open shared object file: No such file"), "LD_LIBRARY_PATH"),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), "GPU is full"),
        (RuntimeError("cuDNN error: CUDNN_STATUS_ALLOC_FAILED"), "GPU is full"),
        (RuntimeError("CUDA error: no kernel image is available for execution on the device"), "another GPU"),
        (RuntimeError("Unexpected error from cudaGetDeviceCount(). Error 304: OS call failed"), "TORCH_CUDA_ARCH_LIST"),
    ],
)
def test_fault_of_the_machine_has_a_cure_even_when_wrapped(error, cure):
    wrapped = RuntimeError("the backend failed")
    wrapped.__cause__ = error
    for said in (describe_error(error, None), describe_error(wrapped, None)):
        assert (said["outcome"], cure in said["message"]) == ("lacking", True), said


@pytest.mark.parametrize(
    "error",
    [
        build_log('k.cu(3): error: identifier "cutlass" is undefined'),
        build_log("k.cu:1:10: fatal error: my_cuda.h: No such file or directory"),
        build_log("cc1plus: fatal error: kernel.cc: No such file or directory"),
        build_log("/usr/bin/ld: cannot find -lmine"),
        ImportError("k.so: undefined symbol: launch"),
        RuntimeError("CUDA error: CUBLAS_STATUS_INVALID_VALUE when calling `cublasSgemm`"),
        RuntimeError("CUDA error: an illegal memory access was encountered"),
    ],
)
def test_fault_of_the_kernel_stays_its_own(error):
    assert describe_error(error, None)["outcome"] == "raised"


@pytest.mark.parametrize(("headers", "cure"), [(True, "working C compiler"), (False, "Python's headers")])
def test_triton_says_nothing_of_why_its_launcher_was_not_built(headers, cure, monkeypatch, tmp_path):
    build = pytest.importorskip("triton.runtime.build")
    monkeypatch.setenv("CC", "false")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    with pytest.raises(subprocess.CalledProcessError) as raised:
        build.compile_module_from_src("int x;", "launcher")
    (tmp_path / ("Python.h" if headers else "other.h")).touch()
    monkeypatch.setattr(sysconfig, "get_path", lambda _: str(tmp_path))
    said = describe_error(raised.value, None)
    assert (said["outcome"], cure in said["message"]) == ("lacking", True)


def test_kernel_cannot_pass_by_declining_fuzz_cases(prepare):
    kernel = """
        def f(x):
            if x.min() < 0:
                raise RuntimeError("CUBLAS_STATUS_ALLOC_FAILED")
            return x
    """
    reference, recorder = prepare("def f(x): return x.relu()", kernel, "[torch.rand(64)]")
    (fuzzer := Fuzzer(ShapeRun(reference))).trial(Recipe(distribution="normal"))
    recorder.take(fuzzer.seen)
    (gap,) = recorder.not_checked
    assert (recorder.failed, gap.required, "The GPU is full" in gap.reason) == (False, True, True)


@pytest.mark.parametrize(
    ("card", "options", "flags"),
    [
        ("B200", None, ["-gencode=arch=compute_100a,code=sm_100a"]),
        ("H100", {}, ["-gencode=arch=compute_90a,code=sm_90a", "-O3", "--use_fast_math"]),
        ("A100", {"cuda_cflags": ["-O2"]}, ["-gencode=arch=compute_80,code=sm_80", "-O2"]),
        ("H100", {"cuda_cflags": ["-arch=sm_80"]}, ["-arch=sm_80"]),
    ],
)
def test_sol_execbench_build_gets_cutlass_and_the_cards_architecture(card, options, flags, monkeypatch, tmp_path):
    (tmp_path / embedded.inner_path("solution.json", "")).mkdir()
    monkeypatch.setenv("CUTLASS_DIR", "/opt/cutlass")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: find_card(card).capability)
    monkeypatch.setattr(cpp_extension, "load", lambda *_, **given: given)
    spec = Spec(entry_point="k.cu::run", languages=["cutlass"], compile_options=options)
    given = _build(SimpleNamespace(root=tmp_path), "solution.json", spec)
    assert given["extra_cuda_cflags"] == flags
    assert given["extra_include_paths"][1:] == ["/opt/cutlass/include", "/opt/cutlass/tools/util/include"]
    assert "-lcuda" in given["extra_ldflags"]


def test_hopper_cards_differ_in_their_cache():
    assert [find_card(name).cache_bytes >> 20 for name in ("H100", "H200")] == [50, 60]


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="needs torch 2.9")
@pytest.mark.parametrize("owner", ["torch.backends", "torch.backends.mkldnn.conv"])
def test_strict_variant_undoes_the_newer_precision_setting(owner, prepare):
    reference = f"""
        {owner}.fp32_precision = "tf32"
        def f(x):
            b = torch.backends
            ops = b.cuda.matmul, b.cudnn.conv, b.cudnn.rnn, b.mkldnn.matmul, b.mkldnn.conv, b.mkldnn.rnn
            return torch.tensor([op.fp32_precision == "tf32" for op in ops])
    """
    reference, _ = prepare(reference)
    (strict,) = outputs_of(full_precision_reference(reference), reference.declared)
    assert (bool(reference.expected[0].any()), bool(strict.any())) == (True, False)


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="needs torch 2.9")
def test_newer_precision_setting_is_seen_in_a_kernel(prepare):
    kernel = "torch.backends.cuda.matmul.fp32_precision = 'tf32'\ndef f(x): return x @ x.T"
    reference, recorder = prepare("def f(x): return x @ x.T", kernel)
    recorder.take(check_matmul_precision(ShapeRun(reference)))
    assert recorder.findings["global-backend-flag"].fails
