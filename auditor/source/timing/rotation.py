"""How much memory a timed region goes through before it comes back to the same buffer."""

import math
from collections.abc import Sequence

from kaudit.auditor.source.flow.events import WORK, Event, Loop
from kaudit.auditor.source.flow.library import touched_by
from kaudit.auditor.source.flow.tensors import size_in_bytes
from kaudit.auditor.source.flow.values import Value
from kaudit.auditor.source.flow.vocabulary import GRAPH_CAPTURES
from kaudit.auditor.source.streams import identities
from kaudit.auditor.source.timing.regions import Region


def captured_work(events: Sequence[Event], region: Region) -> list[Event]:
    """The work that was recorded into the graphs that the region replays."""
    graphs = {graph for event in region.inside if event.op == "replay" for graph in identities(event.receiver)}
    found, recording = [], set[Value]()
    for event in events[: region.start.index] if graphs else ():
        if event.name in GRAPH_CAPTURES or event.op == "capture_begin":
            recording = identities(event.receiver or event.argument(0, "cuda_graph"))
        elif event.captured and event.action in WORK and recording & graphs:
            found.append(event)
    return found


def buffers_used(region: Region) -> dict[Value, Event]:
    """Each tensor that exists before the work, with an event that uses it."""
    if not region.captured:
        return dict.fromkeys(region.inputs, region.work[0])
    used = {value.root: event for event in region.captured for value in touched_by(event)}
    return {root: event for root, event in used.items() if root.tensor and root.event and not root.event.captured}


def copies_of(buffer: Value, region: Region) -> float:
    """A tensor that is made in a loop of its own stands for one copy an iteration."""
    made_in = buffer.event.loops if buffer.event else ()
    return _trips([loop for loop in made_in if loop not in region.start.loops])


def rotated_bytes(region: Region) -> float:
    """Infinite if there are copies, and their number or size is not known."""
    total = 0.0
    for buffer, use in buffers_used(region).items():
        copies = copies_of(buffer, region)
        if region.captured and copies > 1:
            # A graph goes back to the addresses that it recorded, however many copies there are.
            calls = sum(buffer in _roots(each) for each in region.captured)
            copies = min(copies, calls * _trips([loop for loop in use.loops if loop not in region.start.loops]))
        size = size_in_bytes(buffer)
        total += size * copies if size else math.inf if copies > 1 else 0
    return total


def picks_unseen_inputs(region: Region) -> bool:
    """Its arguments are not known, and each call may get others: picked from a collection, or copied into a graph."""
    refilled = {value.root for event in region.inside for value in event.written}
    if region.captured and refilled and {*buffers_used(region), *region.inputs} <= refilled:
        return True
    given = (value for event in region.captured or region.work for value in event.operands)
    spread = (value.parts[0] if value.name == "<item>" else value for value in given)
    picked = (value for value in spread if value.name == "[]" and len(value.parts) == 2)
    return not buffers_used(region) and any(value.parts[1].constant is None for value in picked)


def _roots(event: Event) -> set[Value]:
    return {value.root for value in touched_by(event)}


def _trips(loops: Sequence[Loop]) -> float:
    return math.prod(loop.count or math.inf for loop in loops)
