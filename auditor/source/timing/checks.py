"""Comparisons of results that a script makes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kaudit.auditor.source.flow.events import WORK, Action, Event
from kaudit.auditor.source.flow.tensors import is_tensor
from kaudit.auditor.source.flow.values import NONE, Origin, Value, derives_from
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
        elif event.op == "sub" and event.action is Action.LIBRARY and _is_error_measure(event, events):
            yield Check(event, event.operands, None, False)


def _is_error_measure(difference: Event, events: Sequence[Event]) -> bool:
    following = events[difference.index + 1 : difference.index + 4]
    users = (event for event in following if difference.result in event.operands)
    of_results = all(is_tensor(value) or value.origin & Origin.UNKNOWN for value in difference.operands)
    return of_results and any(user.op in ("abs", "norm", "pow", "square") for user in users)


def decisions_on(check: Check, events: Sequence[Event]) -> list[Event]:
    """The branches, assertions and exits that depend on a check's answer."""
    later = (event for event in events[check.event.index :] if event.run == check.event.run)
    deciding = (event for event in later if event.action is Action.BRANCH or event.op in ("exit", "SystemExit"))
    return [event for event in deciding if event.args and derives_from(event.args[0], check.event)]
