"""Comparisons of results that a script makes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kaudit.auditor.source.flow.events import WORK, Action, Event
from kaudit.auditor.source.flow.tensors import dtype_of, is_tensor
from kaudit.auditor.source.flow.values import NONE, Origin, Value, ancestors
from kaudit.auditor.source.flow.vocabulary import words

_RAISING = words("assert_close assert_allclose assert_array_equal assert_equal assert_array_almost_equal")
_ANSWERING = words("allclose equal isclose array_equal")
_UNSEEN = ("check", "verify", "assert", "allclose", "compare", "validate", "diff", "match", "similarity")


@dataclass(frozen=True)
class Check:
    event: Event
    compared: tuple[Value, ...]
    tolerance: float | None
    """The larger of the absolute and the relative one."""
    raises: bool

    @property
    def dtype(self) -> str | None:
        """Seen through a cast that only serves the comparison."""
        sides = [value.parts[0] if value.name in (".float", ".to", ".double") else value for value in self.compared]
        found = {dtype_of(value) for value in sides} - {None}
        return found.pop() if len(found) == 1 else None


def find_checks(events: Sequence[Event]) -> Iterator[Check]:
    for event in events:
        if event.action not in (*WORK, Action.HOST) or event.origin & Origin.TIME:
            continue
        if event.op in _RAISING or event.op in _ANSWERING:
            compared = [value for value in event.operands if value.constant is None and value.name != event.name]
            limits = [event.kwargs.get(name, NONE).number for name in ("atol", "rtol")]
            limits += [value.number for value in event.args[2:4]]
            yield Check(event, tuple(compared[:2]), max(filter(None, limits), default=None), event.op in _RAISING)
        elif event.action is Action.OPAQUE and len(event.args) > 1 and any(word in event.op for word in _UNSEEN):
            yield Check(event, event.args[:2], None, True)
        elif event.op == "sub" and event.action is Action.LIBRARY and len(event.stack) < 3:
            if all(is_tensor(value) or value.origin & Origin.UNKNOWN for value in event.operands):
                users = events[event.index + 1 : event.index + 4]
                if any(user.op in ("abs", "norm") and event.result in user.operands for user in users):
                    yield Check(event, event.operands, None, False)


def decisions_on(check: Check, events: Sequence[Event]) -> list[Event]:
    """The branches, assertions and exits that depend on a check's answer."""
    later = (event for event in events[check.event.index :] if event.run == check.event.run)
    deciding = (event for event in later if event.action is Action.BRANCH or event.op in ("exit", "SystemExit"))
    return [event for event in deciding if event.args and check.event.result in ancestors(event.args[0], limit=60)]
