"""Symbolic values, and where each came from."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Final

if TYPE_CHECKING:
    from kaudit.auditor.source.flow.events import Event
    from kaudit.auditor.source.parsing import PythonSource


class Origin:
    """Bits that say what a value depends on. Plain integers: `enum.Flag` doubles the time of a scan."""

    CALLS: Final = (1, 2, 4)
    """The contents of the inputs of an entry point's first, second and third call."""
    INPUT: Final = 7
    IDENTITY: Final = 1 << 3
    """An object's id, address or version counter."""
    WEIGHT: Final = 1 << 4
    STATE: Final = 1 << 5
    """Something that an earlier call left behind."""
    COUNTER: Final = 1 << 6
    TIME: Final = 1 << 7
    CALLER: Final = 1 << 8
    """The call stack or the command line."""
    ENVIRONMENT: Final = 1 << 9
    FILE: Final = 1 << 10
    DECODED: Final = 1 << 11
    RANDOM: Final = 1 << 12
    CODE: Final = 1 << 13
    """A string that holds C++, or names a file of it."""
    CUSTOM: Final = 1 << 14
    """The work of a Triton kernel or a compiled extension."""
    CAPTURED: Final = 1 << 15
    """Recorded into a CUDA graph, and so computed anew by each replay."""
    REPLAYED: Final = 1 << 16
    """On some path nothing but a copy of an earlier call's result."""
    GPU: Final = 1 << 17
    UNKNOWN: Final = 1 << 18
    """From code or callers that we cannot see."""
    NARROWED: Final = 1 << 19
    ASSUMED: Final = 1 << 20
    """A default in a benchmark's helper, which callers that we cannot see may override."""
    CONTROL: Final = STATE | COUNTER | CALLER | ENVIRONMENT
    """What a tensor's shape or type still depends on."""


class Kind:
    CONSTANT: Final = 0
    EXTERNAL: Final = 1
    """A dotted name outside the repo."""
    RESULT: Final = 2
    ATTRIBUTE: Final = 3
    """An attribute of something opaque."""
    FUNCTION: Final = 4
    CLASS: Final = 5
    OBJECT: Final = 6
    MODULE: Final = 7
    SEQUENCE: Final = 8
    MAPPING: Final = 9
    CHOICE: Final = 10
    PARTIAL: Final = 11
    """A callable with bound arguments: a method, `functools.partial` or a wrapper such as `torch.compile`."""
    IMPORT: Final = 12
    """A name imported from a repo module that has not been followed yet."""


Slots = dict[Any, "Value"]
CONTENT: Final = ("content",)
"""The slot that holds what was last written into a tensor."""
ANY_ITEM: Final = ("any",)
"""The slot that stands for items whose key or position is not known."""
ANY_KEY: Final = ("key",)
MAX_OPTIONS: Final = 8


@dataclass(eq=False, repr=False, slots=True)
class Value:
    kind: int
    name: str = ""
    parts: tuple[Value, ...] = ()
    """Operands, items or options."""
    origin: int = 0
    data: Any = None
    """A constant's value, or the definition of a function, class or module."""
    slots: Slots | None = None
    base: Value | None = None
    """The value whose memory this one shares."""
    event: Event | None = None
    tensor: bool = False
    dtype: str | None = None
    shape: tuple[int, ...] | None = None

    @property
    def op(self) -> str:
        """The last part of the name."""
        return self.name.rpartition(".")[2]

    @property
    def root(self) -> Value:
        return self.base or self

    @property
    def constant(self) -> Any:
        return self.data if self.kind == Kind.CONSTANT else None

    @property
    def number(self) -> float | None:
        return self.data if self.kind == Kind.CONSTANT and isinstance(self.data, int | float) else None

    @property
    def text(self) -> str | None:
        return self.data if self.kind == Kind.CONSTANT and isinstance(self.data, str) else None

    @property
    def options(self) -> tuple[Value, ...]:
        return self.parts if self.kind == Kind.CHOICE else (self,)

    @property
    def is_input(self) -> bool:
        return (self.base or self).name == "<input>"

    @property
    def was_written(self) -> bool:
        return CONTENT in (self.root.slots or ())

    def own_slots(self) -> Slots:
        root = self.base or self
        if root.slots is None:
            root.slots = {}
        return root.slots

    def items(self) -> list[Value]:
        """What a sequence or mapping may hold."""
        held = [value for key, value in (self.slots or {}).items() if key is not ANY_KEY]
        return [*self.parts, *held]

    def marked(self, origin: int) -> Value:
        """The same object, known also to depend on `origin`."""
        if self.kind == Kind.CHOICE:
            options = tuple(option.marked(origin) for option in self.parts)
            return Value(Kind.CHOICE, "", options, self.origin | origin)
        shared = self.data, self.slots, self.root, self.event, self.tensor, self.dtype, self.shape
        return Value(self.kind, self.name, self.parts, self.origin | origin, *shared)


@dataclass(eq=False)
class Scope:
    source: PythonSource
    parent: Scope | None = None
    names: Slots = field(default_factory=dict)
    outer_names: dict[str, Slots] = field(default_factory=dict)
    """Where names declared `global` or `nonlocal` are stored."""
    star_imports: list[Value] = field(default_factory=list)
    captured: bool = False

    @property
    def module(self) -> Scope:
        return self.parent.module if self.parent else self


