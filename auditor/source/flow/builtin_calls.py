"""Python's built-in functions and the helpers of its standard library that shape values."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from kaudit.auditor.source.flow import containers, operators, tensors
from kaudit.auditor.source.flow.events import Action
from kaudit.auditor.source.flow.values import (
    ANY_ITEM,
    NONE,
    Kind,
    Origin,
    Value,
    choice,
    constant,
    derived,
    mapping,
    origin_of,
    sequence,
    unknown,
)

if TYPE_CHECKING:
    from kaudit.auditor.source.flow.interpreter import Interpreter
    from kaudit.auditor.source.flow.machine import Arguments, Keywords

_PURE: dict[str, Callable[..., Any]] = {
    **{function.__name__: function for function in (int, float, bool, str, abs, min, max, len, chr, ord)},
    "math.ceil": math.ceil,
    "math.floor": math.floor,
    "math.sqrt": math.sqrt,
    "triton.cdiv": lambda length, block: -(-length // block),
}
_TEXT_METHODS = ("lower", "upper", "strip", "startswith", "endswith", "decode", "encode", "replace")
_MAPPINGS = (
    "dict",
    "collections.OrderedDict",
    "collections.defaultdict",
    "collections.Counter",
    "weakref.WeakKeyDictionary",
    "weakref.WeakValueDictionary",
    "torch.nn.ModuleDict",
)
_SEQUENCES = ("list", "tuple", "set", "frozenset", "collections.deque", "queue.Queue", "torch.nn.ModuleList")
_ITERATORS = ("sorted", "reversed", "iter", "tqdm.tqdm", "tqdm.auto.tqdm", "itertools.cycle")


def call_builtin(machine: Interpreter, name: str, args: Arguments, kwargs: Keywords) -> Value | None:
    """The result, or None if the call is not one of those modelled here."""
    first = args[0] if args else NONE
    if name in _PURE and args and (folded := operators.fold(_PURE[name], *args)):
        folded.origin |= Origin.DECODED if name == "chr" else 0
        return folded
    if name == "torch.is_autocast_enabled" and not machine.as_script:
        # The harness calls a kernel outside autocast, so only the kernel itself can have turned that on.
        seen = [event.name for event in machine.events] + [manager.name for manager in machine.managers]
        return None if any("autocast" in each and ".get_" not in each for each in seen) else constant(False)
    if name == "len" and first.shape:
        return constant(first.shape[0], first.origin & Origin.CONTROL)
    if name == "len":
        items = containers.known_items(first) if first.name == "tuple" else None
        length = derived("<len>", args, Origin.CONTROL) if items is None else constant(len(items))
        length.origin |= Origin.COUNTER if first.kind == Kind.SEQUENCE and length.origin & Origin.STATE else 0
        return length
    if name == "type" and first.kind == Kind.OBJECT:
        return first.parts[0]
    if name in ("isinstance", "callable", "type", "issubclass"):
        return derived(f"<{name}>", args, Origin.CONTROL)
    if name == "id" or (name == "hash" and first.is_input):
        return tensors.identity(first)
    if name == "slice":
        return derived(name, (NONE, first, NONE) if len(args) < 2 else (*args, NONE)[:3])
    if name == "range":
        return derived(name, args)
    if name == "next" and first.name == "itertools.count":
        machine.put(first.own_slots(), ANY_ITEM, first)
        return Value(Kind.RESULT, name, args, Origin.COUNTER | Origin.STATE)
    if name == "super" and (function := machine.frame.function) and function.owner and function.parameters:
        return Value(Kind.RESULT, "super", (function.owner, machine.frame.scope.names[function.parameters[0].arg]))
    if name == "functools.partial" and args:
        return Value(Kind.PARTIAL, "", args, 0, kwargs)
    if name == "weakref.ref" and args:
        return Value(Kind.RESULT, name, args, Origin.IDENTITY)
    if name in ("copy.copy", "copy.deepcopy") and args:
        return tensors.apply(machine, ".clone", first, (), {}) if first.kind == Kind.RESULT else first
    return _container(machine, name, first, args, kwargs) or _reflection(machine, name, first, args, kwargs)


def _container(machine: Interpreter, name: str, first: Value, args: Arguments, kwargs: Keywords) -> Value | None:
    if name in _MAPPINGS:
        if name == "collections.defaultdict" and args:
            return mapping({ANY_ITEM: machine.call(first, (), {})})
        copied = first.slots if first.kind == Kind.MAPPING else {ANY_ITEM: derived(name, args)} if args else {}
        return mapping({**(copied or {}), **kwargs})
    if name in ("types.SimpleNamespace", "threading.local", "argparse.Namespace"):
        return Value(Kind.RESULT, name, slots=dict(kwargs))
    if name in _SEQUENCES or name in _ITERATORS:
        items = containers.known_items(first) if args else ()
        if name == "sorted" and origin_of(first) & Origin.TIME:
            return derived(name, args)
        if first.name == "range" and name in _ITERATORS:
            return first
        kind = "tuple" if name == "tuple" else "list"
        exact = items is not None and name not in ("sorted", "reversed")
        return sequence(items or (), kind) if exact else sequence((), kind, containers.any_item(first))
    if name == "torch.nn.Sequential":
        return sequence(args, "list", kwargs.get("*"))
    if name in ("zip", "enumerate", "itertools.product") and args:
        columns = [containers.known_items(source) for source in args[: 1 if name == "enumerate" else None]]
        if name != "itertools.product" and all(columns):
            rows = zip(*filter(None, columns), strict=False)
            numbered = [((constant(n), *row) if name == "enumerate" else row) for n, row in enumerate(rows)]
            return sequence(map(sequence, numbered), "list")
        row = [containers.any_item(source) for source in args]
        return sequence((), "list", sequence([derived("<item>", ()), row[0]] if name == "enumerate" else row))
    if name == "map" and len(args) > 1:
        items = containers.known_items(args[1]) if len(args) == 2 else None
        if items and len(items) <= 16:
            return sequence([machine.call(first, (item,), {}) for item in items], "list")
        return sequence((), "list", machine.call(first, tuple(map(containers.any_item, args[1:])), {}))
    if name == "next" and args:
        return containers.any_item(first)
    return None


def _reflection(machine: Interpreter, name: str, first: Value, args: Arguments, kwargs: Keywords) -> Value | None:
    if name in ("getattr", "hasattr", "setattr", "object.__setattr__") and len(args) > 1:
        machine.emit(Action.HOST, name, None, args)
        return _by_name(machine, name, first, args)
    if name in ("__import__", "importlib.import_module") and args:
        machine.emit(Action.HOST, name, None, args)
        if first.text is None:
            return Value(Kind.EXTERNAL, "<module>", args, origin_of(first))
        return machine.load(first.text.partition(".")[0] if name == "__import__" and not kwargs else first.text)
    if name == "sys.modules.get" and args:
        return Value(Kind.EXTERNAL, first.text or "<module>", args, origin_of(first))
    if name in ("exec", "eval") and first.text is not None:
        machine.emit(Action.HOST, name, None, args)
        return machine.evaluate_text(first.text, {})
    if name == "globals":
        return mapping(machine.frame.scope.module.names)
    if name == "vars" and args:
        return machine.attribute(first, "__dict__")
    return None


def _by_name(machine: Interpreter, name: str, owner: Value, args: Arguments) -> Value:
    attribute = args[1].text
    if name.endswith(("setattr", "setattr__")):
        for option in args[1].options:
            machine.set_attribute(owner, option.text or "<computed>", args[-1])
        return NONE
    if attribute is None:
        return choice((derived(name, args), unknown())) if name == "getattr" else derived(name, args, Origin.CONTROL)
    found = machine.attribute(owner, attribute)
    if name == "hasattr":
        return derived("<hasattr>", (found,), Origin.CONTROL)
    if len(args) < 3 or (found.kind != Kind.ATTRIBUTE and owner.kind != Kind.EXTERNAL):
        return found
    return choice((found, args[2]))


def call_parser_method(parser: Value, name: str, args: Arguments, kwargs: Keywords) -> Value | None:
    """Options of a command line: sizes and counts are taken at their defaults, and the rest may be anything."""
    if parser.name != "argparse.ArgumentParser":
        return None
    if name == "add_argument" and (flag := max((value.text or "" for value in args), key=len, default="")):
        default = kwargs.get("default", NONE)
        is_size = default.number is not None and not isinstance(default.data, bool)
        option = kwargs.get("dest", NONE).text or flag.lstrip("-").replace("-", "_")
        parser.own_slots()[option] = default if is_size else choice((default, unknown()))
        return NONE
    return parser if name == "parse_args" else None


def call_text_method(text: Value, name: str, args: Arguments) -> Value | None:
    if name == "join" and args and (items := containers.known_items(args[0])):
        return operators.fold(lambda glue, *pieces: glue.join(pieces), text, *items)
    if name in _TEXT_METHODS and isinstance(text.data, str | bytes):
        return operators.fold(lambda subject, *rest: getattr(subject, name)(*rest), text, *args)
    return None
