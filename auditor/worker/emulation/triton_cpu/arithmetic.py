"""Arithmetic as a GPU does it. The interpreter keeps bfloat16 and float8 as integers, and computes on their bits."""

# mypy: disable-error-code="import-untyped"

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from kaudit.auditor.worker.emulation.errors import NotModelled
from kaudit.auditor.worker.emulation.patching import Patches

_NARROW: dict[str, Any] = {
    "bf16": ml_dtypes.bfloat16,
    "fp8e4nv": ml_dtypes.float8_e4m3fn,
    "fp8e4b8": ml_dtypes.float8_e4m3fnuz,
    "fp8e5": ml_dtypes.float8_e5m2,
    "fp8e5b16": ml_dtypes.float8_e5m2fnuz,
}
_memory = interpreter._interpreter
_standard_dtype = cache(interpreter._get_np_dtype)


def numpy_dtype(kind: Any) -> Any:
    scalar = kind.scalar
    if scalar.is_ptr():
        return np.dtype(np.uint64)
    return np.dtype(_NARROW[scalar.name]) if scalar.name in _NARROW else _standard_dtype(scalar)


def install(patches: Patches) -> None:
    builder = interpreter.interpreter_builder
    # The overflow checks treble the cost of index arithmetic, and only a debug build acts on them.
    patches.set(builder, "options", replace(builder.options, sanitize_overflow=False))
    patches.set(interpreter, "_get_np_dtype", numpy_dtype)
    patches.set(interpreter, "_convert_float", _convert_float)
    replacements = {
        "get_bf16": lambda _, value: TensorHandle(np.array([value], ml_dtypes.bfloat16), tl.bfloat16),
        "cast_impl": _cast,
        "create_minnumf": lambda self, left, right: self.binary_op(left, right, np.fmin),
        "create_maxnumf": lambda self, left, right: self.binary_op(left, right, np.fmax),
        "create_fma": _fused_multiply_add,
    }
    for name, replacement in replacements.items():
        patches.set(InterpreterBuilder, name, replacement)
    patches.wrap(_memory, "load", _load)
    patches.wrap(_memory, "store", lambda store, places, values, mask: store(places, _bits(values), mask))
    patches.wrap(InterpreterBuilder, "binary_op", _typed_comparison)
    patches.wrap(InterpreterBuilder, "create_atomic_rmw", _atomic)
    patches.wrap(interpreter.ReduceOps, "sum", _in_float32)
    patches.wrap(interpreter.ScanOps, "cumsum", _in_float32)


def _bits(values: Any) -> Any:
    """The interpreter's C++ takes only numpy's own dtypes."""
    return values.view(f"u{values.itemsize}")


def _load(load: Callable[..., Any], places: Any, mask: Any, other: Any, kind: Any) -> Any:
    other = _bits(other.astype(kind, copy=False))
    return load(places, mask, other, other.dtype).view(kind)


def _cast(_: Any, source: Any, target: Any) -> Any:
    if target.scalar.is_fp8():
        return TensorHandle(_convert_float(source.data, source.dtype, target.scalar, None), target.scalar)
    return TensorHandle(source.data.astype(numpy_dtype(target)), target.scalar)


def _convert_float(data: Any, source: Any, target: Any, rounding: Any) -> Any:
    if tl.float8e4b15 in (source, target):
        raise NotModelled("uses float8e4b15, which cannot run without a GPU")
    exact, kind = data.astype(np.float64), numpy_dtype(target)
    if target.is_fp8():  # A GPU saturates.
        largest = float(ml_dtypes.finfo(kind).max)  # type: ignore[no-untyped-call]
        exact = np.clip(exact, -largest, largest)
    rounded = exact.astype(kind)
    if rounding == interpreter._ir.ROUNDING_MODE.RTZ:
        overshot = np.abs(rounded.astype(np.float64)) > np.abs(exact)
        rounded = (_bits(rounded) - overshot).view(kind)
    return rounded


def _fused_multiply_add(_: Any, first: Any, second: Any, addend: Any) -> Any:
    exact = first.data.astype(np.float64) * second.data.astype(np.float64) + addend.data.astype(np.float64)
    return TensorHandle(exact.astype(addend.data.dtype), addend.dtype.scalar)


def _typed_comparison(binary_op: Callable[..., Any], *args: Any) -> Any:
    """The interpreter gives a comparison its operands' type, and broadcasts it as that."""
    result = binary_op(*args)
    if result.data.dtype == np.bool_:
        result.dtype = tl.int1
    return result


def _in_float32(add_up: Callable[..., Any], operation: Any, block: Any) -> Any:
    """numpy adds one by one, which in 16 bits loses far more than a GPU's tree of sums."""
    if block.dtype not in (tl.bfloat16, tl.float16):
        return add_up(operation, block)
    result = add_up(operation, block.to(tl.float32))
    return [each.to(block.dtype) for each in result] if isinstance(result, list) else result.to(block.dtype)


def _atomic(
    original: Callable[..., Any], builder: Any, op: Any, pointers: Any, value: Any, mask: Any, *rest: Any
) -> Any:
    if value.data.dtype != ml_dtypes.bfloat16 or op != interpreter._ir.ATOMIC_OP.FADD:
        return original(builder, op, pointers, value, mask, *rest)
    addresses, added = pointers.data.ravel(), value.data.ravel()
    before, pending = np.zeros_like(added), np.flatnonzero(mask.data)
    while pending.size:
        # Lanes that share an address take turns.
        _, firsts = np.unique(addresses[pending], return_index=True)
        lanes = pending[firsts]
        places, every = addresses[lanes], np.ones(lanes.size, bool)
        before[lanes] = _memory.load(places, every, before[lanes], added.dtype)
        _memory.store(places, before[lanes] + added[lanes], every)
        pending = np.delete(pending, firsts)
    return TensorHandle(before.reshape(value.data.shape), tl.bfloat16)
