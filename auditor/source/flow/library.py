"""Calls that leave the repo's Python: frameworks, compiled extensions, and code that we cannot see."""

from __future__ import annotations

import builtins
import sys
from typing import TYPE_CHECKING

from kaudit.auditor.source.flow import builtin_calls, device, tensors, timers
from kaudit.auditor.source.flow import vocabulary as names
from kaudit.auditor.source.flow.events import Action, Event
from kaudit.auditor.source.flow.held_scripts import follow_held_scripts
from kaudit.auditor.source.flow.staleness import stale_maker
from kaudit.auditor.source.flow.values import (
    CONTENT,
    NONE,
    Kind,
    Origin,
    Value,
    joint_origin,
    leaves,
    origin_of,
    texts,
    unknown,
)

if TYPE_CHECKING:
    from kaudit.auditor.source.flow.interpreter import Interpreter
    from kaudit.auditor.source.flow.machine import Arguments, Keywords

_STANDARD = frozenset(sys.stdlib_module_names) | frozenset(dir(builtins))
_COLLECTIVES = tuple(
    f"torch.distributed.{start}" for start in ("all_", "reduce", "broadcast", "gather", "scatter", "recv")
)
_CALLABLE = (Kind.FUNCTION, Kind.PARTIAL)
_WITHOUT_BUFFERS = (Kind.CONSTANT, Kind.FUNCTION, Kind.CLASS, Kind.OBJECT)
_MODULE_METHODS = ("to", "cuda", "cpu", "eval", "train", "half", "bfloat16", "float", "double", "requires_grad_")
_FILE_RUNNERS = ("exec", "run_path", "spec_from_file_location")
_THREAD_STARTERS = ("Thread", "Timer", "Process", "submit", "apply_async", "start_new_thread", "fork")


def call_external(machine: Interpreter, callee: Value, args: Arguments, kwargs: Keywords) -> Value:
    name = callee.name
    top = name.partition(".")[0]
    if machine.on_device and top not in _STANDARD:
        return device.apply(machine, name, None, args, kwargs)
    if modelled := builtin_calls.call_builtin(machine, name, args, kwargs):
        return modelled
    if machine.as_script and (timed := timers.call_timer(machine, name, args, kwargs)):
        return timed
    op = name.rpartition(".")[2]
    if args and args[0].kind == Kind.FUNCTION and (name == "triton.jit" or op in ("lru_cache", "cache")):
        return machine.decorate(args[0], callee)
    if name in names.WRAPPERS and args:
        wrapper = Value(Kind.PARTIAL, name, args[:1], 0, {})
        wrapper.event = machine.emit(Action.HOST, name, None, args, kwargs)
        return wrapper
    if top in _STANDARD or name.startswith(names.HOST_NAMESPACES) or name.endswith(names.EXTENSION_LOADERS):
        return _call_host(machine, name, callee if callee.origin else None, args, kwargs)
    if top not in names.ARRAY_LIBRARIES or name.startswith("torch.ops.") != name.startswith("torch.ops.aten."):
        return call_opaque(machine, callee, args, kwargs)
    if name.startswith("torch.nn.") and op[:1].isupper():
        return _layer(machine, name, args, kwargs)
    if op in names.HOST_FUNCTIONS or name in names.FILE_READERS or (op[:1].isupper() and op not in names.FACTORIES):
        return _call_host(machine, name, None, args, kwargs)
    # A collective returns nothing, and fills the buffers that it is given.
    if any(value.kind in _CALLABLE for value in args) or name.startswith(_COLLECTIVES):
        return call_opaque(machine, callee, args, kwargs)
    return tensors.apply(machine, name, None, args, kwargs)


