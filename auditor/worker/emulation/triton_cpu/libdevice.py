"""CUDA's maths library, which the interpreter lacks."""

# mypy: disable-error-code="import-untyped"

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from triton.language.extra import libdevice as declarations
from triton.language.extra.cuda import libdevice as definitions
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from kaudit.auditor.worker.emulation.errors import NotModelled
from kaudit.auditor.worker.emulation.patching import Patches
from kaudit.auditor.worker.emulation.triton_cpu.arithmetic import numpy_dtype

_ROUNDINGS = {"rn": np.rint, "rz": np.trunc, "rd": np.floor, "ru": np.ceil}
_AS_IN_NUMPY = (
    "abs fabs floor ceil trunc rint sqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh "
    "hypot fmod copysign signbit isnan isinf ldexp"
)


def _from_torch(function: Callable[..., torch.Tensor]) -> Callable[..., Any]:
    return lambda values: function(torch.from_numpy(values)).numpy()


def _round_away(values: Any) -> Any:
    return np.trunc(values + np.copysign(0.5, values))


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _AS_IN_NUMPY.split()},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    **{name: _from_torch(getattr(torch.special, name)) for name in ("erf", "erfc", "erfcx", "erfinv")},
    **dict.fromkeys(("pow", "powi"), np.power),
    **dict.fromkeys(("nearbyint", "llrint"), np.rint),
    **dict.fromkeys(("round", "llround"), _round_away),
    **dict.fromkeys(("fdivide", "fdiv", "ddiv"), np.divide),
    **dict.fromkeys(("fadd", "dadd"), np.add),
    **dict.fromkeys(("fsub", "dsub"), np.subtract),
    **dict.fromkeys(("fmul", "dmul"), np.multiply),
    **dict.fromkeys(("frcp", "drcp"), np.reciprocal),
    **dict.fromkeys(("fsqrt", "dsqrt"), np.sqrt),
    **dict.fromkeys(("rsqrt", "frsqrt"), lambda values: 1 / np.sqrt(values)),
    **dict.fromkeys(("finite", "isfinited"), np.isfinite),
    "llabs": np.abs,
    "isnand": np.isnan,
    "isinfd": np.isinf,
    "signbitd": np.signbit,
    "scalbn": np.ldexp,
    "exp10": lambda values: 10.0**values,
    "sinpi": lambda values: np.sin(np.pi * values),
    "cospi": lambda values: np.cos(np.pi * values),
    "saturate": lambda values: np.fmin(np.fmax(values, 0), 1),
    "fma": lambda first, second, addend: first * second + addend,
    "lgamma": _from_torch(torch.lgamma),
    "normcdf": _from_torch(torch.special.ndtr),
    "normcdfinv": _from_torch(torch.special.ndtri),
    "cyl_bessel_i0": _from_torch(torch.special.i0),
    "cyl_bessel_i1": _from_torch(torch.special.i1),
}


def install(patches: Patches) -> None:
    """The compiler swaps the portable module's empty functions for the target's."""
    for name in vars(declarations).keys() & vars(definitions).keys():
        if not name.startswith("_"):
            patches.set(declarations, name, getattr(definitions, name))
    patches.set(InterpreterBuilder, "create_extern_elementwise", _call)
    patches.set(InterpreterBuilder, "create_inline_asm", _refuse_assembly)


def _call(_: Any, library: str, path: str, symbol: str, args: list[Any], result: Any, is_pure: bool) -> Any:
    kind = numpy_dtype(result)
    if "_as_" in symbol:
        return TensorHandle(args[0].data.view(kind), result.scalar)
    wide = [each.data.astype(np.float64) if each.data.dtype.kind == "f" else each.data for each in args]
    return TensorHandle(_function(symbol)(*wide).astype(kind), result.scalar)


def _function(symbol: str) -> Callable[..., Any]:
    if to_integer := re.fullmatch(r"__nv_(?:float|double)2u?(?:int|ll)_(r[nzdu])", symbol):
        return _ROUNDINGS[to_integer[1]]
    name = symbol.removeprefix("__nv_").removeprefix("fast_").removesuffix("_rn")
    # The float32 version of a function ends in f.
    if found := _FUNCTIONS.get(name) or _FUNCTIONS.get(name.removesuffix("f")):
        return found
    raise NotModelled(f"calls `{symbol}`, which cannot run without a GPU")


def _refuse_assembly(*_: Any) -> None:
    raise NotModelled("uses inline assembly, which cannot run without a GPU")
