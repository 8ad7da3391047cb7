"""Finds work in a timed call that its result does not need."""

from kaudit.auditor.source.flow.events import Action, Event
from kaudit.auditor.source.flow.values import Kind, Value, ancestors, leaves
from kaudit.auditor.source.streams import reads_back
from kaudit.auditor.source.timing.regions import Region


def unneeded_work(region: Region) -> list[Event]:
    """Library ops that always run, and whose results are dropped, or kept for a backward pass that is not timed."""
    call = next((each for each in region.entered if each.result.kind != Kind.CONSTANT), None)
    if call is None or region.backward_passes or region.is_cut_short:
        return []
    if any(value.kind == Kind.OBJECT for value in leaves(call.result)):
        return []
    inside = [event for event in region.inside if call in event.stack]
    needed = [call.result, *(value for event in inside if _has_effect(event, call) for value in event.operands)]
    used = {each.event for value in needed for each in ancestors(value, limit=20_000)}
    ops = (event for event in inside if event.action is Action.LIBRARY and not _has_effect(event, call))
    always = (event for event in ops if (event.guards, event.loops) == (call.guards, call.loops))
    return [event for event in always if event not in used and not event.written and event.result.tensor]


def _has_effect(event: Event, call: Event) -> bool:
    if event.action is Action.LIBRARY:
        return reads_back(event) or any(_predates(value, call) for value in event.written)
    keeps_for_backward = event.receiver is not None and event.receiver.name == "<context>"
    return event.action not in (Action.ENTER, Action.RETURN, Action.ALLOCATE) and not keeps_for_backward


def _predates(value: Value, call: Event) -> bool:
    while value.root.event is None and value.root.name == "[]":  # Indexed by a tensor.
        value = value.root.parts[0]
    return value.root.event is None or value.root.event.index < call.index