def _layer(machine: Interpreter, name: str, args: Arguments, kwargs: Keywords) -> Value:
    event = machine.emit(Action.HOST, name, None, args, kwargs)
    layer = machine.result(event, add=Origin.WEIGHT)
    if event.op in ("Parameter", "Buffer"):
        layer.tensor, layer.dtype, layer.shape = True, event.argument(0).dtype, event.argument(0).shape
    else:
        layer.dtype = tensors.dtype_named(kwargs["dtype"]) if "dtype" in kwargs else machine.default_dtype
        layer.origin |= Origin.GPU if tensors.names_gpu(kwargs.get("device", NONE)) else 0
    return layer


def _call_host(machine: Interpreter, name: str, receiver: Value | None, args: Arguments, kwargs: Keywords) -> Value:
    event = machine.emit(Action.HOST, name, receiver, args, kwargs)
    result, op, first = machine.result(event), event.op, event.argument(0)
    if name in names.CLOCKS or op in ("elapsed_time", "time_till", "get_elapsed_time"):
        result.origin = Origin.TIME
    elif name in names.STACK_READERS:
        result.origin |= Origin.CALLER
    elif op in ("getfile", "getsourcefile", "getframeinfo") and first.name == "inspect.currentframe":
        result.origin &= ~Origin.CALLER
    elif name == "os.getenv":
        result.origin |= Origin.ENVIRONMENT
    elif (name in names.FILE_READERS and not _only_writes(event)) or op in ("read_text", "read_bytes"):
        result.origin |= Origin.FILE
        result.tensor = name.startswith(("torch.", "numpy."))
    elif name.startswith(names.DECODERS) or name == "chr":
        result.origin |= Origin.DECODED
    elif name.startswith("random."):
        result.origin |= Origin.RANDOM
    elif name.endswith(names.EXTENSION_LOADERS):
        result.origin = Origin.CUSTOM | Origin.UNKNOWN
    elif op in ("current_device", "get_active_torch_device") or (op == "device" and tensors.names_gpu(first)):
        result.origin |= Origin.GPU
    elif op == "current_stream" and machine.stream is not None:
        return machine.stream
    elif name in ("sys.path.insert", "sys.path.append", "site.addsitedir") and args:
        folders = (machine.project.find_file(event.path, text) for text in texts(args[-1], limit=12) if text)
        machine.project.search_folders += filter(None, folders)
    elif op in _FILE_RUNNERS and args:
        for text in (text for text in texts(args[-1 if "spec" in op else 0], limit=12) if text.endswith(".py")):
            for path in machine.project.find_sources(event.path, text):
                machine.module_at(path, text.removesuffix(".py"))
    elif op == "set_stream":
        machine.stream = first
    elif op in ("capture_begin", "capture_end"):
        machine.capturing = op == "capture_begin"
    elif op == "set_default_device":
        machine.default_origin = Origin.GPU if tensors.names_gpu(first) else first.origin & Origin.UNKNOWN
    elif op == "set_default_dtype":
        machine.default_dtype = tensors.dtype_named(first) or machine.default_dtype
    _call_back(machine, event)
    return result


def _only_writes(call: Event) -> bool:
    mode = call.argument(1, "mode").text or "r"
    return call.op == "open" and set(mode).isdisjoint("r+")


