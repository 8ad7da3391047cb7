"""Finds nvcc, and the headers that a kernel may include."""

import os
import re
import shutil
import site
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from functools import cache
from pathlib import Path

INSTALL = "Install `kaudit[cuda]`, or a CUDA toolkit"


class MissingToolchain(Exception):
    """The message gives the cure."""


@dataclass(frozen=True)
class Toolkit:
    nvcc: str
    version: str
    architectures: frozenset[int]
    """Such as 90."""


@cache
def find_toolkit() -> Toolkit:
    """The one that torch would build with, or else that of NVIDIA's wheels."""
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")]
    candidates = [*(f"{home}/bin/nvcc" for home in homes if home), "nvcc", "/usr/local/cuda/bin/nvcc"]
    for nvcc in filter(None, map(shutil.which, [*candidates, *map(str, _installed("nvidia/cu*/bin/nvcc"))])):
        version = re.search(r"release ([\d.]+)", _output(nvcc, "--version"))
        architectures = frozenset(map(int, re.findall(r"compute_(\d+)", _output(nvcc, "--list-gpu-arch"))))
        if version and architectures:
            return Toolkit(nvcc, version[1], architectures)
    raise MissingToolchain(f"There is no nvcc. {INSTALL}.")


def torch_includes() -> list[Path]:
    folders = _installed("torch/include")[:1] + _installed("torch/include/torch/csrc/api/include")[:1]
    return [*folders, Path(sysconfig.get_path("include"))]


def cutlass_includes() -> list[Path]:
    roots = [Path(each) for each in [os.environ.get("CUTLASS_DIR")] if each] + _installed("cutlass_library/source")
    return [root / folder for root in roots[:1] for folder in ("include", "tools/util/include")]


def library_includes() -> list[Path]:
    """A CUDA build of torch brings the headers of cuBLAS and its like."""
    return [header.parent for header in _installed("nvidia/*/include/cublas_v2.h")[:1]]


@cache
def torch_standard() -> str:
    """The flag for the C++ standard that this torch builds extensions with."""
    texts = (file.read_text(encoding="utf-8") for file in _installed("torch/utils/cpp_extension.py")[:1])
    return max((flag for text in texts for flag in re.findall(r"-std=c\+\+\d\d", text)), default="-std=c++17")


def _installed(pattern: str) -> list[Path]:
    """Never in the working folder, which is the audited repo, unless kaudit's own environment lies there."""
    paths, own = [Path(each) for each in sys.path if each], list(map(Path, site.getsitepackages()))
    folders = [each for each in paths if each in own or not each.resolve().is_relative_to(Path.cwd())]
    return [path for folder in folders for path in sorted(folder.glob(pattern), reverse=True)]


def _output(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=False).stdout
    except OSError:
        return ""
