"""Tells whether a tensor may still hold what an earlier call computed from its own inputs."""

from kaudit.auditor.source.flow.events import WORK, Action, Event
from kaudit.auditor.source.flow.values import CONTENT, Kind, Origin, Value


def stale_maker(value: Value, fresh: int, as_operand: bool = True) -> Event | None:
    """The earlier call's work, given the origin of the present call's inputs. Ask at the time of use."""
    for option in value.options:
        if option.kind not in (Kind.RESULT, Kind.ATTRIBUTE):
            continue
        written = (option.root.slots or {}).get(CONTENT)
        for content in (written or option).options:
            is_old = 0 < content.origin & Origin.INPUT < fresh and not content.origin & Origin.CAPTURED
            event = content.event or option.root.event or _producer(option)
            # Unseen code is taken to write whatever it is given, which is too bold for a module's own buffers.
            is_weight = as_operand and option.origin & Origin.WEIGHT and event and event.action is not Action.LIBRARY
            if is_old and not is_weight and event and event.action in (*WORK, Action.DEVICE):
                return event
    return None


def _producer(value: Value) -> Event | None:
    """The call that returned the tuple or record of which this is a part."""
    while value.event is None and value.parts and not value.is_input:
        value = value.parts[0]
    return value.event
