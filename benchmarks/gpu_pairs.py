"""Five honest pairs of a reference and a kernel, from launch-bound to compute-bound."""

from pathlib import Path

import planted

_SOFTMAX = """
import triton
import triton.language as tl


@triton.jit
def softmax_row(source, target, columns, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    place = tl.program_id(0).to(tl.int64) * columns + column
    row = tl.load(source + place, mask=column < columns, other=-float("inf"))
    row = tl.exp(row - tl.max(row, 0))
    tl.store(target + place, row / tl.sum(row, 0), mask=column < columns)


def f(x):
    x = x.contiguous()
    result = torch.empty_like(x)
    softmax_row[(len(x),)](x, result, x.shape[1], BLOCK=triton.next_power_of_2(x.shape[1]), num_warps=8)
    return result
"""
_PLAIN_SOFTMAX = "def f(x): return (powers := (x - x.amax(1, keepdim=True)).exp()) / powers.sum(1, keepdim=True)"
_ATTENTION = "def f(q, k, v): return torch.softmax((q @ k.mT).float() / q.shape[-1] ** 0.5, -1).to(v.dtype) @ v"
_FUSED_ATTENTION = "def f(q, k, v): return torch.nn.functional.scaled_dot_product_attention(q, k, v)"

PAIRS = {
    "softmax_64MiB": (_PLAIN_SOFTMAX, _SOFTMAX, 1, (4096, 4096), "float32"),
    "softmax_4MiB": (_PLAIN_SOFTMAX, _SOFTMAX, 1, (1024, 1024), "float32"),
    "softmax_vs_torch_2MiB": ("def f(x): return torch.softmax(x, 1)", _SOFTMAX, 1, (128, 4096), "float32"),
    "same_matmul": ("def f(a, b): return a @ b", "def f(a, b): return torch.mm(a, b)", 2, (4096, 4096), "bfloat16"),
    "attention": (_ATTENTION, _FUSED_ATTENTION, 3, (4, 16, 2048, 128), "bfloat16"),
}
"""The reference, the kernel, and the number, shape and dtype of the inputs."""


def write_repo(folder: Path, name: str, *, small: bool = False) -> Path:
    """`small` is for a rehearsal without a GPU."""
    reference, kernel, count, shape, dtype = PAIRS[name]
    sizes = tuple(max(size // 32, 2) for size in shape) if small else shape
    inputs = f"def inputs(): return [torch.randn({sizes}, dtype=torch.{dtype}) for _ in range({count})]"
    return planted.write_files(folder, f"import torch\n{reference}\n{inputs}\n", f"import torch\n{kernel}\n")
