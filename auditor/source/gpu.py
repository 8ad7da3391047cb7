"""Tells whether a file needs a GPU."""

import ast
import re

from kaudit.auditor.source.native.syntax import Piece
from kaudit.auditor.source.parsing import PythonSource, children

_DEVICE_CODE = re.compile(r"\b__global__\b|<<<|#\s*include\s*[<\"](?:cuda|hip/|cublas|cudnn|ATen/cuda)")
_DEVICE_NAME = re.compile(r"cuda(?::\d*)?")
_NEEDS_DEVICE = frozenset({"Stream", "stream", "CUDAGraph", "graph", "current_stream", "Event"})
_GPU_PACKAGES = frozenset({"cupy", "pycuda", "tilelang", "cutlass", "helion"})


def native_needs_gpu(path: str, text: str) -> bool:
    return path.endswith((".cu", ".cuh", ".hip")) or bool(_DEVICE_CODE.search(Piece(path, text).uncommented))


def python_needs_gpu(source: PythonSource) -> bool:
    """A device that is named only after asking whether there is one is optional; a kernel for it is not."""
    for node in source.imports:
        modules = [node.module or ""] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
        names = [*modules, *(f"{modules[0]}.{alias.name}" for alias in node.names)]
        if any(name.startswith("triton.language") or name.partition(".")[0] in _GPU_PACKAGES for name in names):
            return True
    if not re.search(r"cuda|__global__|triton", source.text):
        return False
    pending: list[ast.AST] = [source.tree]
    while pending:
        current = pending.pop()
        if _uses_device(current):
            return True
        if isinstance(current, ast.If | ast.IfExp) and _is_optional(current.test):
            continue
        if not (isinstance(current, ast.Expr) and isinstance(current.value, ast.Constant)):
            pending += [child for child in children(current) if type(child) is not ast.Name]
    return False


def _is_optional(test: ast.expr) -> bool:
    return bool(re.search(r"is_available|is_cuda|'cuda'|__main__", ast.unparse(test)))


def _uses_device(node: ast.AST) -> bool:
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        return bool(_DEVICE_NAME.fullmatch(node.value) or _DEVICE_CODE.search(node.value) or node.value.endswith(".cu"))
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr == "cuda":
        return True
    if not isinstance(node, ast.Attribute):
        return False
    owner = getattr(node.value, "attr", None) or getattr(node.value, "id", None)
    return (owner == "cuda" and node.attr in _NEEDS_DEVICE) or (owner, node.attr) == ("triton", "jit")
