"""Warms up the arm that is timed cold."""

from collections.abc import Iterator

import libcst as cst

from kaudit.auditor.source.flow.events import WORK
from kaudit.rules.repairs.arguments import usable
from kaudit.rules.repairs.calls import beside_the_clock
from kaudit.rules.repairs.code import last_name
from kaudit.rules.repairs.edit import Edit, statement
from kaudit.rules.repairs.fault import Fault
from kaudit.rules.repairs.waits import off_the_clock


def add_warm_up(fault: Fault) -> Iterator[Edit]:
    code, arm, start = fault.code, fault.arm, fault.start_of(fault.arm)
    if not (arm and start and (call := beside_the_clock(fault, arm))):
        return
    function = code.enclosing(start, cst.FunctionDef)
    loops = [each for each in code.around(start) if isinstance(each, cst.For | cst.While)]
    own_loops = [loop for loop in loops if code.enclosing(loop, cst.FunctionDef) is function]
    anchor = next((each for each in (*own_loops[:1], start) if code.can_use(call.names, each)), None)
    if anchor is None:
        return
    if count := _count_of_other(fault, anchor):
        warm_up = statement("for _ in {count}:\n    {call}", count=count, call=call.expression)
    elif fault.is_comparison:
        warm_up = statement("{call}", call=call.expression)
    else:
        return  # With no ratio and no warm-up loop, the first call may be what the script wants to time.
    is_settled = anchor is not start and len(off_the_clock(fault, arm, start, [warm_up]).get(start, ())) < 2
    added = {anchor: [warm_up]} if is_settled else off_the_clock(fault, arm, anchor, [warm_up])
    yield Edit("Warm up both arms", before=added, safe=fault.is_comparison)


def _count_of_other(fault: Fault, at: cst.BaseStatement) -> cst.BaseExpression | None:
    """The `range` of the loop that warms up the other arm."""
    if not (other := fault.other):
        return None
    earlier = (each for each in fault.facts.events[: other.start.index] if each.action in WORK)
    names, timed = {each.name for each in other.work}, {each for arm in fault.facts.regions for each in arm.inside}
    for event in (each for each in earlier if each.loops and each.name in names and each not in timed):
        for place in reversed((*event.stack, event)):
            loop = next(iter(fault.code.at(place, cst.For)), None)
            if loop and isinstance(count := loop.iter, cst.Call) and last_name(count) == "range":
                value = usable(fault.code, count.args[0].value, at) if len(count.args) == 1 else None
                return count.with_deep_changes(count.args[0], value=value) if value else None
    return None
