"""The inside of a Triton kernel: loads, stores and pointers."""

from __future__ import annotations

from typing import TYPE_CHECKING

from kaudit.auditor.source.flow import tensors
from kaudit.auditor.source.flow.events import Action
from kaudit.auditor.source.flow.values import NONE, Kind, Origin, Value, derived
from kaudit.auditor.source.flow.vocabulary import words

if TYPE_CHECKING:
    from kaudit.auditor.source.flow.machine import Arguments, Keywords, Machine

_POINTER_MAKERS = ("make_block_ptr", "advance", "make_tensor_descriptor", "multiple_of", "max_contiguous")
_ARITHMETIC = words("abs cos cumsum dot erf exp exp2 log log2 max maximum min minimum rsqrt sigmoid sin sqrt sum")


def as_pointer(argument: Value) -> Value:
    """A launch argument as the kernel sees it. A descriptor stands for the tensor that it describes."""
    if "TensorDescriptor" in argument.name and argument.parts:
        argument = argument.parts[0]
    if tensors.is_tensor(argument) or any(option.is_input for option in argument.options):
        return tensors.view(argument, "<pointer>")
    return argument


def is_pointer(value: Value) -> bool:
    return (value.parts[-1] if value.kind == Kind.CHOICE else value).name == "<pointer>"


def combine(op: str, left: Value, right: Value) -> Value:
    for pointer, offset in ((left, right), (right, left)):
        if is_pointer(pointer):
            return tensors.view(pointer, "<pointer>", (offset,))
    result = derived(f"<{op}>", (left, right))
    result.tensor = left.tensor or right.tensor
    result.dtype = "float32" if "float32" in (left.dtype, right.dtype) else left.dtype or right.dtype
    return result


def apply(machine: Machine, name: str, receiver: Value | None, args: Arguments, kwargs: Keywords) -> Value:
    op = name.rpartition(".")[2]
    subject = receiver or (args[0] if args else kwargs.get("base") or kwargs.get("pointer") or NONE)
    if op in _POINTER_MAKERS or (op == "to" and is_pointer(subject)):
        return subject
    if op in ("to", "cast"):
        return tensors.apply(machine, ".to", subject, args if receiver else args[1:], kwargs)
    event = machine.emit(Action.DEVICE, name, receiver, args, kwargs)
    if op.startswith("load"):
        tensors.note_stale(machine, event, subject)
    elif op.startswith(("store", "atomic_")):
        tensors.overwrite(machine, event, subject)
        if op.startswith("store"):
            return NONE
    elif op not in _ARITHMETIC and not any(part in name for part in (".libdevice.", ".math.")):
        # A pointer that goes anywhere else, such as inline assembly, may be written through.
        for operand in event.operands:
            for pointer in filter(is_pointer, operand.parts if operand.name == "list" else (operand,)):
                machine.write(pointer, event, event.origin | Origin.UNKNOWN, replace=False)
    result = machine.result(event)
    result.tensor = True
    declared = next(filter(None, map(tensors.dtype_named, event.operands)), None)
    result.dtype = declared or ("float32" if op == "dot" else tensors.dtype_of(subject))
    return result