def call_method(machine: Interpreter, owner: Value, name: str, args: Arguments, kwargs: Keywords) -> Value:
    if machine.on_device:
        return device.apply(machine, f".{name}", owner, args, kwargs)
    if owner.kind == Kind.CONSTANT and (folded := builtin_calls.call_text_method(owner, name, args)):
        return folded
    if parsed := builtin_calls.call_parser_method(owner, name, args, kwargs):
        return parsed
    if machine.as_script and (timed := timers.call_timer_method(machine, owner, name, args, kwargs)):
        return timed
    is_module = owner.kind in (Kind.OBJECT, Kind.PARTIAL) or (owner.name.startswith("torch.nn.") and not owner.tensor)
    if is_module and name in ("register_buffer", "register_parameter", "add_module") and len(args) > 1:
        machine.set_attribute(owner, args[0].text or "<computed>", args[1].marked(Origin.WEIGHT))
        return NONE
    if is_module and name in _MODULE_METHODS:
        return _convert_module(machine, owner, name, args, kwargs)
    if name == "update" and owner.name == "__dict__":
        for key, value in (*((args[0].slots or {}) if args else {}).items(), *kwargs.items()):
            machine.set_attribute(owner.parts[0], key if isinstance(key, str) else "<computed>", value)
        return NONE
    origin = origin_of(owner)
    unseen = bool(origin & Origin.UNKNOWN) or owner.is_input
    if name == "record_stream" or (name == "replay" and not args):
        event = machine.emit(Action.OPAQUE if name == "replay" else Action.HOST, f".{name}", owner, args, kwargs)
        for buffer in list(machine.captured) if name == "replay" else ():
            machine.write(buffer, event, machine.fresh | Origin.CAPTURED | Origin.CUSTOM, replace=True)
        return machine.result(event, add=Origin.GPU)
    is_extension = not owner.tensor and any(option.name.endswith(names.EXTENSION_LOADERS) for option in owner.options)
    looks_like_op = name in names.TENSOR_METHODS or name in names.METADATA or name in names.IDENTITIES
    may_be_op = unseen and not is_extension and (looks_like_op or name[-1] == "_" != name[0])
    if tensors.is_tensor(owner) or owner.name.endswith("default_rng") or may_be_op:
        return tensors.apply(machine, f".{name}", owner, args, kwargs)
    if is_extension or (unseen and name not in names.HOST_METHODS) or owner.kind == Kind.OBJECT:
        return call_opaque(machine, Value(Kind.ATTRIBUTE, name, (owner,), origin), args, kwargs)
    return _call_host(machine, f".{name}", owner, args, kwargs)


def _convert_module(machine: Interpreter, module: Value, name: str, args: Arguments, kwargs: Keywords) -> Value:
    event = machine.emit(Action.HOST, f".{name}", module, args, kwargs)
    given = (Value(Kind.EXTERNAL, name), *args, *kwargs.values())
    event.result = module
    module.dtype = next(filter(None, map(tensors.dtype_named, given)), module.dtype)
    if name == "cuda" or any(map(tensors.names_gpu, given)):
        module.origin |= Origin.GPU
    return module


def call_opaque(machine: Interpreter, callee: Value, args: Arguments, kwargs: Keywords) -> Value:
    """A call whose body we do not see. It may fill any buffer that it is given."""
    if callee.name == "weakref.ref" and callee.kind == Kind.RESULT:
        return callee.parts[0].marked(callee.origin)
    if callee.name.startswith("torch.nn.") and callee.kind == Kind.RESULT:
        in_place = callee.event.kwargs if callee.event else {}
        return tensors.apply(machine, callee.name, None, (*args, callee), {"inplace": in_place.get("inplace", NONE)})
    is_kernel = callee.kind == Kind.FUNCTION and bool(callee.data.device)
    custom = is_kernel or bool(callee.origin & Origin.CUSTOM) or callee.name.startswith("torch.ops.")
    name = f".{callee.name}" if callee.kind == Kind.ATTRIBUTE else callee.name if callee.kind != Kind.RESULT else "()"
    event = machine.emit(Action.CUSTOM if custom else Action.OPAQUE, name, callee, args, kwargs)
    if is_kernel and not callee.data.decorated("njit", "numba.jit"):
        event.origin |= Origin.GPU
    buffers = [(position, buffer) for position, value in enumerate(event.operands) for buffer in buffers_in(value)]
    # A call that once filled a buffer is its writer, so what the buffer held before is not an operand of it.
    filled = {id(buffer) for position, buffer in buffers if _is_filled_by(buffer, (name, position))}
    event.origin |= joint_origin(buffer for _, buffer in buffers)
    event.origin &= ~Origin.REPLAYED
    if machine.fresh > Origin.CALLS[0] and not machine.capturing:
        read = [buffer for position, buffer in buffers if position and id(buffer) not in filled]
        read += [value for value in event.args if value.origin & Origin.CUSTOM and not tensors.is_tensor(value)]
        event.stale = next(filter(None, (stale_maker(value, machine.fresh) for value in read)), None)
    added = Origin.UNKNOWN | (Origin.CUSTOM if custom else 0)
    for _, buffer in buffers:
        allocated = any(option.root.event and option.root.event.action is Action.ALLOCATE for option in buffer.options)
        if allocated and not any(map(_holds_operand, buffer.options)):
            machine.write(buffer, event, event.origin & ~Origin.CODE | added, replace=False)
    result = machine.result(event, ~(Origin.REPLAYED | Origin.CODE), added)
    _call_back(machine, event)
    return result


