"""Takes a flush, a pause or set-up off the clock."""

from collections.abc import Iterator

import libcst as cst

from kaudit.auditor.source.flow.events import Event
from kaudit.auditor.source.timing.regions import Clock
from kaudit.rules.repairs.code import Code, last_name, text
from kaudit.rules.repairs.edit import Edit, copied, moved, statement
from kaudit.rules.repairs.fault import Fault
from kaudit.rules.repairs.waits import off_the_clock

_PREPARING = ("cuda", "to", "half", "float", "bfloat16", "eval", "contiguous")


def _own_statement(fault: Fault) -> cst.BaseStatement | None:
    """The finding's statement, or the call of a helper that does nothing else."""
    code, place = fault.code, fault.place
    found = code.statement_at(place)
    for caller in reversed(place.stack) if isinstance(place, Event) and fault.arm else ():
        if not (found and fault.arm and caller.index > fault.arm.start.index):
            break
        if any(caller in event.stack and event is not place for event in fault.arm.work):
            break
        found = code.statement_at(caller)
    return found


def _with_its_condition(code: Code, found: cst.BaseStatement) -> cst.BaseStatement:
    holder = code.parent(code.parent(found) or found)
    return holder if isinstance(holder, cst.If) and not holder.orelse and code.block(found) == [found] else found


def _is_only(found: cst.BaseStatement, fault: Fault) -> bool:
    """The statement does none of the arm's own work."""
    work = (event for event in fault.arm.work if event is not fault.place) if fault.arm else ()
    places = (each for event in work for each in (event, *event.stack))
    return isinstance(found, cst.SimpleStatementLine) and all(
        fault.code.statement_at(each) is not found for each in places
    )


def move_before_clock(fault: Fault) -> Iterator[Edit]:
    code, start, found = fault.code, fault.start_of(fault.arm), _own_statement(fault)
    if not (fault.arm and start and found and _is_only(found, fault)):
        return
    whole, shown = _with_its_condition(code, found), text(copied(found))
    if fault.arm.is_manual and whole in code.block(start) and code.can_use(code.names_in(whole), start):
        added = off_the_clock(fault, fault.arm, start, [moved(whole)])
        yield Edit(f"Run `{shown}` before the clock starts", before=added, remove=[whole])


def leave_flush_to_timer(fault: Fault) -> Iterator[Edit]:
    """`do_bench` flushes before each call by itself."""
    found = _own_statement(fault)
    if fault.arm and fault.arm.clock is Clock.DO_BENCH and found and _is_only(found, fault):
        function = fault.code.enclosing(found, cst.FunctionDef)
        if function and function is _timed_closure(fault):
            yield Edit("Leave the flush to `do_bench`", remove=[_with_its_condition(fault.code, found)])


def _timed_closure(fault: Fault) -> cst.CSTNode | None:
    """A lambda, or a function without parameters, that the script hands to its timer. A kernel is neither."""
    code = fault.code
    calls = map(fault.call_of, (*fault.arm.start.stack, fault.arm.start)) if fault.arm else ()
    for value in (code.followed(arg.value) for call in calls if call for arg in call.args):
        closure = code.binding(value) or value
        if isinstance(closure, cst.Lambda | cst.FunctionDef) and not text(closure.params):
            return closure
    return None


def hoist(fault: Fault) -> Iterator[Edit]:
    """Makes a module or an input once, before the timed closure or loop."""
    code, arm, call = fault.code, fault.arm, fault.call_of(fault.place)
    if not (arm and call):
        return
    while isinstance(method := code.parent(call), cst.Attribute) and last_name(method) in _PREPARING:
        if not isinstance(outer := code.parent(method), cst.Call):
            break
        call = outer
    closure, start, found = _timed_closure(fault), fault.start_of(arm), code.statement(call)
    in_closure = closure is not None and closure in code.around(call)
    if closure and in_closure:
        start = code.statement(closure)
    elif not (start and arm.is_manual and (both := code.in_one_block(start, call)) and both[0] is start):
        return
    if not code.can_use(code.names_in(call), start):
        return
    assignment, description = code.parent(call), f"Run `{text(call)}` once, before the clock starts"
    target = assignment.targets[0].target if isinstance(assignment, cst.Assign) else None
    if isinstance(target, cst.Name) and code.bindings(target.value, start) <= {target}:
        made, changes, removed = moved(found), {}, [found]
    else:
        name = cst.Name(code.fresh_name("module" if "building" in fault.message else "prepared", call))
        made, changes, removed = statement("{name} = {call}", name=name, call=call), {call: name}, []
    added = {start: [made]} if in_closure else off_the_clock(fault, arm, start, [made])
    yield Edit(description, changes, added, remove=removed, safe=False)
