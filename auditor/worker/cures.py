"""The errors that come from the machine and not from the audited code, each with its cure."""

import re
import subprocess
import sysconfig
import traceback
from pathlib import Path

NEEDS_GPU = "Run on an NVIDIA GPU with a CUDA build of torch"
_HEADERS = "Install this Python's headers, such as the package python3-dev"
_TOOLKIT = "Install the CUDA toolkit, and set CUDA_HOME"


def _no_program(names: str) -> str:
    """As a shell says it, and as Python does."""
    return rf"(?<![\w.+])({names}): ((command )?not found|No such file)|No such file or directory: '(\S*/)?({names})'"


def _no_header(names: str) -> str:
    """As gcc and clang say it, and as nvcc does."""
    return rf"""[ '"]({names})(: No such file|' file not found)|cannot open source file "({names})\""""


_CURES = {
    r"Error 304|cudaErrorOperatingSystem|CUDA_ERROR_OPERATING_SYSTEM|OS call failed or operation not supported": (
        "A child process can start CUDA only where the sandbox may mount a /proc. "
        "Set TORCH_CUDA_ARCH_LIST so that a build need not ask the card, or run kaudit with CAP_SYS_ADMIN"
    ),
    r"not compiled with CUDA|No CUDA GPUs|no NVIDIA driver|0 active drivers|CUDA driver version is insufficient"
    r"|without ATen_cuda|instantiate dummy base class|not linked with support for cuda": NEEDS_GPU,
    r"CU[A-Z]+_(STATUS_)?ALLOC_FAILED|CUDNN_STATUS_\w+_ALLOCATION_FAILED|CUDA_ERROR_OUT_OF_MEMORY"
    r"|CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate|busy or unavailable": (
        "The GPU is full or in use. Free it, or set smaller `shapes`"
    ),
    r"Unsupported gpu architecture|is not defined for option 'gpu-(name|architecture)'|Unknown CUDA arch": (
        "This CUDA toolkit does not know that architecture. Set CUDA_HOME to one that does"
    ),
    r"no kernel image is available|not supported on \.target|requires \.target sm_": (
        "It is written or built for another GPU. Run it on that one"
    ),
    r"compiled with an unsupported toolchain|Unsupported \.version|mismatches the version that was used to compile"
    r"|The detected CUDA version": "Use a CUDA toolkit whose version matches torch and the driver",
    r"unsupported (GNU|clang) version|(less|greater) than the (minimum|maximum) required version by CUDA": (
        "Set CC and CXX to a compiler that this CUDA toolkit supports"
    ),
    rf"CUDA_HOME|nvcc not found|Cannot find (ptxas|cuobjdump|nvdisasm)|{_no_program('nvcc|ptxas|cicc')}": _TOOLKIT,
    _no_header(r"cuda(_runtime(_api)?|_fp16|_bf16)?\.h|crt/\w+\.h|nv/target"): _TOOLKIT,
    _no_header(r"(cutlass|cute)/[\w/.]+"): "Install CUTLASS, and set CUTLASS_DIR or CPLUS_INCLUDE_PATH",
    _no_header(r"(cublas|cudnn|cusparse|cusolver|curand|cufft|nccl|nvrtc)\w*\.h|(thrust|cub|cuda)/[\w/.]+|omp\.h"): (
        "Install that library's headers, and name their folder in CPLUS_INCLUDE_PATH"
    ),
    _no_header(r"Python\.h"): _HEADERS,
    r"libcuda\.so cannot found|cannot find -l(cu|nv|nccl|gomp|stdc)|\blib[\w+-]+\.so[\d.]*: cannot open shared object"
    r"|version `(GLIBCXX|GLIBC|CXXABI)_[\d.]+' not found": (
        "Install that library, and name its folder in LIBRARY_PATH and LD_LIBRARY_PATH"
    ),
    rf"Ninja is required|{_no_program('ninja')}": "Install ninja",
    r"Failed to find C compiler|No working C\+\+ compiler|'which', '\S*(c\+\+|g\+\+)|cannot execute .(cc1|as\b)|"
    + _no_program(r"(c\+\+|g\+\+|gcc|cc|clang(\+\+)?)(-\d+)?|make|cmake"): (
        "Install the compiler or build tool, or name it in CC and CXX"
    ),
    r"Killed signal terminated program": "The compiler ran out of memory. Set MAX_JOBS=1, or use a larger machine",
    r"No space left on device|Disk quota exceeded": "Free space in TMPDIR and KAUDIT_CACHE_DIR",
    r"\[Errno 18\]|Invalid cross-device link": "The sandbox allows links and renames across folders from Linux 5.19 on",
    r"\[Errno (1|13)\]": "The sandbox denied this. --allow-read PATH lets workers read more",
}


def find_cure(error: BaseException) -> tuple[str | None, str] | None:
    """The line that shows the machine's fault, if one does, and the cure. Libraries wrap errors, so causes count."""
    chain = [error]
    while (cause := chain[-1].__cause__) is not None and cause not in chain:
        chain.append(cause)
    if cure := next(filter(None, map(_cure_by_place, chain)), None):
        return None, cure
    lines = [line for each in chain for line in _text(each).splitlines()]
    for pattern, cure in _CURES.items():
        if line := next(filter(re.compile(pattern).search, lines), None):
            return line.strip(), cure
    return None


def _text(error: BaseException) -> str:
    printed = (error.stdout, error.stderr) if isinstance(error, subprocess.CalledProcessError) else ()
    return "\n".join(
        each.decode(errors="replace") if isinstance(each, bytes) else str(each) for each in (error, *printed)
    )


def _cure_by_place(error: BaseException) -> str | None:
    """For errors whose text names no cause."""
    files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
    # Triton compiles only its own C code there, and lets the compiler print to stderr.
    if isinstance(error, subprocess.CalledProcessError) and any(
        file.endswith("/triton/runtime/build.py") for file in files
    ):
        if not Path(sysconfig.get_path("include"), "Python.h").is_file():
            return _HEADERS
        return "Triton could not build its own launcher. It needs a working C compiler (CC) and libcuda.so"
    if isinstance(error, PermissionError) and files and "/multiprocessing/" in files[-1]:
        return "A worker has a /dev/shm only where the sandbox may mount one. Allow user namespaces, or CAP_SYS_ADMIN"
    return None
