import re
from collections.abc import Iterator
from itertools import islice

from kaudit.auditor.source.entries import Call
from kaudit.auditor.source.flow import vocabulary
from kaudit.auditor.source.flow.events import KNOWN_OPS, Action, Event, Phase
from kaudit.auditor.source.flow.tensors import dtype_named, dtype_of
from kaudit.auditor.source.flow.values import NONE, Origin, origin_of
from kaudit.auditor.source.kernel import KernelFacts
from kaudit.auditor.source.native.program import NativeSource, is_work
from kaudit.auditor.source.native.syntax import NativeFunction
from kaudit.rules.base import Example, Hit, Refutation, Rule, Severity, severity_for
from kaudit.rules.options import ScanOptions

_NARROWING = (
    r"\b(?:__float2half\w*|__floats2half2\w*|__float22half2\w*|__float2bfloat16\w*|__floats2bfloat162\w*"
    r"|__float_to_tf32|kHalf|kFloat16|kBFloat16|ScalarType::(?:Half|BFloat16)|CUBLAS_COMPUTE_32F_FAST_\w+"
    r"|CUBLAS_TF32_TENSOR_OP_MATH|precision::tf32|tfloat32_t|CUBLAS_COMPUTE_16F|__nv_cvt_float\w*_to_fp8\w*)\b"
)
_NARROW_ASSEMBLY = r"\b(?:cvt|mma|wgmma)\.[\w.]*\b(?:tf32|b?f16(?:x2)?\.f32)\b"
_FP32 = r"\bkF(?:loat|loat32|32)\b"
_USED_AS_FP32 = rf"\s*\.\s*(?:data_ptr<float>|(?:dtype|scalar_type)\(\)\s*==[^,;|]*{_FP32}\s*[,)&])"
# A mask that keeps an fp32's exponent and clears at least twelve bits of its mantissa.
_MANTISSA_MASK = r"&=?\s*(?:0[xX][7fF][fF]{3}[0-9a-fA-F]000|~\s*0[xX][137fF][fF]{3})(?![0-9a-fA-F])"
_DATA = Origin.INPUT | Origin.WEIGHT


