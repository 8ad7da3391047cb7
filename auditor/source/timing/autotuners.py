"""Tells the timers with which a kernel tunes itself from those of a benchmark."""

import ast
from collections.abc import Collection, Sequence

from kaudit.auditor.source.flow.events import Action, Event
from kaudit.auditor.source.flow.values import Origin, origin_of
from kaudit.auditor.source.timing.regions import Clock, Region, innermost


def without_autotuners(
    regions: list[Region], events: Sequence[Event], kernel_code: Collection[ast.AST]
) -> list[Region]:
    """`kernel_code` holds the functions that a kernel is known to run. What is handed to a timer counts as such too."""
    regions = [each for each in regions if not (_runs_in(each, kernel_code) or _fills_a_cache(each, events))]
    by_helpers = [each for each in regions if not each.is_manual and each.clock is not Clock.UNSEEN]
    handed = [each for each in innermost(regions) if each.place is not each.start]
    timed_code = {call.operands[0].data.node for region in (*by_helpers, *handed) for call in region.own_calls}
    return [each for each in regions if not _runs_in(each, timed_code)]


def _runs_in(region: Region, functions: Collection[ast.AST]) -> bool:
    return any(entered.receiver and entered.receiver.data.node in functions for entered in region.start.stack)


def _fills_a_cache(region: Region, events: Sequence[Event]) -> bool:
    """It runs only for a key that is missing, and what is then kept for the key is a choice, not a time."""
    for guard in region.start.guards:
        if guard.condition.name == ("<not in>" if guard.holds else "<in>"):
            stores = (each for each in events[region.end.index :] if each.action is Action.STORE)
            kept = [each.args[0] for each in stores if each.args[1:] == guard.condition.parts[:1]]
            if any(not origin_of(each) & Origin.TIME or (each.event and "key" in each.event.kwargs) for each in kept):
                return True
    return False
