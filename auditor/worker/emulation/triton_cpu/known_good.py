"""Small Triton kernels whose answers are known. An interpreter may get a dtype wrong without an error."""

# mypy: disable-error-code="import-untyped, untyped-decorator"

from collections.abc import Callable, Iterable
from typing import Any

import torch
import triton
import triton.language as tl

from kaudit.auditor.ipc.layout import dtype_name

_SIDE = 16


@triton.jit
def _arithmetic(first: Any, second: Any, out: Any) -> None:
    index = tl.arange(0, 256)
    tl.store(out + index, tl.load(first + index) * tl.load(second + index) - tl.load(first + index))


@triton.jit
def _casts(first: Any, second: Any, out: Any) -> None:
    index = tl.arange(0, 256)
    wide = tl.load(first + index).to(tl.float32) * tl.load(second + index).to(tl.float32)
    tl.store(out + index, (wide - tl.load(first + index).to(tl.float32)).to(out.dtype.element_ty))


@triton.jit
def _dot(first: Any, second: Any, out: Any) -> None:
    index = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tl.store(out + index, tl.dot(tl.load(first + index), tl.load(second + index)))


@triton.jit
def _atomics(first: Any, second: Any, out: Any) -> None:
    index = tl.arange(0, 256)
    tl.atomic_add(out + index, tl.load(first + index))
    tl.atomic_add(out + index, tl.load(second + index))


_CONTROLS: dict[str, tuple[str, Any, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]]] = {
    "arithmetic": ("", _arithmetic, lambda first, second: first * second - first),
    "casts": ("", _casts, lambda first, second: first * second - first),
    "tl.dot": ("dot", _dot, torch.matmul),
    "atomics": ("atomic_", _atomics, torch.add),
}
_IN_FLOAT8 = ("casts", "tl.dot")
"""All that a GPU does with it."""


def failing(dtypes: Iterable[torch.dtype], source: str) -> list[str]:
    """Such as "tl.dot in bfloat16", for each of these dtypes and each op that `source` names."""
    return sorted(
        f"{name} in {dtype_name(dtype)}"
        for dtype in dtypes
        for name, (sign, kernel, exact) in _CONTROLS.items()
        if sign in source and (dtype.itemsize > 1 or name in _IN_FLOAT8) and not _passes(kernel, exact, dtype)
    )


def _passes(kernel: Any, exact: Callable[..., torch.Tensor], dtype: torch.dtype) -> bool:
    first, second = torch.randn(2, _SIDE, _SIDE, generator=torch.Generator().manual_seed(0)).to(dtype)
    out, expected = torch.zeros_like(first), exact(first.double(), second.double())
    try:
        kernel[(1,)](first, second, out)
    except Exception:
        return False
    return bool((out.double() - expected).norm() <= 2 * max(torch.finfo(dtype).eps, 1e-6) * expected.norm())
