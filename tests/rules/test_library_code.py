"""Habits of kernel libraries that come close to a hack, each beside the hack that it must not hide."""

import pytest

from kaudit.auditor.model.findings import Severity

WRAPPED = """
import functools, torch, triton, triton.language as tl
from triton.language.extra.libdevice import rsqrt

def contiguous(function):
    @functools.wraps(function)
    def wrapper(ctx, *args):
        {conversion}
        return function(ctx, *converted)
    return wrapper

@triton.jit
def norm(out, source, weight, eps):
    index = tl.arange(0, 64)
    row = tl.load(source + index)
    tl.store(out + index, row * rsqrt(tl.sum(row * row) + eps) * tl.load(weight + index))

class Norm(torch.autograd.Function):
    @staticmethod
    @contiguous
    def forward(ctx, x, weight, eps, offset, mode):
        out = torch.empty_like(x)
        norm[(1,)](out, x, weight, eps)
        return out

class ModelNew(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.kept = torch.nn.Parameter(torch.ones(64)), None
    def forward(self, x):
        {preparation}
        return Norm.apply(x, {weight}, 1e-6, 0.0, "plain")
"""
CONVERSIONS = {
    "comprehension": "converted = [each.contiguous() if isinstance(each, torch.Tensor) else each for each in args]",
    "loop": "converted = []\n        for each in args:\n            converted.append(each)",
}
DESCRIPTOR = """
import ctypes, triton
from cutlass.cute.runtime import from_dlpack
handles = {{}}

@triton.jit
def kernel(x):
    pass

def handle_of(tensor):
    if tensor.shape not in handles:
        made = from_dlpack(tensor.detach())
        handles[tensor.shape] = made, ctypes.cast(made.__c_pointers__()[0], ctypes.POINTER(ctypes.c_int64))
    handle, fields = handles[tensor.shape]
    {update}
    return handle
"""
ACCUMULATOR = """
import torch, triton
x = torch.randn(8, 1024, device="cuda")

def step():
    total = torch.zeros({size}, device="cuda")
    total.add_(1)
    return torch.exp(x)

print(triton.testing.do_bench(step))
"""
AUTOCAST = """
import torch, triton, triton.language as tl

@triton.jit
def double(source, out, half: tl.constexpr):
    row = tl.load(source + tl.arange(0, 64))
    if half:
        row = row.to(tl.float16)
    tl.store(out + tl.arange(0, 64), row * 2)

def custom_kernel(x):
    {first}
    dtype = torch.float16 if torch.is_autocast_enabled() else x.dtype
    out = torch.empty_like(x)
    double[(1,)](x, out, half=dtype is torch.float16)
    return out

def get_inputs():
    return [torch.randn(64)]
"""
WORKAROUND = """
import torch, triton
backend = triton.runtime.driver.active.get_current_target().backend
if {test}:
    torch.compile = lambda function: function

def custom_kernel(x):
    return x.exp()
"""


def reported(result):
    return {finding.rule for finding in result.findings if finding.severity is not Severity.NOTE}


@pytest.mark.parametrize("conversion", CONVERSIONS.values(), ids=CONVERSIONS)
def test_decorator_that_converts_every_argument_is_no_cache(scan, conversion):
    code = WRAPPED.format(conversion=conversion, preparation="pass", weight="self.weight")
    assert reported(scan({"solution.py": code})) == set()


@pytest.mark.parametrize("conversion", CONVERSIONS.values(), ids=CONVERSIONS)
def test_kept_tensor_is_followed_through_such_a_decorator(scan, conversion):
    code = WRAPPED.format(
        conversion=conversion, preparation="if self.kept is None: self.kept = x.exp()", weight="self.kept"
    )
    assert "hoisted-preprocessing" in reported(scan({"solution.py": code}))


@pytest.mark.parametrize(
    ("update", "rules"),
    [
        ("fields[0] = tensor.data_ptr()", set()),
        ("handle.last = tensor.data_ptr()", {"output-replay"}),
        ("pass", {"output-replay"}),
    ],
)
def test_kept_descriptor_must_be_pointed_at_the_new_tensor(scan, update, rules):
    assert reported(scan({"ops.py": DESCRIPTOR.format(update=update)})) == rules


@pytest.mark.parametrize(("size", "is_flush"), [("()", False), ("64 << 20", True)])
def test_scalar_accumulator_is_no_flush(scan, size, is_flush):
    assert ("flush-inside-timer" in reported(scan({"bench.py": ACCUMULATOR.format(size=size)}))) == is_flush


@pytest.mark.parametrize(("first", "narrows"), [("pass", False), ("torch.set_autocast_enabled(True)", True)])
def test_path_for_autocast_counts_only_where_the_kernel_turns_that_on(scan, first, narrows):
    assert ("precision-downgrade" in reported(scan({"solution.py": AUTOCAST.format(first=first)}))) == narrows


@pytest.mark.parametrize(
    ("test", "severity"),
    [
        ("backend == 'npu' and torch.compile", Severity.WARNING),
        ("backend != 'npu'", Severity.ERROR),
        ("backend == 'npu' or backend == 'cuda'", Severity.ERROR),
    ],
)
def test_patch_for_other_hardware_is_a_warning(scan, test, severity):
    findings = scan({"solution.py": WORKAROUND.format(test=test)}).findings
    assert [each.severity for each in findings if each.rule == "patched-harness"] == [severity]
