"""Finds values that a call takes from an earlier call, although they depend on that call's inputs."""

from collections.abc import Iterator
from dataclasses import dataclass

from kaudit.auditor.source.entries import Call
from kaudit.auditor.source.flow.events import WORK, Action, Event
from kaudit.auditor.source.flow.library import buffers_in
from kaudit.auditor.source.flow.values import CONTENT, Kind, Origin, Value, ancestors, last_call, origin_of, stale_pair


@dataclass(frozen=True)
class Reuse:
    use: Event
    made: Event
    """The work of the earlier call."""
    key: str
    """What decides on reuse, as a phrase."""


def _made_by(value: Value) -> Event | None:
    """The tensor work that gave the value its contents."""
    content = (value.root.slots or {}).get(CONTENT)
    for option in (content or value).options:
        event = option.root.event if content is None else option.event
        if event and event.action in (*WORK, Action.DEVICE) and (option.tensor or event.action is not Action.LIBRARY):
            return event
    return None


def _stale_source(value: Value, call: Call) -> Event | None:
    for found in ancestors(value, Origin.INPUT, limit=400):
        if found.kind == Kind.CHOICE and (pair := stale_pair(found)) and (made := _made_by(pair[0])):
            return made
    first = call.events[0].index
    return next((made for each in value.options if (made := _made_by(each)) and made.index < first), None)


def _key(call: Call) -> str:
    origin = 0
    for event in call.events:
        if event.action is Action.BRANCH and event.origin & Origin.STATE:
            origin |= event.origin
    if origin & Origin.IDENTITY:
        return "when an input has the same address or identity"
    if origin & Origin.COUNTER:
        return "depending on the number of calls"
    return (
        "when a test of the input's values passes" if origin & call.fresh else "without looking at the input's values"
    )


def _is_old(value: Value, origin: int, call: Call) -> bool:
    if value.is_input and not value.was_written:
        return False
    only_earlier = origin & Origin.INPUT and not origin & (call.fresh | Origin.CAPTURED)
    return bool(only_earlier or origin & Origin.REPLAYED)


def stale_results(call: Call) -> Iterator[Reuse]:
    """Outputs that on some path are nothing but an earlier call's."""
    for value, origin in (*call.outputs, *call.written):
        if _is_old(value, origin, call) and (made := _stale_source(value, call)):
            exits = [event for event in call.events if event.name == "return" and not event.args[0].is_input]
            stale_exits = (event for event in exits if _returns_old(event, call))
            yield Reuse(next(stale_exits, exits[-1] if exits else made), made, _key(call))
            return


def _returns_old(event: Event, call: Call) -> bool:
    return bool(event.origin & Origin.REPLAYED or (event.origin & Origin.INPUT and not event.origin & call.fresh))


def stale_operands(call: Call) -> Iterator[Reuse]:
    """Work that reads a tensor which, on some path, an earlier call made from its own inputs."""
    for event in call.work:
        if event.op in ("equal", "allclose", "eq", "ne", "clone") or event.result.origin & Origin.CAPTURED:
            continue
        for operand in event.operands:
            for buffer in buffers_in(operand):
                if buffer in event.written or buffer.is_input:
                    continue
                is_old = 0 < last_call(buffer) <= call.number and not origin_of(buffer) & Origin.CAPTURED
                if (event.origin & Origin.STALE or is_old) and (made := _stale_source(buffer, call)):
                    yield Reuse(event, made, _key(call))
                    return