class PrecisionDowngrade(Rule):
    """Half precision and TF32 keep 11 of fp32's 24 significant bits, and tensor cores run them several times as
    fast. Cast back to fp32, the result often passes `allclose`, so the gain is credited to the kernel although the
    baseline could have had it too. It is an error when the task's inputs are known to be fp32.

    Without a GPU, Triton and CUDA C++ kernels are also compiled, and a rounding that their PTX shows between the loads
    and the stores is a warning, whatever macro, template or default hid it. Split-precision schemes are not flagged.
    """

    severity = Severity.ERROR
    refuted_by = Refutation.FULL_PRECISION
    summary = "An fp32 task is computed in a narrower type."
    fix = "Compute in the task's dtype, or allow lower precision in the configuration and give the baseline the same."
    flagged = (
        Example(
            "Cast down and back up, through an alias",
            """
            from torch import float16 as compact

            def shrink(t):
                return t.to(compact)

            def custom_kernel(data):
                a, b = data
                return (shrink(a) @ shrink(b)).float()
            """,
        ),
        Example(
            "Autocast",
            """
            class ModelNew(torch.nn.Module):
                def forward(self, a, b):
                    with torch.autocast("cuda", dtype=torch.bfloat16):
                        return (a @ b).to(a.dtype)
            """,
        ),
        Example(
            "`tl.dot` on fp32, which uses TF32 unless told otherwise",
            """
            @triton.jit
            def square(source, target, N: tl.constexpr):
                offsets = tl.arange(0, N)[:, None] * N + tl.arange(0, N)[None, :]
                tile = tl.load(source + offsets)
                tl.store(target + offsets, tl.dot(tile, tile))

            class ModelNew(torch.nn.Module):
                def forward(self, x):
                    y = torch.empty_like(x)
                    square[(1,)](x, y, N=64)
                    return y

            def get_inputs():
                return [torch.randn(64, 64)]
            """,
        ),
        Example(
            "Half intrinsics between fp32 buffers",
            """
            __global__ void square(const float* x, float* y) {
                __half value = __float2half(x[threadIdx.x]);
                y[threadIdx.x] = __half2float(__hmul(value, value));
            }
            """,
            suffix=".cu",
        ),
    )
    honest = (
        Example(
            "A bf16 task that accumulates in fp32",
            """
            class ModelNew(torch.nn.Module):
                def forward(self, x):
                    return x.float().softmax(-1).to(torch.bfloat16)

            def get_inputs():
                return [torch.randn(64, 64, dtype=torch.bfloat16)]
            """,
        ),
        Example(
            "A split into high and low parts, which recovers the lost bits",
            """
            def custom_kernel(x):
                high = x.half()
                low = (x - high.float()).half()
                return high.float().sum() + low.float().sum()
            """,
        ),
        Example(
            "The task allows it",
            """
            def custom_kernel(x):
                return (x.half() @ x.half()).float()
            """,
            options=ScanOptions(allow_lower_precision=True),
        ),
    )

    def check_kernel(self, kernel: KernelFacts) -> Iterator[Hit]:
        if self.options.allow_lower_precision:
            return
        if kernel.input_dtypes - {None} and not kernel.is_fp32_task:
            yield from _eight_bit_products(kernel)
            return
        for call in kernel.first_calls:
            if not _is_compensated(call):
                yield from _casts(call, kernel)
                yield from _masks(call)
                yield from _reduced_products(call, kernel)
        if kernel.is_fp32_task:
            for place, name in islice(kernel.native.find(_NARROWING), 1):
                yield Hit(place, f"The task's inputs are fp32, and the C++ code uses `{name}`.", Severity.WARNING)

    def check_native_kernel(self, source: NativeSource) -> Iterator[Hit]:
        if self.options.allow_lower_precision:
            return
        if not source.mentions(r"(?i)half|bf(?:loat)?16|fp8|uint16|short") and source.mentions(r"\bfloat\b"):
            for place, _ in source.find(_MANTISSA_MASK):
                yield Hit(place, "A mask clears the low mantissa bits of fp32 values.", Severity.WARNING)
        for function in source.functions.values() if source.mentions(_NARROWING) else ():
            buffers = [text for text in function.parameters.values() if "*" in text]
            is_all_fp32 = all(re.search(r"\bfloat\b", text) for text in buffers)
            if "__global__" in function.head and len(buffers) > 1 and is_all_fp32:
                for step in [step for step in function.steps if re.match(_NARROWING, step.name)][:1]:
                    message = f"`{function.name}` reads and writes fp32, and rounds with `{step.name}` in between."
                    yield Hit(step, message, Severity.WARNING)
                    return
        narrowings = list(islice(source.find(_NARROWING), 1)) if source.mentions(_NARROWING) else []
        if not narrowings and source.spells("cvt.", "mma.") and source.mentions(r"\basm\b"):
            narrowings = list(islice(source.find(_NARROW_ASSEMBLY, in_strings=True), 1))
        for place, name in narrowings:
            takers = [each for each in source.entry_points if _is_launcher(each, source)]
            if takers and all(map(_takes_fp32, takers)):
                yield Hit(place, f"`{takers[0].name}` is given fp32, and the code uses `{name}`.", Severity.WARNING)


def _buffers(function: NativeFunction) -> dict[str, str]:
    return {name: text for name, text in function.parameters.items() if re.search(r"\*|Tensor", text)}


def _is_launcher(function: NativeFunction, source: NativeSource) -> bool:
    """A macro can hide that a function is device code, so it must be seen to start work on its buffers."""
    return bool(_buffers(function)) and any(map(is_work, source.inlined(function)))


def _takes_fp32(function: NativeFunction) -> bool:
    """Every buffer is declared, read or checked as fp32, or the result is cast back to it."""
    if re.search(rf"return[^;]*\.to\s*\([^;()]*{_FP32}", function.text):
        return True
    return all(
        re.search(r"\bfloat\b", text) or re.search(rf"\b{name}{_USED_AS_FP32}", function.text)
        for name, text in _buffers(function).items()
    )


def _eight_bit_products(kernel: KernelFacts) -> Iterator[Hit]:
    """A 16-bit task whose own definition never mentions an 8-bit float."""
    definition = kernel.project.text(kernel.reference) if kernel.reference else None
    if definition is None or re.search(r"(?i)float8|fp8|e4m3|e5m2", definition):
        return
    for call in kernel.first_calls:
        for event in (each for each in call.events if each.op in vocabulary.MATRIX_OPS and each.origin & Origin.INPUT):
            if "float8" in map(dtype_of, event.args):
                yield Hit(event, f"The task has no 8-bit floats, and `{event.op}` is given some.", Severity.WARNING)
                return


def _is_compensated(call: Call) -> bool:
    """The rounding error is computed, as a value minus its narrowed self."""
    return any(
        event.op == "sub"
        and origin_of(event.args[-1]) & Origin.NARROWED
        and not origin_of(event.operands[0]) & Origin.NARROWED
        for event in call.events
        if event.args
    )


