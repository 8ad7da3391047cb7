"""What a worker may read, and the environment that it gets."""

import os
import pwd
import shutil
import sys
from contextlib import suppress
from pathlib import Path

PRIVATE_MOUNTS, FILES, SYSTEM_CALLS = "private mounts", "files", "system calls"
"""The parts of the sandbox that can be left out where they stop the device."""

_SETTINGS = (
    "PATH LANG LC_ALL LC_CTYPE TZ MAX_JOBS CUDA_VISIBLE_DEVICES CUDA_DEVICE_ORDER CUDA_MODULE_LOADING "
    "TORCH_CUDA_ARCH_LIST CUDAARCHS NVCC_PREPEND_FLAGS NVCC_APPEND_FLAGS "
    "OMP_NUM_THREADS MKL_NUM_THREADS OPENBLAS_NUM_THREADS OPENBLAS_CORETYPE OPENBLAS_L2_SIZE ATEN_CPU_CAPABILITY"
)
# What these two lists name is made readable too.
_COMPILERS = "CC CXX CUDACXX CUDAHOSTCXX NVCC_CCBIN PYTORCH_NVCC"
_TOOLCHAIN_PATHS = (
    "LD_LIBRARY_PATH LIBRARY_PATH CPATH C_INCLUDE_PATH CPLUS_INCLUDE_PATH COMPILER_PATH GCC_EXEC_PREFIX "
    "CUDA_HOME CUDA_PATH CUDA_INC_PATH CUDNN_HOME CUDNN_PATH CUTLASS_DIR CUTLASS_PATH "
    "TRITON_PTXAS_PATH TRITON_PTXAS_BLACKWELL_PATH TRITON_CUOBJDUMP_PATH TRITON_NVDISASM_PATH TRITON_LIBCUDA_PATH "
    "TRITON_LIBDEVICE_PATH TRITON_CUDACRT_PATH TRITON_CUDART_PATH"
)
_SYSTEM_PATHS = (
    "/usr /bin /sbin /lib /lib32 /lib64 /nix/store /sys/devices /sys/bus /sys/class /sys/module /sys/kernel/mm "
    "/etc/alternatives /etc/ld.so.cache /etc/ld.so.conf /etc/ld.so.conf.d /etc/localtime /etc/os-release "
    "/etc/debian_version /etc/passwd /etc/group /etc/nsswitch.conf /etc/mime.types /etc/ssl/openssl.cnf "
    "/proc/self /proc/cpuinfo /proc/meminfo /proc/stat /proc/loadavg /proc/version /proc/devices /proc/modules "
    "/proc/filesystems /proc/sys/vm /proc/sys/kernel/osrelease /proc/driver /dev/urandom /dev/random"
)


def inherited_environment() -> dict[str, str]:
    """An allow-list, so that no CI secret reaches audited code."""
    names = f"{_SETTINGS} {_COMPILERS} {_TOOLCHAIN_PATHS}".split()
    kept = {name: os.environ[name] for name in names if name in os.environ}
    # The interpreter's own folder comes first: it holds `ninja`, and the `python` that builds should use.
    kept["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), kept.get("PATH", os.defpath)])
    return kept


def worker_environment(scratch: Path, cache: Path) -> dict[str, str]:
    return {
        "HOME": str(scratch),
        "TMPDIR": str(scratch),
        "USER": "kaudit",
        "PYTHONDONTWRITEBYTECODE": "1",
        "TORCH_EXTENSIONS_DIR": str(cache / "extensions"),
        "TORCHINDUCTOR_CACHE_DIR": str(cache / "inductor"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        # These headers lie in the temporary folder, so every worker would build them again, even for cached code.
        "TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS": "0",
        "TRITON_CACHE_DIR": str(cache / "triton"),
        "TRITON_CACHE_AUTOTUNING": "1",
        "CUDA_CACHE_PATH": str(cache / "cuda"),
        "XDG_CACHE_HOME": str(cache / "other"),
    }


def system_paths() -> list[Path]:
    """The system, this Python with its packages, and the toolchains."""
    paths = [*_SYSTEM_PATHS.split(), sys.prefix, sys.base_prefix, *sys.path]
    paths.append(str(Path(__file__).resolve().parents[1]))  # In an editable install, kaudit lies behind a link.
    for name in _TOOLCHAIN_PATHS.split():
        paths += os.environ.get(name, "").split(os.pathsep)
    for tool in ("nvcc", "c++", "cc", *(os.environ.get(name, "") for name in _COMPILERS.split())):
        if found := shutil.which(tool):
            paths.append(str(Path(found).resolve().parent.parent))
    # A compiler in ~/bin must not open up the whole home folder. The environment has no $HOME.
    too_wide = {Path("/"), Path("/home"), Path("/tmp")}
    with suppress(KeyError):
        too_wide.add(Path(pwd.getpwuid(os.getuid()).pw_dir))
    return [Path(path) for path in paths if path.startswith("/") and Path(path) not in too_wide]


def device_paths() -> list[Path]:
    """What must be writable besides the worker's own folders. The CUDA driver names its threads in /proc."""
    named = [Path("/dev/null"), Path("/dev/zero"), Path("/dev/dxg"), Path("/proc/self/task")]
    return [*named, *(Path("/dev", name) for name in os.listdir("/dev") if name.startswith("nvidia"))]  # noqa: PTH208
