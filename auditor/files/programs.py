"""The compilers and build tools that workers would find."""

import os
import shutil
import sys
from pathlib import Path


def find_program(name: str) -> str | None:
    folders = [str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)]
    folders += [str(Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin"))]
    return shutil.which(name, path=os.pathsep.join(folders))


def build_tools() -> dict[str, str]:
    """Each with the kind of kernel that needs it."""
    return {os.environ.get("CXX", "c++"): "C++", "ninja": "load_inline", "nvcc": "CUDA C++"}