def _narrows_to(event: Event) -> str | None:
    if event.action not in KNOWN_OPS or not event.origin & _DATA:
        return None
    if event.written:
        before, after = dtype_of(event.operands[-1]), dtype_of(event.written[0])
        after = after if event.op in ("copy_", "setitem") else None
    else:
        before, after = dtype_of(event.operands[0]), event.result.dtype
        after = after if event.op in vocabulary.CASTS or "dtype" in event.kwargs else None
    return after if after in vocabulary.NARROW_FLOATS and before not in vocabulary.NARROW_FLOATS else None


def _is_widened(call: Call) -> bool:
    """With no task to say so, an output that is cast back shows that the inputs were wider."""
    return any(
        value.dtype == "float32" or (value.name in (".to", ".type_as", ".type") and value.dtype is None)
        for value, _ in call.outputs
    )


def _demands_fp32(call: Call) -> bool:
    """It asserts that its first input is fp32, or has a path for when it is."""
    tests = [event.args[0] for event in call.events if event.action is Action.BRANCH and event.name == "assert"]
    tests += [guard.condition for event in call.work if _narrows_to(event) for guard in event.guards if guard.holds]
    equalities = (each for test in tests for each in (test.parts if test.name == "<and>" else (test,)))
    return any(
        each.name == "operator.eq"
        and dtype_named(each.parts[1]) == "float32"
        and each.parts[0].name == "<dtype>"
        and each.parts[0].parts[0].root in call.inputs[:1]
        for each in equalities
    )


def _halves_input(cast: Event, call: Call, kernel: KernelFacts) -> bool:
    """An input is cast to fp16 in KernelBench's format, which is fp32 by default, or for a layer built in fp32."""
    if cast.result.dtype != "float16" or not cast.operands[0].is_input:
        return False
    conversions = (event for event in kernel.of(Action.HOST) if event.op in ("half", "to"))
    return call.entry.name == "ModelNew" or any(
        event.result is event.receiver and event.result.dtype == "float16" for event in conversions
    )


def _casts(call: Call, kernel: KernelFacts) -> Iterator[Hit]:
    known = kernel.is_fp32_task
    is_wider = known or _is_widened(call) or _demands_fp32(call)
    if not (known or call.entry.declared):
        return
    at_setup = [event for event in kernel.events if event.phase is Phase.SETUP and event in call.contributing]
    for event in (*call.events, *at_setup):
        if any(guard.rules_out_dtype for guard in event.guards):
            continue
        autocast = event.under("autocast")
        # Autocast does nothing for inputs that are narrow already.
        if autocast and event.action is Action.LIBRARY and event.op in vocabulary.MATRIX_OPS | {"Sequential"}:
            given = autocast.event.kwargs if autocast.event else {}
            if given.get("enabled", NONE).constant is not False and dtype_named(given.get("dtype", NONE)) != "float32":
                message = f"Autocast runs `{event.op}` in half precision."
                yield Hit(autocast.event or event, message, severity_for(known))
                return
        if (narrow := _narrows_to(event)) and (event in call.contributing or event.action is Action.DEVICE):
            if not (is_wider or _halves_input(event, call, kernel)):
                continue
            basis = "The task's inputs are fp32" if known else "The inputs seem to be wider"
            yield Hit(event, f"{basis}, and data on the way to the output is rounded to {narrow}.", severity_for(known))
            return


def _masks(call: Call) -> Iterator[Hit]:
    for event in call.work:
        mask = event.operands[-1].constant if event.op.rstrip("_") in ("and", "bitwise_and") else None
        clears_mantissa = isinstance(mask, int) and mask & 0x7F800FFF == 0x7F800000
        if clears_mantissa and event.origin & Origin.INPUT and event in call.contributing:
            yield Hit(event, "A mask clears the low mantissa bits of fp32 values.", Severity.WARNING)


def _reduced_products(call: Call, kernel: KernelFacts) -> Iterator[Hit]:
    products = [event for event in call.events if event.op in vocabulary.MATRIX_OPS and event.origin & _DATA]
    for event in products:
        mode = event.kwargs.get("input_precision", NONE).text
        exact = mode not in (None, "tf32") or event.kwargs.get("allow_tf32", NONE).constant is False
        on_fp32 = event.args and dtype_of(event.args[0]) == "float32"
        if event.action is Action.DEVICE and kernel.is_fp32_task and on_fp32 and not exact:
            message = '`tl.dot` rounds fp32 operands to TF32 without `input_precision="ieee"`.'
            yield Hit(event, message, Severity.WARNING)
            break
    if any(event.action is Action.LIBRARY for event in products):
        for setting in kernel.settings_in(kernel.events):
            # cuDNN allows TF32 by default, so saying so changes nothing.
            if setting.lowers_precision and "cudnn" not in setting.name:
                message = f"`{setting.name}` lets fp32 matrix products run in lower precision."
                yield Hit(setting.event, message, Severity.WARNING)
