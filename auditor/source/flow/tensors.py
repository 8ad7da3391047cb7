"""What tensor ops do to values: their type, size, device, memory and origin."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from kaudit.auditor.source.flow import vocabulary as names
from kaudit.auditor.source.flow.events import Action, Event
from kaudit.auditor.source.flow.staleness import stale_maker
from kaudit.auditor.source.flow.values import (
    NONE,
    Kind,
    Origin,
    Value,
    choice,
    constant,
    derived,
    joint_origin,
    leaves,
    origin_of,
    sequence,
)

if TYPE_CHECKING:
    from kaudit.auditor.source.flow.machine import Arguments, Keywords, Machine

_REPLACING = names.CONSTANT_FILLS | names.RANDOM_FILLS | {"copy_", "copyto", "setitem", "store"}


def is_tensor(value: Value) -> bool:
    return value.tensor or (value.kind == Kind.CHOICE and any(option.tensor for option in value.parts))


def dtype_named(value: Value) -> str | None:
    """The dtype that a value such as `torch.half` or `x.dtype` stands for."""
    if value.kind == Kind.CHOICE:
        found = {dtype_named(option) for option in value.parts}
        return found.pop() if len(found) == 1 else None
    if value.kind > Kind.EXTERNAL:
        return None
    name = (value.name if value.kind == Kind.EXTERNAL else value.text or "").rpartition(".")[2]
    name = names.DTYPE_ALIASES.get(name, "float8" if name.startswith("float8") else name)
    return name if name in names.DTYPE_BYTES else None


def dtype_of(value: Value) -> str | None:
    if value.kind == Kind.RESULT:
        return value.dtype
    found = {option.dtype for option in value.options if option.kind != Kind.CONSTANT}
    return found.pop() if len(found) == 1 else None


def size_in_bytes(value: Value) -> int | None:
    if value.shape is None or value.dtype is None:
        return None
    return math.prod(value.shape) * names.DTYPE_BYTES[value.dtype]


def names_gpu(value: Value) -> bool:
    return bool(origin_of(value) & Origin.GPU) or any(
        (option.text or "").startswith(("cuda", "xpu", "mps")) for option in value.options
    )


def view(source: Value, name: str, extra: Arguments = ()) -> Value:
    if source.kind == Kind.CHOICE:
        return choice(view(option, name, extra) for option in source.parts if option.kind != Kind.CONSTANT)
    origin = source.origin if source.kind in (Kind.RESULT, Kind.ATTRIBUTE) else origin_of(source)
    result = Value(Kind.RESULT, name, (source, *extra), origin, event=source.event, dtype=source.dtype)
    result.tensor = source.tensor or name != "[]"
    if source.kind in (Kind.RESULT, Kind.ATTRIBUTE):
        result.base = source.root
    return result


def index(source: Value, key: Value) -> Value:
    if any(leaf.tensor for leaf in leaves(key)):
        gathered = derived("[]", (source, key))
        gathered.tensor, gathered.dtype = True, source.dtype
        return gathered
    result = view(source, "[]", (key,))
    if source.shape and (bounds := constant_slice(key)):
        result.shape = (len(range(source.shape[0])[bounds]), *source.shape[1:])
    return result


def constant_slice(key: Value) -> slice | None:
    bounds = [part.data for part in key.parts if part.kind == Kind.CONSTANT and isinstance(part.data, int | None)]
    return slice(*bounds) if key.name == "slice" and len(bounds) == 3 and bounds[2] != 0 else None


def metadata(source: Value, name: str, args: Arguments = ()) -> Value:
    control = origin_of(source) & Origin.CONTROL
    if name == "dtype" and (dtype := dtype_of(source)):
        return Value(Kind.EXTERNAL, f"torch.{dtype}", (), control)
    if source.shape is not None and name in ("numel", "shape", "size"):
        if name == "numel":
            return constant(math.prod(source.shape), control)
        if not args:
            return sequence(constant(length, control) for length in source.shape)
    if name == "element_size" and source.dtype:
        return constant(names.DTYPE_BYTES[source.dtype], control)
    device = origin_of(source) & (Origin.GPU | Origin.UNKNOWN) if name == "device" else 0
    return Value(Kind.RESULT, f"<{name}>", (source,), control | device)


def identity(source: Value) -> Value:
    return Value(Kind.RESULT, "<identity>", (source,), origin_of(source) & Origin.CONTROL | Origin.IDENTITY)


def apply(machine: Machine, name: str, receiver: Value | None, args: Arguments, kwargs: Keywords) -> Value:
    """A framework op, as a function or as a method."""
    op = name.rpartition(".")[2]
    subject = receiver or (args[0] if args else NONE)
    if op in names.METADATA:
        return metadata(subject, op, args if receiver else args[1:])
    if op in names.IDENTITIES:
        return identity(subject)
    if op in names.VIEWS and subject.kind != Kind.SEQUENCE:
        result = view(subject, op, args if receiver else args[1:])
        if subject.kind != Kind.CHOICE:
            result.shape = _view_shape(subject.shape, op, result.parts[1:])
        if op == "as_subclass":
            machine.emit(Action.HOST, name, receiver, args).result = result
        if op == "view" and args and dtype_named(args[0]):
            result.dtype = None
        return result
    if op in names.FACTORIES or (op in ("normal", "uniform") and not is_tensor(subject)):
        return _allocate(machine, machine.emit(Action.ALLOCATE, name, receiver, args, kwargs), subject)
    if op in names.CASTS and receiver is not None:
        return _cast(machine, name, receiver, args, kwargs)
    event = machine.emit(Action.DEVICE if machine.on_device else Action.LIBRARY, name, receiver, args, kwargs)
    note_stale(machine, event, subject)
    in_place = (op.endswith("_") and not op.endswith("__")) or op in ("fill", "copyto")
    if in_place or ("inplace" in kwargs and kwargs["inplace"].constant is True):
        overwrite(machine, event, subject)
        return subject
    if kwargs.get("out", NONE).kind != Kind.CONSTANT:
        sources = (value for value in event.operands if value is not kwargs["out"])
        event.written = kwargs["out"].parts if kwargs["out"].kind == Kind.SEQUENCE else (kwargs["out"],)
        origin = derived("", sources).origin
        for target in event.written:
            machine.write(target, event, origin, replace=_is_whole(target))
        return kwargs["out"]
    if op in names.HOST_READS:
        result = machine.result(event, ~(Origin.GPU | Origin.REPLAYED))
        if op == "numpy":
            result.tensor, result.base = True, subject.root
        return result
    result = machine.result(event, -1 if op in ("clone", "copy") else ~Origin.REPLAYED)
    result.tensor = not event.origin & Origin.TIME
    result.dtype = dtype_named(kwargs["dtype"]) if "dtype" in kwargs else _promoted(event.operands)
    if "device" in kwargs and names_gpu(kwargs["device"]):
        result.origin |= Origin.GPU
    if op == "clone" or name.startswith("operator."):
        result.shape = subject.shape
    return result


def _view_shape(shape: tuple[int, ...] | None, op: str, args: Arguments) -> tuple[int, ...] | None:
    numbers = [value.constant for value in args]
    if shape is None or op == "detach":
        return shape
    if (op in ("flatten", "ravel") and not args) or (op in ("view", "reshape") and numbers == [-1]):
        return (math.prod(shape),)
    if op == "narrow" and len(numbers) == 3 and numbers[0] == 0 and isinstance(numbers[2], int):
        return (numbers[2], *shape[1:])
    return None


def note_stale(machine: Machine, event: Event, subject: Value) -> None:
    if machine.fresh > Origin.CALLS[0] and not machine.capturing:
        replaced = event.kwargs.get("out") or (subject if event.op in _REPLACING else None)
        read = (leaf for value in event.operands if value is not replaced for leaf in leaves(value))
        event.stale = next(filter(None, (stale_maker(value, machine.fresh) for value in read)), None)


def overwrite(machine: Machine, event: Event, target: Value) -> None:
    """Record an op that writes into `target`."""
    event.written, event.result = (target,), target
    if event.op in _REPLACING:
        sources = [value for value in event.operands if value is not target]
        origin = joint_origin(sources) | (Origin.RANDOM if event.op in names.RANDOM_FILLS else 0)
        machine.write(target, event, origin, replace=_is_whole(target))
    else:
        machine.write(target, event, event.origin & ~Origin.REPLAYED, replace=False)


def _is_whole(target: Value) -> bool:
    # An argument that is written is an output, so what it held before no longer matters.
    return all(option.name == option.root.name or option.is_input for option in target.options)


def _promoted(operands: Arguments) -> str | None:
    found = {dtype_of(value) for value in operands if is_tensor(value)}
    if None in found or not found:
        return None
    return max(sorted(filter(None, found)), key=lambda dtype: ("float" in dtype, names.DTYPE_BYTES[dtype]))


def _allocate(machine: Machine, event: Event, subject: Value) -> Value:
    like = event.op.endswith("_like") or event.op.startswith("new_")
    result = machine.result(event, Origin.CONTROL & ~Origin.STATE)
    result.tensor = True
    if event.op in names.RANDOM_FACTORIES or event.op in ("normal", "uniform"):
        result.origin |= Origin.RANDOM
    if "full" in event.op:
        result.origin |= origin_of(event.argument(1, "fill_value")) & Origin.INPUT
    is_numpy = event.name.startswith(("numpy.", "cupy.", "."))
    if "dtype" in event.kwargs:
        result.dtype = dtype_named(event.kwargs["dtype"])
    elif like:
        result.dtype = dtype_of(subject)
    elif event.op.startswith(("randint", "randperm", "arange")):
        result.dtype = "int64"
    elif "**" not in event.kwargs:
        result.dtype = (dtype_named(event.argument(1)) or "float64") if is_numpy else machine.default_dtype
    device = event.kwargs.get("device") or event.kwargs.get("**") or (subject if like else None)
    if device is None:
        result.origin |= Origin.GPU if event.name.startswith("cupy.") else machine.default_origin
    else:
        result.origin |= Origin.GPU if names_gpu(device) else origin_of(device) & Origin.UNKNOWN
    result.shape = subject.shape if event.op.endswith("_like") else _shape(event)
    return result


def _shape(event: Event) -> tuple[int, ...] | None:
    sizes = (event.kwargs["size"],) if "size" in event.kwargs else event.args
    if listed := next((size for size in sizes if size.kind == Kind.SEQUENCE), None):
        if listed.slots or not listed.parts:
            return None if listed.slots else ()
        sizes = listed.parts
    elif event.op in ("arange", "linspace", "eye", "randint", "normal", "uniform"):
        return None
    elif event.op == "full" or (len(sizes) == 2 and dtype_named(sizes[1])):
        sizes = sizes[:1]
    lengths = tuple(int(size.number) for size in sizes if size.number is not None and 0 <= size.number < 2**62)
    return lengths if sizes and len(lengths) == len(sizes) else None


def _cast(machine: Machine, name: str, source: Value, args: Arguments, kwargs: Keywords) -> Value:
    op, before = name[1:], dtype_of(source)
    given = (*args, *kwargs.values())
    after = dtype_named(Value(Kind.EXTERNAL, op)) or next(filter(None, map(dtype_named, given)), None)
    to_gpu = op == "cuda" or any(map(names_gpu, given))
    to_host = op == "cpu" or any(value.text == "cpu" for value in given)
    on_gpu = bool(origin_of(source) & Origin.GPU)
    retyped = after is None and ("dtype" in kwargs or op in ("type_as", "astype", "type") or _may_be_dtype(args))
    rearranged = "memory_format" in kwargs or (op == "contiguous" and source.name in (*names.TRANSPOSES, "[]"))
    moved = to_host or (to_gpu and not on_gpu and not source.is_input)
    if after in (None, before) and not (retyped or rearranged or moved):
        result = view(source, op)
        result.shape = source.shape
        result.origin |= joint_origin(given) & Origin.UNKNOWN
        return result
    event = machine.emit(Action.DEVICE if machine.on_device else Action.LIBRARY, name, source, args, kwargs)
    note_stale(machine, event, source)
    result = machine.result(event, ~Origin.GPU if to_host else -1, Origin.GPU if to_gpu else 0)
    result.tensor, result.shape, result.dtype = True, source.shape, None if retyped else after or before
    if op == "type_as":
        result.parts = (source,)  # The other tensor lends only its dtype.
    if after in names.NARROW_FLOATS and before in (None, "float32", "float64"):
        result.origin |= Origin.NARROWED
    return result


def _may_be_dtype(args: Arguments) -> bool:
    return any(
        option.name in ("<dtype>", "element_ty", "<unknown>") or dtype_named(option) or option.tensor
        for value in args
        for option in value.options
    )
