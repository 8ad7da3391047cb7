"""What following the code records: one event for each thing that it would do, in order."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from kaudit.auditor.source.flow.values import NONE, Kind, Origin, Value
from kaudit.auditor.source.flow.vocabulary import DTYPE_ALIASES, DTYPE_BYTES

_EQUAL, _UNEQUAL = ("operator.eq", "<is>"), ("operator.ne", "<is not>")


class Site(NamedTuple):
    path: str
    line: int


class Action(Enum):
    HOST = auto()
    """A call that does no tensor work."""
    ALLOCATE = auto()
    LIBRARY = auto()
    """A framework's op."""
    CUSTOM = auto()
    """A launch of a Triton kernel or a call into a compiled extension."""
    OPAQUE = auto()
    """A call that may do anything."""
    DEVICE = auto()
    """An op inside a Triton kernel."""
    ENTER = auto()
    """A call of a function of the repo. The events of its body follow."""
    STORE = auto()
    """An assignment to an attribute, an item or a global."""
    BRANCH = auto()
    RETURN = auto()
    ARITHMETIC = auto()
    """Arithmetic on times."""


WORK = (Action.LIBRARY, Action.CUSTOM, Action.OPAQUE)
KNOWN_OPS = (Action.LIBRARY, Action.DEVICE)
"""Tensor work whose reads and writes are known."""


class Phase(Enum):
    IMPORT = auto()
    SETUP = auto()
    CALL = auto()
    UNCALLED = auto()
    """In a function that nothing was seen to call."""


@dataclass(frozen=True, eq=False, slots=True)
class Guard:
    """A condition that holds where an event happens."""

    condition: Value
    holds: bool
    origin: int
    path: str
    line: int

    @property
    def stateful(self) -> bool:
        return bool(self.origin & Origin.STATE)

    @property
    def in_handler(self) -> bool:
        return self.condition.name == "<try>" and not self.holds

    @property
    def rules_out_dtype(self) -> bool:
        """It compares two known dtypes, and cannot hold."""
        sides = self.condition.parts
        if self.condition.name not in _EQUAL + _UNEQUAL or any(side.kind != Kind.EXTERNAL for side in sides):
            return False
        first, second = (DTYPE_ALIASES.get(side.op, side.op) for side in sides)
        return first in DTYPE_BYTES and (first == second) != (self.holds == (self.condition.name in _EQUAL))


@dataclass(frozen=True, eq=False, slots=True)
class Loop:
    count: int | None


@dataclass(eq=False, slots=True)
class Event:
    action: Action
    name: str
    """The resolved dotted name, or `.method`."""
    op: str
    """The last part of the name."""
    path: str
    line: int
    index: int
    phase: Phase
    run: int
    """Which top-level run (the import, an entry call, an uncalled function) it belongs to."""
    guards: tuple[Guard, ...]
    loops: tuple[Loop, ...]
    managers: tuple[Value, ...]
    """Open context managers, and wrappers and callback holders that it runs under."""
    stack: tuple[Event, ...]
    stream: Value | None
    receiver: Value | None
    args: tuple[Value, ...]
    kwargs: dict[str, Value]
    operands: tuple[Value, ...]
    """The receiver, if any, and all the arguments."""
    origin: int = 0
    """What the operands depended on at the time."""
    result: Value = NONE
    written: tuple[Value, ...] = ()
    """Tensors that it certainly writes in place."""
    captured: bool = False
    """It is recorded into a CUDA graph instead of being run."""
    stale: Event | None = None
    """The work of an earlier call whose result it may read."""

    @property
    def code(self) -> tuple[str, str, int]:
        """Equal for two events that the same call in the source made."""
        return self.name, self.path, self.line

    @property
    def leaves_entry(self) -> bool:
        """It is a `return` from the outermost function, not from a helper."""
        return self.name == "return" and len(self.stack) == 1

    def argument(self, position: int, keyword: str = "") -> Value:
        if keyword in self.kwargs:
            return self.kwargs[keyword]
        return self.args[position] if 0 <= position < len(self.args) else NONE

    def under(self, *endings: str) -> Value | None:
        """The innermost open manager whose name ends in one of these ways."""
        for manager in reversed(self.managers):
            for option in manager.options:
                if option.name.endswith(endings):
                    return option
        return None

    def conflicts_with(self, other: Event) -> bool:
        """The two lie on opposite sides of one branch."""
        return any(
            mine.condition is theirs.condition and mine.holds != theirs.holds
            for mine in self.guards
            for theirs in other.guards
        )
