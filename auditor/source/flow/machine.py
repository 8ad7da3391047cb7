"""The state of a symbolic run: the trace so far, and a heap whose changes can be undone and merged."""

from __future__ import annotations

import ast
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from kaudit.auditor.source.files import UnreadableError
from kaudit.auditor.source.flow.events import Action, Event, Guard, Loop, Phase, Site
from kaudit.auditor.source.flow.values import (
    CONTENT,
    Function,
    Kind,
    Origin,
    Scope,
    Slots,
    Value,
    choice,
    joint_origin,
    last_call,
    origin_of,
)
from kaudit.auditor.source.parsing import PythonSource
from kaudit.auditor.source.project import Project

MAX_EVENTS = 500_000
Arguments = tuple[Value, ...]
Keywords = dict[str, Value]
Changes = dict[tuple[int, Any], tuple[Slots, Any, Value]]


class Flow(Enum):
    """How a block ends."""

    NEXT = auto()
    JUMP = auto()
    RETURN = auto()
    RAISE = auto()


@dataclass(eq=False)
class Frame:
    scope: Scope
    function: Function | None = None
    journal_start: int = 0
    guard_count: int = 0
    exits: list[tuple[Value, Changes, bool]] = field(default_factory=list)
    """For each `return`: its value, the heap's changes, and whether lasting state led there."""
    on_yield: Callable[[Value], None] | None = None
    yielded: list[Value] = field(default_factory=list)


def merge(first: Value | None, second: Value | None, stateful: bool) -> Value:
    """Join two paths. Unless lasting state chose the path, every call takes the same one, so nothing goes stale."""
    if first is None or second is None or first is second:
        found = first or second
        assert found is not None
        return found
    if not stateful and first.kind > Kind.EXTERNAL and second.kind > Kind.EXTERNAL:
        one, other = last_call(first), last_call(second)
        if one and other and one != other:
            return first if one > other else second
    return choice((first, second))


