"""A translation unit of CUDA C++, with the flags that its build gives it."""

import os
import re
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kaudit.auditor.ipc.compiled_code import Place
from kaudit.auditor.worker.compiled.toolkit import torch_standard

HALF_GUARDS = tuple(
    f"-D__CUDA_NO_{name}__"
    for name in ("HALF_OPERATORS", "HALF_CONVERSIONS", "BFLOAT16_CONVERSIONS", "HALF2_OPERATORS")
)
"""torch turns off the implicit conversions and the operators of CUDA's 16-bit types."""
_IMPLICIT_HEADERS = "#include <torch/types.h>\n#include <cuda.h>\n#include <cuda_runtime.h>\n"
_TARGET_FLAG = re.compile(r"--?(?:gencode|generate-code|arch|gpu-architecture|code|gpu-code)(=.*)?")


@dataclass(frozen=True)
class Unit:
    text: str
    flags: tuple[str, ...] = ()
    """Without those that name an architecture."""
    architectures: tuple[str, ...] = ()
    """Those that the build asks for, such as "90a"."""
    file: Path | None = None
    """None for a string."""
    place: Place | None = None
    """The call that builds it."""
    bindings: str | None = None
    """The C++ beside it. None where a host program that we do not see launches its kernels."""


def with_flags(unit: Unit, flags: Iterable[str]) -> Unit:
    """`flags` are split as by the shell that runs torch's build."""
    kept, named, words = [], [], iter(shlex.split(" ".join(flags)))
    for word in words:
        if target := _TARGET_FLAG.fullmatch(word):
            named += re.findall(r"(?:sm|compute)_(\d+[af]?)", target[1] or next(words, ""))
        else:
            kept.append(word)
    listed = re.findall(r"(\d+)\.(\d[af]?)", os.environ.get("TORCH_CUDA_ARCH_LIST", ""))
    return replace(unit, flags=tuple(kept), architectures=tuple(dict.fromkeys(named or map("".join, listed))))


def torch_flags(options: Mapping[str, Any]) -> list[str]:
    """What `torch.utils.cpp_extension` passes to nvcc, given these keyword arguments."""
    own = [str(flag).strip() for flag in options.get("extra_cuda_cflags") or ()]
    includes = [shlex.quote(f"-I{Path(folder).absolute()}") for folder in options.get("extra_include_paths") or ()]
    standard = [] if any(flag.startswith("-std=") for flag in own) else [torch_standard()]
    defines = [f"-DTORCH_EXTENSION_NAME={options.get('name', 'extension')}", "-DTORCH_API_INCLUDE_EXTENSION_H"]
    return [*defines, *includes, *HALF_GUARDS, "--expt-relaxed-constexpr", *own, *standard]


def inline_unit(options: Mapping[str, Any], place: Place | None) -> Unit:
    """For the arguments of `load_inline`."""
    headers = "" if options.get("no_implicit_headers") else _IMPLICIT_HEADERS
    text, bindings = ("\n".join(as_list(options.get(name))) for name in ("cuda_sources", "cpp_sources"))
    return with_flags(Unit(headers + text, place=place, bindings=bindings), torch_flags(options))


def file_units(options: Mapping[str, Any], place: Place | None) -> list[Unit]:
    """For the arguments of `load`."""
    texts = {Path(name).absolute(): Path(name).read_text(errors="replace") for name in as_list(options["sources"])}
    return [
        with_flags(Unit(text, file=file, place=place, bindings=_others(texts, file)), torch_flags(options))
        for file, text in texts.items()
        if file.suffix in (".cu", ".cuh")
    ]


def as_list(value: Any) -> list[str]:
    return [str(value)] if isinstance(value, str | os.PathLike) else [str(each) for each in value or ()]


def _others(texts: Mapping[Path, str], own: Path) -> str:
    return "\n".join(text for file, text in texts.items() if file != own)
