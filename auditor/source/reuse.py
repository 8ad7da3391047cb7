"""Finds values that a call takes from an earlier call, although they depend on that call's inputs."""

from collections.abc import Iterator
from dataclasses import dataclass

from kaudit.auditor.source.entries import Call
from kaudit.auditor.source.flow.events import Action, Event
from kaudit.auditor.source.flow.values import Origin

_COMPARISONS = ("equal", "allclose", "eq", "ne")


@dataclass(frozen=True)
class Reuse:
    use: Event
    made: Event
    """The work of the earlier call."""
    key: str
    """What decides on reuse, as a phrase."""


def _key(call: Call) -> str:
    origin = 0
    for event in call.events:
        if event.action is Action.BRANCH and event.origin & Origin.STATE:
            origin |= event.origin
    if origin & Origin.IDENTITY:
        return "when an input has the same address or identity"
    if origin & Origin.COUNTER:
        return "depending on the number of calls"
    return "when a test of the input's values passes" if origin & call.fresh else "without a look at the input's values"


def stale_result(call: Call) -> Reuse | None:
    """An output that on some path is nothing but an earlier call's."""
    if call.replayed is None:
        return None
    exits = [event for event in call.events if event.name == "return"]
    stale = [event for event in exits if event.origin & Origin.REPLAYED or 0 < event.origin & Origin.INPUT < call.fresh]
    return Reuse((stale or exits[-1:] or [call.replayed])[0], call.replayed, _key(call))


def stale_operands(call: Call) -> Iterator[Reuse]:
    """Work that reads a tensor which, on some path, an earlier call made from its own inputs."""
    for event in call.events:
        if (
            event.stale
            and event.op not in _COMPARISONS
            and (event.action is Action.DEVICE or event in call.contributing)
        ):
            yield Reuse(event, event.stale, _key(call))
