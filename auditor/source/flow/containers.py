"""Lists, tuples, sets and dicts."""

from __future__ import annotations

from typing import TYPE_CHECKING

from kaudit.auditor.source.flow import tensors
from kaudit.auditor.source.flow.events import Action
from kaudit.auditor.source.flow.values import (
    ANY_ITEM,
    ANY_KEY,
    NONE,
    Kind,
    Origin,
    Value,
    choice,
    constant,
    derived,
    last_call,
    mapping,
    origin_of,
    sequence,
    unknown,
)

if TYPE_CHECKING:
    from kaudit.auditor.source.flow.machine import Arguments, Keywords, Machine


def known_items(value: Value) -> tuple[Value, ...] | None:
    """What iterating gives, if that is known exactly."""
    slots = value.slots or {}
    if value.kind == Kind.SEQUENCE and not slots:
        return value.parts
    if value.kind == Kind.CHOICE:
        rows = [known_items(option) for option in value.parts if option.kind != Kind.CONSTANT]
        if None not in rows and len({len(row or ()) for row in rows}) == 1:
            return tuple(choice(column) for column in zip(*filter(None, rows), strict=True))
    if value.kind == Kind.MAPPING and ANY_ITEM not in slots:
        return tuple(constant(key) for key in slots)
    return None


def any_item(value: Value) -> Value:
    """One value that stands for whatever iterating gives."""
    if value.kind == Kind.CHOICE:
        return choice(any_item(option) for option in value.parts)
    if value.kind == Kind.SEQUENCE:
        return choice(value.items())
    if value.kind == Kind.MAPPING:
        slots = value.slots or {}
        return choice(slots[key] if key is ANY_KEY else constant(key) for key in slots if key is not ANY_ITEM)
    return tensors.view(value, "[]") if value.tensor or value.is_input else derived("<item>", (value,))


def get_item(owner: Value, key: Value) -> Value:
    if owner.kind == Kind.CHOICE:
        return choice(get_item(option, key) for option in owner.parts if option is not NONE)
    if owner.kind not in (Kind.SEQUENCE, Kind.MAPPING):
        return _opaque_item(owner, key)
    slots = owner.slots or {}
    if key.name == "slice":
        bounds = tensors.constant_slice(key)
        if bounds is None or slots:
            return sequence((), owner.name, any_item(owner))
        return sequence(owner.parts[bounds], owner.name)
    if key.kind == Kind.CONSTANT and key.data in slots:
        found = slots[key.data]
    elif isinstance(key.constant, int) and ANY_ITEM not in slots and -len(owner.parts) <= key.data < len(owner.parts):
        found = owner.parts[key.data]
    elif key.kind == Kind.CONSTANT and owner.kind == Kind.MAPPING:
        found = slots.get(ANY_ITEM) or unknown()
    else:
        found = choice(owner.items())
    control = (owner.origin | origin_of(key)) & (Origin.STATE | Origin.CALLER)
    return found.marked(control) if control & ~found.origin else found


def _opaque_item(owner: Value, key: Value) -> Value:
    if isinstance(owner.constant, str | bytes) and (bounds := tensors.constant_slice(key)):
        return constant(owner.data[bounds], owner.origin | (Origin.DECODED if bounds.step == -1 else 0))
    if owner.name == "<input>" and not owner.tensor and isinstance(key.constant, int | str):
        # An argument of unknown type may be a bundle of tensors, each with memory of its own.
        member = Value(Kind.RESULT, "<input>", (owner,), owner.origin, owner.data)
        return owner.own_slots().setdefault(("member", key.data), member)
    if owner.name == "sys.modules":
        return Value(Kind.EXTERNAL, key.text or "<module>", (key,), origin_of(key))
    if owner.name == "__dict__" and owner.parts and key.text and owner.parts[0].kind == Kind.EXTERNAL:
        return Value(Kind.EXTERNAL, f"{owner.parts[0].name}.{key.text}")
    if owner.tensor or owner.is_input:
        return tensors.index(owner, key)
    if key.kind == Kind.CONSTANT and owner.slots and key.data in owner.slots:
        return owner.slots[key.data]
    return derived("[]", (owner, key), -1)


def set_item(machine: Machine, owner: Value, key: Value, value: Value) -> None:
    slots = owner.own_slots()
    if key.kind == Kind.CONSTANT:
        machine.put(slots, key.data, value)
        return
    add_item(machine, owner, value)
    if owner.kind == Kind.MAPPING:
        machine.put(slots, ANY_KEY, choice((slots[ANY_KEY], key)) if ANY_KEY in slots else key)


def add_item(machine: Machine, owner: Value, value: Value) -> None:
    """Add an item under an unknown key. What an earlier call stored is taken to be replaced by this call's."""
    slots = owner.own_slots()
    newest = last_call(value)
    kept = [old for old in slots[ANY_ITEM].options if not 0 < last_call(old) < newest] if ANY_ITEM in slots else []
    machine.put(slots, ANY_ITEM, choice((*kept, value)))


def call_method(machine: Machine, owner: Value, name: str, args: Arguments, kwargs: Keywords) -> Value:
    slots = owner.own_slots()
    first = args[0] if args else NONE
    if name in ("append", "appendleft", "add", "insert", "extend", "put", "add_module") and args:
        item = any_item(args[-1]) if name == "extend" else args[-1]
        machine.emit(Action.STORE, f".{name}", owner, (item,))
        add_item(machine, owner, item)
        return NONE
    if name in ("get", "pop", "setdefault") and owner.kind == Kind.MAPPING:
        default = args[1] if len(args) > 1 else NONE
        if first.kind == Kind.CONSTANT and first.data in slots:
            return get_item(owner, first)
        absent = not slots or (first.kind == Kind.CONSTANT and ANY_ITEM not in slots)
        found = default if absent else choice((get_item(owner, first), default))
        if name == "setdefault":
            machine.put(slots, first.data if first.kind == Kind.CONSTANT else ANY_ITEM, found)
        # The key stays among the operands, so that a test of the result shows what it is keyed on.
        return found.marked(origin_of(first) & Origin.IDENTITY) if origin_of(first) & Origin.IDENTITY else found
    if name in ("pop", "popleft", "popitem", "get"):
        return choice(owner.items())
    if name == "update":
        for key, value in (*(first.slots or {}).items(), *kwargs.items()):
            machine.put(slots, key, value)
        if args and first.kind != Kind.MAPPING:
            add_item(machine, owner, any_item(first))
        return NONE
    if name in ("items", "values", "keys"):
        return _entries(owner, name)
    if name == "copy" and owner.kind == Kind.MAPPING:
        return mapping(dict(slots))
    if name in ("copy", "to", "cuda", "eval", "train"):
        return owner
    machine.emit(Action.HOST, f".{name}", owner, args, kwargs)
    return derived(f".{name}", (owner, *args))


def _entries(owner: Value, name: str) -> Value:
    def entry(key: Value, value: Value) -> Value:
        return sequence((key, value)) if name == "items" else key if name == "keys" else value

    slots = owner.slots or {}
    exact = [entry(constant(key), value) for key, value in slots.items() if key not in (ANY_KEY, ANY_ITEM)]
    more = entry(slots.get(ANY_KEY) or unknown(), slots[ANY_ITEM]) if ANY_ITEM in slots else None
    return sequence(exact, "list", more)
