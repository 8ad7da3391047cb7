"""Triton kernels beside torch's answers. A process of its own runs them, since the model of a GPU cannot be undone."""

import json
import math
import sys
import traceback

import torch

from kaudit.auditor.worker.emulation.gpu import ModelledGpu

gpu = ModelledGpu("H100")

import triton  # noqa: E402
import triton.language as tl  # noqa: E402
from triton.language import exp  # noqa: E402
from triton.language.extra import libdevice  # noqa: E402
from triton.language.extra.cuda.libdevice import erf  # noqa: E402

X = torch.randn(256, generator=torch.Generator().manual_seed(0))
HALF = X.bfloat16()
same = torch.testing.assert_close


@triton.jit
def apply(source, target, argument, body: tl.constexpr):
    index = tl.arange(0, 256)
    tl.store(target + index, body(tl.load(source + index), argument))


def mapped(body, source=X, argument=None, dtype=None):
    target = torch.zeros(256, dtype=dtype or source.dtype)
    apply[(1,)](source, target, argument, triton.jit(body))
    return target


def scalar_arguments():
    def cast(x, scale):
        return x * scale.to(x.dtype)

    def pair(x, both):
        return x * both[0].to(tl.float32) + both[1].to(tl.float32)

    for scale in (0.5, 3, True):
        same(mapped(cast, argument=scale), X * scale)
    same(mapped(pair, argument=(0.5, 2)), X * 0.5 + 2)


def named_numbers_and_loop_variables():
    def body(x, count):
        low, high = 0.5, 2
        for step in range(count):
            x += step.to(tl.float32)
        for step in tl.range(4, 0, step=-2, num_stages=2):
            x += step.to(tl.float32)
        return x * low.to(x.dtype) + high.to(x.dtype)

    same(mapped(body, argument=3), (X + 9) * 0.5 + 2)


def boolean_operators():
    def body(x, absent):
        inside = x > -1 and x < 1
        outside = (absent is not None and absent > 0) or x < -2 or not x < 2
        return tl.where(inside, 1.0, 0.0) + tl.where(outside & (tl.max(x) > 0.0), 2.0, 0.0)

    same(mapped(body), (X.abs() < 1) + 2.0 * (X.abs() > 2))


def builtin_extremes():
    def body(x, _):
        return max(min(x, 0.5), min(-1, 0))

    def ignores_nan(x, _):
        return tl.maximum(x * math.nan, x)

    same(mapped(body), X.clamp(-1, 0.5))
    same(mapped(ignores_nan), X)


def imported_names_and_closures():
    factor = tl.constexpr(3)

    @triton.jit
    def helper(x, offset: tl.constexpr = 1):
        return exp(x) * factor + offset.value

    def body(x, _):
        shape = (256,)
        return helper(x) + tl.zeros(shape, x.dtype)

    same(mapped(body), X.exp() * 3 + 1)


def maths_library():
    def body(x, _):
        return libdevice.tanh(x) + erf(x) + libdevice.pow(libdevice.abs(x), 1.5) + libdevice.fast_expf(x)

    def integers(x, _):
        return libdevice.float2int_rd(x) + libdevice.llrint(x) + libdevice.isnan(x) + libdevice.round(x * 0 + 2.5)

    same(mapped(body), X.tanh() + X.erf() + X.abs() ** 1.5 + X.exp())
    same(mapped(integers), X.floor() + X.round() + 3)


def heuristics_and_absent_arguments():
    @triton.heuristics({"biased": lambda args: args["bias"] is not None})
    @triton.autotune([triton.Config({"block": 64}), triton.Config({"block": 128})], key=["count"])
    @triton.jit
    def kernel(source, bias, target, count, block: tl.constexpr, biased: tl.constexpr):
        tl.extra.cuda.gdc_wait()
        index = tl.program_id(0) * block + tl.arange(0, block)
        tl.store(target + index, tl.load(source + index) + (tl.load(bias + index) if biased else 0))

    target = torch.empty(256)
    for bias in (None, X):
        kernel[lambda meta: [math.ceil(meta["count"] / meta["block"])]](X, bias, target, 256, enable_fp_fusion=False)
        same(target, X if bias is None else X + X)


def bfloat16_rounds_as_torch_does():
    def arithmetic(x, _):
        return tl.where(x > 0, x * x - x, -x + 0.25)

    def narrowed(x, _):
        return x.to(tl.bfloat16)

    def truncated(x, _):
        return x.to(tl.bfloat16, fp_downcast_rounding="rtz")

    assert torch.equal(mapped(arithmetic, HALF), torch.where(HALF > 0, HALF * HALF - HALF, -HALF + 0.25))
    assert torch.equal(mapped(narrowed), HALF.float())
    assert torch.equal(mapped(truncated), (X.view(torch.int32) & -65536).view(torch.float32))


def bfloat16_sums_products_and_atomics():
    def total(x, _):
        return x * 0 + tl.sum(tl.abs(x)) + tl.min(x)

    def product(x, _):
        square = x.reshape(16, 16)
        return tl.dot(square, square).reshape(256)

    def counted(x, counts):
        tl.atomic_add(counts + tl.arange(0, 256) % 4, tl.full((256,), 1, tl.bfloat16), mask=tl.arange(0, 256) < 254)
        return x

    same(mapped(total, HALF), (HALF.abs().sum() + HALF.min()).expand(256))
    square = HALF.float().view(16, 16)
    same(mapped(product, HALF, dtype=torch.float32), (square @ square).flatten())
    mapped(counted, argument=(counts := torch.zeros(4, dtype=torch.bfloat16)))
    assert counts.tolist() == [64, 64, 63, 63]


def float8_saturates():
    def body(x, _):
        return (x * 300).to(tl.float8e4nv).to(tl.float32)

    assert torch.equal(mapped(body), (X * 300).clamp(-448, 448).to(torch.float8_e4m3fn).float())


def known_good_kernels_pass():
    assert not (faults := gpu.interpreter.faults()), faults


if __name__ == "__main__":
    failures = {}
    for name in sys.argv[1:]:
        try:
            globals()[name]()
        except Exception:
            failures[name] = traceback.format_exc()
    sys.stdout.write(json.dumps(failures))