@dataclass(eq=False)
class Function:
    node: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
    scope: Scope
    defaults: dict[str, Value]
    decorators: list[Value] = field(default_factory=list)
    owner: Value | None = None
    device: str = ""
    """`triton`, or `other` for a kernel in a language that we do not follow."""

    @property
    def parameters(self) -> list[ast.arg]:
        return self.node.args.posonlyargs + self.node.args.args

    def decorated(self, *endings: str) -> bool:
        return any(decorator.name.endswith(endings) for decorator in self.decorators)


def constant(value: object, origin: int = 0) -> Value:
    return Value(Kind.CONSTANT, "", (), origin, value)


NONE: Final = constant(None)


def unknown() -> Value:
    return Value(Kind.RESULT, "<unknown>", (), Origin.UNKNOWN)


def derived(name: str, parts: Iterable[Value], keep: int = ~Origin.REPLAYED) -> Value:
    parts = tuple(parts)
    return Value(Kind.RESULT, name, parts, joint_origin(parts) & keep)


def sequence(items: Iterable[Value], name: str = "tuple", more: Value | None = None) -> Value:
    """`more` stands for any number of further items."""
    return Value(Kind.SEQUENCE, name, tuple(items), slots={} if more is None else {ANY_ITEM: more})


def mapping(slots: Slots) -> Value:
    return Value(Kind.MAPPING, "dict", slots=slots)


def choice(values: Iterable[Value]) -> Value:
    options: dict[object, Value] = {}
    origin = 0
    for value in values:
        for option in value.parts if value.kind == Kind.CHOICE else (value,):
            origin |= option.origin
            plain = option.kind <= Kind.EXTERNAL
            options[(option.name, type(option.data), option.data, option.origin) if plain else id(option)] = option
    kept = tuple(options.values())
    if len(kept) == 1:
        return kept[0]
    if not kept:
        return unknown()
    if len(kept) > MAX_OPTIONS:
        # What is dropped must still count as a possibility, or a later test could fold wrongly.
        half = MAX_OPTIONS // 2
        rest = derived("<others>", kept[half : 1 - half])
        kept = (*kept[:half], rest, *kept[1 - half :])
    return Value(Kind.CHOICE, "", kept, origin)


def origin_of(value: Value, depth: int = 0) -> int:
    """What the value depends on now, given what has been written into it."""
    kind = value.kind
    if kind <= Kind.ATTRIBUTE:
        slots = (value.base or value).slots
        if slots is None or CONTENT not in slots:
            return value.origin
        return origin_of(slots[CONTENT]) | value.origin & Origin.STATE
    if kind == Kind.CHOICE:
        origin = 0
        for option in value.parts:
            origin |= origin_of(option, depth)
        calls = origin & Origin.INPUT
        if calls & (calls - 1) and _mixes_calls(value):
            origin |= Origin.REPLAYED
        return origin
    origin = value.origin
    if kind in (Kind.SEQUENCE, Kind.MAPPING) and depth < 3:
        for item in value.parts:
            origin |= origin_of(item, depth + 1)
        for item in (value.slots or {}).values():
            origin |= origin_of(item, depth + 1)
    return origin


def joint_origin(values: Iterable[Value]) -> int:
    origin = 0
    for value in values:
        is_plain = value.kind <= Kind.ATTRIBUTE and (value.base or value).slots is None
        origin |= value.origin if is_plain or value.kind <= Kind.EXTERNAL else origin_of(value)
    return origin


def last_call(value: Value) -> int:
    """The latest call, from 1, on whose inputs the value depends; 0 for none."""
    return (origin_of(value, 1) & Origin.INPUT).bit_length()


def _mixes_calls(value: Value) -> bool:
    """Whether a choice is between a result of an earlier call and one of a later call."""
    calls = [last_call(option) for option in value.parts]
    earlier = (option for option, call in zip(value.parts, calls, strict=True) if 0 < call < max(calls))
    return any(not option.is_input and not origin_of(option, 1) & Origin.CAPTURED for option in earlier)


def ancestors(value: Value, through: int = 0, limit: int = 4000) -> Iterator[Value]:
    """The value and what it was made from. With `through`, only values that depend on those origins."""
    pending, seen = [value], {value}
    while pending and len(seen) < limit:
        value = pending.pop()
        yield value
        sources = value.parts
        if slots := (value.base or value).slots:
            if value.kind in (Kind.SEQUENCE, Kind.MAPPING):
                sources = (*sources, *slots.values())
            elif CONTENT in slots:
                sources = (*sources, slots[CONTENT])
        for source in sources:
            if source not in seen and (not through or (source.origin | origin_of(source)) & through):
                seen.add(source)
                pending.append(source)


def derives_from(value: Value, source: Event) -> bool:
    """Whether the event's result went into the value. What was made before the event is not searched."""
    pending, seen = [value], {value}
    while pending:
        value = pending.pop()
        if value.root is source.result.root:
            return True
        if value.event is None or value.event.index >= source.index:
            parts = value.items() if value.kind in (Kind.SEQUENCE, Kind.MAPPING) else value.parts
            pending += [part for part in parts if part not in seen]
            seen.update(parts)
    return False


def leaves(value: Value, depth: int = 0) -> Iterator[Value]:
    """The value itself, or everything in it if it is a choice or a container."""
    if value.kind in (Kind.CHOICE, Kind.SEQUENCE, Kind.MAPPING):
        if depth < 4:
            for item in value.items():
                yield from leaves(item, depth + 1)
    else:
        yield value


def texts(value: Value, limit: int = 200) -> list[str]:
    """The string constants that a value was made from."""
    return [part.data for part in ancestors(value, limit=limit) if part.text is not None]
