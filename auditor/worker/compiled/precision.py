"""Finds where a function loses precision between its loads and its stores."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from kaudit.auditor.worker.compiled.dataflow import Dataflow
from kaudit.auditor.worker.compiled.ptx import Instruction, names_in

_FORMATS = {
    "tf32": ("TF32", 19),
    "f16": ("fp16", 16),
    "bf16": ("bf16", 16),
    "e4m3": ("fp8", 8),
    "e5m2": ("fp8", 8),
    "e2m3": ("fp6", 6),
    "e3m2": ("fp6", 6),
    "e2m1": ("fp4", 4),
}
_TYPE = re.compile(r"(b?f16|t?f32|f64|e\dm\d|[su]\d+)(?:x\d)?")
_PRODUCTS = ("mma", "wmma", "wgmma", "tcgen05")
_COPIES = ("mov", "cvt", "prmt", "shl", "shr", "and", "neg", "selp")
_FP32_EXPONENT, _LOW_MANTISSA = 0x7F800000, 0xFFF
_TF32_MANTISSA_BITS = 10


@dataclass(frozen=True)
class Narrowing:
    instruction: Instruction
    to: str
    bits: int
    from_fp32: bool
    """Its data was loaded at full width, and not widened from 16 bits on the way."""


def narrowings(flow: Dataflow, *, has_narrow_buffers: bool) -> tuple[list[Narrowing], bool]:
    """The roundings whose error is lost, and whether others have theirs carried along, as in a split-precision sum."""
    on_path, wide = flow.on_path(), flow.on_path(lambda each: not _widens(each))
    found = [
        Narrowing(each, *format, from_fp32=each in wide)
        for each in flow.instructions
        if each in on_path and (format := _rounds_to(each) or (None if has_narrow_buffers else _masks_to(each, flow)))
    ]
    residuals = {each: _residuals(each.instruction, flow) for each in found}
    remainders = [name for each in residuals.values() for residual in each for name in flow.writes[residual]]
    low_parts = flow.after(remainders, lambda each: each.name in (*_COPIES, "mul"))
    # The compiler does not merge two roundings of one value when they are inline assembly.
    rounded = {each: (each.to, *flow.reads[each.instruction]) for each in found}
    high_parts = {rounded[each] for each in found if residuals[each]}
    lost = [each for each in found if rounded[each] not in high_parts and each.instruction not in low_parts]
    # Tensor cores drop the low bits of TF32 operands themselves, with no conversion to show it.
    products = (each for each in flow.instructions if each in on_path and _is_tf32_product(each))
    return [*lost, *(Narrowing(each, *_FORMATS["tf32"], from_fp32=True) for each in products)], bool(remainders)


def half_arithmetic(flow: Dataflow) -> list[Narrowing]:
    """Sums and products that are rounded to 16 bits. A split-precision scheme keeps its sums in fp32."""
    on_path = flow.on_path()
    return [
        Narrowing(each, *_FORMATS[types[0]], from_fp32=False)
        for each in flow.instructions
        if each.name in ("add", "sub", "mul", "fma") and each in on_path and (types := _types(each))
        if types[0] in _FORMATS
    ]


def is_product(instruction: Instruction) -> bool:
    return instruction.name in _PRODUCTS


def approximations(flow: Dataflow) -> Iterator[Instruction]:
    """Accurate library functions start from the same instructions, and refine the result with fused multiply-adds."""
    on_path = flow.on_path()
    refined = Counter(each.expression for each in flow.instructions if each.name == "fma")
    for each in flow.instructions:
        if "approx" in each.parts and each in on_path and refined[each.expression] < 2:
            yield each


def _types(instruction: Instruction) -> list[str]:
    return [found[1] for part in instruction.parts if (found := _TYPE.fullmatch(part))]


def _rounds_to(instruction: Instruction) -> tuple[str, int] | None:
    types = _types(instruction) if instruction.name == "cvt" else []
    if len(types) != 2 or types[0] not in _FORMATS or types[1][0] in "sue":
        return None
    target = _FORMATS[types[0]]
    return target if types[1] not in _FORMATS or target[1] < _FORMATS[types[1]][1] else None


def _masks_to(instruction: Instruction, flow: Dataflow) -> tuple[str, int] | None:
    """A mask that keeps an fp32's exponent and clears its low bits, on a value that is used as a float."""
    if instruction.opcode != "and.b32" or not re.fullmatch(r"-?[1-9]\d*|0x[\da-fA-F]+", instruction.operands[-1]):
        return None
    mask = int(instruction.operands[-1], 0)
    kept = (mask & 0x7FFFFF).bit_count()
    if mask & (_FP32_EXPONENT | _LOW_MANTISSA) != _FP32_EXPONENT or not 0 < kept <= _TF32_MANTISSA_BITS + 1:
        return None
    if sum(each.name == "fma" and each.expression == instruction.expression for each in flow.instructions) > 2:
        return None  # A step inside a library function.
    near = flow.after(flow.writes[instruction], _is_move) | flow.before(flow.reads[instruction], _is_move)
    return (f"{kept + 1} significant bits", kept + 9) if any("f32" in each.parts for each in near) else None


def _is_move(instruction: Instruction) -> bool:
    return instruction.name == "mov"


def _is_copy(instruction: Instruction) -> bool:
    return instruction.name in _COPIES


def _is_tf32_product(instruction: Instruction) -> bool:
    return is_product(instruction) and "tf32" in instruction.opcode and "load" not in instruction.parts


def _widens(instruction: Instruction) -> bool:
    """It takes 16 bits or fewer, which also happens by shifting or packing a bf16 into a float's upper half."""
    if instruction.name == "cvt":
        return _types(instruction)[-1:] not in (["f32"], ["f64"])
    if instruction.name == "mov":
        return bool(instruction.operands) and instruction.operands[-1].startswith("{") and "b32" in instruction.parts
    if is_product(instruction):
        return "tf32" not in instruction.opcode and "mma" in instruction.opcode.removeprefix("wmma")
    if instruction.name == "and":
        return instruction.operands[-1:] in (("-65536",), ("0xffff0000",))
    return instruction.name in ("shl", "prmt")


def _residuals(rounding: Instruction, flow: Dataflow) -> list[Instruction]:
    """The instructions that subtract the rounded value from the original, for a result that is used."""

    def origins(names: list[str]) -> set[str]:
        makers = flow.before(names, _is_copy)
        return {name for name in (*names, *(name for each in makers for name in flow.reads[each])) if name[0] != "<"}

    users = flow.after(flow.writes[rounding], _is_copy)
    rounded = {name for each in (rounding, *filter(_is_copy, users)) for name in flow.writes[each]}
    negated = any(each.name == "neg" for each in users)
    found = []
    for each in users:
        subtracts = each.name == "sub" or (each.name == "add" and negated) or each.name == "fma"
        if subtracts and each in flow.to_output and (each.name != "fma" or negated or _has_negative_factor(each)):
            others = [name for operand in each.operands[1:] for name in names_in(operand) if name not in rounded]
            if origins(others) & origins(flow.reads[rounding]):
                found.append(each)
    return found


def _has_negative_factor(instruction: Instruction) -> bool:
    return any(re.match(r"0[fd][89A-F]", operand) for operand in instruction.operands)