def _holds_operand(buffer: Value) -> bool:
    """It was drawn at random, or the inputs were copied into it."""
    contents = (buffer.root.slots or {}).get(CONTENT, NONE).options
    staged = (each.origin & Origin.INPUT and each.event and each.event.action is Action.LIBRARY for each in contents)
    return bool(buffer.root.origin & Origin.RANDOM) or any(staged)


def _is_filled_by(buffer: Value, writer: tuple[str, int]) -> bool:
    found = False
    for option in buffer.options:
        if option.kind == Kind.RESULT and option.tensor and not option.is_input:
            slots = option.own_slots()
            if not origin_of(option) & Origin.INPUT:
                slots[writer] = NONE
            found = found or writer in slots
    return found


def buffers_in(value: Value, depth: int = 0) -> list[Value]:
    """The tensors that an argument gives access to, through containers, addresses and wrappers."""
    if tensors.is_tensor(value) or value.is_input:
        return [value]
    found = []
    if depth < 4 and value.kind not in _WITHOUT_BUFFERS:
        holds = value.kind >= Kind.SEQUENCE or value.origin & (Origin.IDENTITY | Origin.UNKNOWN)
        if holds and (value.name == "<identity>" or not value.name.startswith("<")):
            for part in value.items() if value.kind >= Kind.SEQUENCE else value.parts:
                if part.kind != Kind.CONSTANT:
                    found += buffers_in(part, depth + 1)
    return found


def touched_by(event: Event) -> list[Value]:
    """Every tensor that the operands of an event may give access to."""
    return [option for operand in event.operands for buffer in buffers_in(operand) for option in buffer.options]


def _call_back(machine: Interpreter, event: Event) -> None:
    """Follow functions and scripts that are handed to other code, since it will run them."""
    if machine.script_strings:
        follow_held_scripts(machine, event)
    given = (*event.args, *event.kwargs.values())
    callbacks = [value for value in given if value.kind in _CALLABLE]
    if event.op in _THREAD_STARTERS and not callbacks:
        callbacks = [value for value in (event.argument(0, "target"),) if value.kind != Kind.CONSTANT]
    if not callbacks or event.op in ("wraps", "update_wrapper", "print", "signature", "getsource"):
        return
    passed = event.kwargs.get("args")
    data = tuple(leaves(passed)) if passed else tuple(value for value in event.args if value not in callbacks)
    named = event.kwargs.get("kwargs", NONE).slots or {}
    keywords = {"**": unknown(), **{key: value for key, value in named.items() if isinstance(key, str)}}
    outer = machine.managers
    machine.managers = (*outer, event.result)
    for callback in callbacks:
        if callback.kind == Kind.FUNCTION and callback.data.device:
            event.result.origin |= Origin.CUSTOM
        elif event.action is not Action.HOST or event.op in _THREAD_STARTERS or "key" not in event.kwargs:
            returned = machine.call(callback, data, keywords)
            event.result.origin |= joint_origin((returned,)) & (Origin.INPUT | Origin.CUSTOM)
    machine.managers = outer