class Machine(ABC):
    def __init__(self, project: Project, source: PythonSource, as_script: bool, eager_imports: bool) -> None:
        self.project = project
        self.source = source
        self.as_script = as_script
        self.eager_imports = eager_imports
        self.cache_bytes: int | None = None
        """What the device's properties give as the size of L2."""
        self.events: list[Event] = []
        self.frame = Frame(Scope(source))
        self.line = 1
        self.phase = Phase.IMPORT
        self.run = 0
        self.guards: tuple[Guard, ...] = ()
        self.loops: tuple[Loop, ...] = ()
        self.managers: tuple[Value, ...] = ()
        self.stack: tuple[Event, ...] = ()
        self.stream: Value | None = None
        self.on_device = False
        self.capturing = False
        self.default_origin = 0
        self.default_dtype = "float32"
        self.fresh = 0
        """The origin of the inputs of the entry call that is being followed."""
        self.captured: dict[Value, Event] = {}
        """The buffers that a CUDA graph writes."""
        self.steps = 0
        self.journal: list[tuple[Slots, Any, Value | None]] = []
        self.modules: dict[str, Value] = {}
        self.definitions: dict[ast.AST, Value] = {}
        self.referenced: set[ast.AST] = set()
        """Functions handed to code that we do not follow."""
        self.code_strings: dict[Value, tuple[Site, int]] = {}
        """For each string that holds C++: where it starts, and its last line."""
        self.script_strings: dict[Value, tuple[Site, int]] = {}
        """The same for each string that holds Python, until it is followed."""

    @abstractmethod
    def execute(self, body: Sequence[ast.stmt]) -> Flow: ...

    @abstractmethod
    def call(self, callee: Value, args: Arguments, kwargs: Keywords) -> Value: ...

    @abstractmethod
    def assign(self, target: ast.expr, value: Value) -> None: ...

    def emit(
        self,
        action: Action,
        name: str,
        receiver: Value | None = None,
        args: Arguments = (),
        kwargs: Keywords | None = None,
    ) -> Event:
        if len(self.events) > MAX_EVENTS:
            raise UnreadableError(f"following it takes more than the limit of {MAX_EVENTS:,} steps")
        operands = (*args, *kwargs.values()) if kwargs else args
        operands = operands if receiver is None else (receiver, *operands)
        event = Event(
            action,
            name,
            name.rpartition(".")[2],
            self.frame.scope.source.path,
            self.line,
            len(self.events),
            self.phase,
            self.run,
            self.guards,
            self.loops,
            self.managers,
            self.stack,
            self.stream,
            receiver,
            args,
            kwargs or {},
            operands,
            joint_origin(operands),
            captured=self.capturing,
        )
        self.events.append(event)
        return event

    def result(self, event: Event, keep: int = ~Origin.REPLAYED, add: int = 0) -> Value:
        origin = event.origin & keep | add | (Origin.CAPTURED if self.capturing else 0)
        event.result = Value(Kind.RESULT, event.name, event.operands, origin, event=event)
        return event.result

    def conditioned(self, value: Value) -> Value:
        """A flag that is set because of the caller, a count or the environment takes on that origin."""
        if value.kind == Kind.CONSTANT and value.data is not None and not value.origin & Origin.CODE:
            for guard in reversed(self.guards):
                if cue := guard.origin & (Origin.CALLER | Origin.COUNTER | Origin.ENVIRONMENT):
                    return Value(Kind.CONSTANT, value.name, (guard.condition,), value.origin | cue, value.data)
        return value

    def put(self, slots: Slots, key: object, value: Value) -> None:
        self.journal.append((slots, key, slots.get(key)))
        slots[key] = value

    def write(self, target: Value, event: Event, origin: int, replace: bool) -> None:
        """Put data of this origin into a tensor's memory, in place of what was there or beside it."""
        for option in target.options:
            if option.kind not in (Kind.RESULT, Kind.ATTRIBUTE):
                continue
            root, slots = option.root, option.own_slots()
            if CONTENT not in slots:
                slots[CONTENT] = Value(Kind.RESULT, "<content>", (), root.origin, event=root.event, tensor=True)
            if self.capturing:
                self.captured[root] = event
            before = origin_of(slots[CONTENT])
            kept = before & (Origin.GPU if replace else ~(Origin.REPLAYED | Origin.STATE))
            sources = event.operands if replace else (*event.operands, slots[CONTENT])
            added = origin & ~Origin.STATE | (Origin.CAPTURED if self.capturing else 0)
            self.put(slots, CONTENT, Value(Kind.RESULT, "<content>", sources, kept | added, event=event, tensor=True))

    def changes_since(self, start: int) -> Changes:
        return {(id(slots), key): (slots, key, slots[key]) for slots, key, _ in self.journal[start:] if key in slots}

    def rewind(self, start: int) -> Changes:
        changes = self.changes_since(start)
        for slots, key, old in reversed(self.journal[start:]):
            if old is None:
                slots.pop(key, None)
            else:
                slots[key] = old
        del self.journal[start:]
        return changes

    @staticmethod
    def merge_changes(first: Changes, second: Changes, stateful: bool) -> Changes:
        merged: Changes = {}
        for place, (slots, key, _) in (first | second).items():
            old = slots.get(key)
            one = first[place][2] if place in first else old
            other = second[place][2] if place in second else old
            merged[place] = (slots, key, merge(one, other, stateful))
        return merged

    def apply(self, changes: Changes) -> None:
        for slots, key, value in changes.values():
            self.put(slots, key, value)

    def branch(self, condition: Value, taken: Callable[[], Flow], other: Callable[[], Flow]) -> Flow:
        """Follow both sides, then merge. After a side that leaves, the other's condition goes on holding."""
        origin, outer, start, stream = origin_of(condition), self.guards, len(self.journal), self.stream
        # A tuned constant may be state, but a branch inside a kernel does not outlive the launch.
        origin &= ~Origin.STATE if self.on_device else -1
        path, line = self.frame.scope.source.path, self.line
        self.emit(Action.BRANCH, "if", None, (condition,))
        sides = []
        for holds, side in ((True, taken), (False, other)):
            # The body of a `try` is the ordinary path, not a special case.
            unguarded = holds and condition.name == "<try>" and not origin & Origin.STATE
            self.guards = outer if unguarded else (*outer, Guard(condition, holds, origin, path, line))
            self.stream = stream
            flow = side()
            sides.append((flow, self.guards, self.stream, self.rewind(start)))
        staying = [side for side in sides if side[0] in (Flow.NEXT, Flow.JUMP)]
        if len(staying) == 2:
            self.apply(self.merge_changes(sides[0][3], sides[1][3], bool(origin & Origin.STATE)))
        elif staying:
            self.apply(staying[0][3])
        flows = {side[0] for side in sides}
        going_on = [side for side in sides if side[0] is Flow.NEXT]
        self.guards = going_on[0][1] if len(going_on) == 1 and Flow.RAISE not in flows else outer
        self.stream = next((side[2] for side in going_on if side[2] is not stream), stream)
        return min(flows, key=lambda flow: flow.value)

    def either(self, condition: Value, taken: Callable[[], Value], other: Callable[[], Value]) -> Value:
        results: list[Value] = []

        def keeping(side: Callable[[], Value]) -> Flow:
            results.append(side())
            return Flow.NEXT

        self.branch(condition, lambda: keeping(taken), lambda: keeping(other))
        return merge(results[0], results[1], bool(origin_of(condition) & Origin.STATE))
