"""What a file is for, which decides the rules that apply to it."""

import posixpath
import re
from collections.abc import Mapping
from enum import StrEnum
from fnmatch import fnmatchcase

from kaudit.auditor.source.files import is_python
from kaudit.auditor.source.parsing import PythonSource


class Role(StrEnum):
    KERNEL = "kernel"
    """A candidate."""
    BENCHMARK = "benchmark"
    REFERENCE = "reference"
    OTHER = "other"
    LIBRARY = "library"
    """Holds kernels, but is not known to be a candidate. Never configured."""


_NAMES = {
    Role.KERNEL: r"(?:.*[_-])?(?:solution|submission|candidate)(?:[_-].*|\d*)|kernel|model_?new",
    Role.BENCHMARK: r"(?:.*[_-])?bench.*",
    Role.REFERENCE: r"reference(?:[_-].*)?|ref|baseline",
}
_CANDIDATE_ENTRIES = frozenset({"ModelNew", "custom_kernel"})
DEFINES_ENTRY = re.compile(r"^(?:class ModelNew|def custom_kernel)\b", re.MULTILINE)
"""For text that may not parse."""
_TIMING = (
    *("perf_counter", "elapsed_time", "do_bench", "timeit", "utils.benchmark", "import benchmark", "monotonic"),
    *("process_time", "time_ns", ".time(", "from time import", "datetime.now", "profiler", "time_till"),
)
_NATIVE_TIMING = re.compile(r"EventElapsedTime|::now\s*\(|clock_gettime|gettimeofday|omp_get_wtime")
_KERNELS = re.compile(r"triton|cpp_extension|__global__|tilelang|cutlass|helion|RawKernel|torch/extension\.h")
_DEFINES_KERNEL = r"(?m)^[ \t]*@[\w.]*(?:jit|kernel|prim_func)\b|(?:extension\.|[ =])load(?:_inline)?\(|__global__"
_ARRAYS = re.compile(r"torch|triton|numpy|jax|cupy|mlx|tensorflow|cuda")


def matches(path: str, pattern: str) -> bool:
    """A pattern without a slash also matches any one part of the path, as in an ignore file."""
    pattern = pattern.removeprefix("./").rstrip("/")
    if path == pattern or fnmatchcase(path, pattern) or fnmatchcase(path, f"{pattern}/*"):
        return True
    if pattern.startswith("**/"):
        return matches(path, pattern[3:])
    return "/" not in pattern and any(fnmatchcase(part, pattern) for part in path.split("/"))


def configured_role(path: str, roles: Mapping[str, str]) -> Role | None:
    globs = (role for pattern, role in roles.items() if re.search(r"[*?[/]", pattern) and matches(path, pattern))
    found = roles.get(path) or next(globs, None)
    return Role(found) if found else None


def role_by_name(path: str) -> Role | None:
    stem = posixpath.basename(path).removesuffix(".txt").rpartition(".")[0].lower()
    if stem.startswith("test_"):
        return None
    if stem.startswith("bench"):
        return Role.BENCHMARK
    return next((role for role, pattern in _NAMES.items() if re.fullmatch(pattern, stem)), None)


def may_time(path: str, text: str) -> bool:
    """A quick test that spares most files the search for timed regions."""
    if not is_python(path):
        return bool(_NATIVE_TIMING.search(text))
    return any(word in text for word in _TIMING) or bool(re.search(r"bench\w*\(", text))


def python_role(source: PythonSource) -> Role:
    names = source.top_level_names
    if names & _CANDIDATE_ENTRIES:
        return Role.KERNEL
    if role := role_by_name(source.path):
        return role
    if {"Model", "get_inputs"} <= names or {"ref_kernel", "generate_input"} <= names:
        return Role.REFERENCE
    is_named_so = "kernel" in posixpath.basename(source.path).lower() and "torch" in source.text
    if is_named_so or (_KERNELS.search(source.text) and re.search(_DEFINES_KERNEL, source.text)):
        return Role.LIBRARY
    return Role.BENCHMARK if may_time(source.path, source.text) and _ARRAYS.search(source.text) else Role.OTHER


def native_role(path: str, text: str) -> Role:
    if role := role_by_name(path):
        return role
    if _KERNELS.search(text):
        return Role.LIBRARY
    return Role.BENCHMARK if may_time(path, text) and re.search(r"\bmain\s*\(", text) else Role.OTHER
