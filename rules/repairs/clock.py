"""Takes a flush, a pause or set-up off the clock."""

from collections.abc import Iterator

import libcst as cst

from kaudit.auditor.source.flow.events import Event
from kaudit.auditor.source.timing.regions import Clock, Region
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


def flush_in_timer(fault: Fault) -> Iterator[Edit]:
    """The flush is in the closure that is timed. The timer takes it over, unless that already flushes."""
    code, arm, found, start = fault.code, fault.arm, _own_statement(fault), fault.start_of(fault.arm)
    function = code.enclosing(found, cst.FunctionDef) if found else None
    if not (arm and start and found and function and function is _timed_closure(fault) and _is_only(found, fault)):
        return
    whole = _with_its_condition(code, found)
    if arm.clock is Clock.DO_BENCH or arm.flushes:
        yield Edit("Leave the flush to the timer", remove=[whole])
    elif arm.is_manual and arm.calls == 1 and code.can_use(code.names_in(whole), start):
        added = off_the_clock(fault, arm, start, [moved(whole)])
        yield Edit("Flush before the clock starts", before=added, remove=[whole])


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
    """Makes modules and inputs once, before the timed closure or loop."""
    code, arm, closure = fault.code, fault.arm, _timed_closure(fault)
    start = code.statement(closure) if closure else fault.start_of(arm)
    if not (arm and start and isinstance(fault.place, Event)):
        return

    def is_timed_here(call: cst.Call) -> bool:
        if closure:
            return closure in code.around(call)
        both = code.in_one_block(start, call)
        return both is not None and both[0] is start and not isinstance(both[1], cst.FunctionDef | cst.ClassDef)

    # Reading names only the first step of a set-up.
    steps = (each for each in arm.inside if each.op == fault.place.op or each in arm.drawn_inside)
    calls = dict.fromkeys(call for step in steps for call in _making(fault, arm, step) if is_timed_here(call))
    if not calls or not all(code.can_use(code.names_in(call), start) for call in calls):
        return
    made, changes, removed = [], dict[cst.Call, cst.Name](), []
    for call in calls:
        target = _target(code, call)
        names = code.inside(target, cst.Name) if isinstance(target, cst.Name | cst.Tuple) else []
        if names and all(_is_free(code, name, start) for name in names):
            removed.append(code.statement(call))
            made.append(moved(removed[-1]))
        else:
            stem = "module" if "building" in fault.message else "prepared"
            changes[call] = cst.Name(code.fresh_name(f"{stem}_{len(changes) + 1}" if len(calls) > 1 else stem, call))
            made.append(statement("{name} = {call}", name=changes[call], call=call))
    added = {start: made} if closure else off_the_clock(fault, arm, start, made)
    shown = " and ".join(f"`{text(call)}`" for call in calls)
    yield Edit(f"Run {shown} once, before the clock starts", changes, added, remove=removed, safe=False)


def _is_free(code: Code, name: cst.Name, start: cst.BaseStatement) -> bool:
    """No code below reads another variable of this name, which the moved assignment would overwrite."""
    earlier = {each for each in code.bindings(name.value, start) if code.line(each) < code.line(start)}
    reads = (each for each in code.file_of(name).reads if each.value == name.value)
    return not any(code.binding(each) in earlier for each in reads if code.line(each) > code.line(start))


def _target(code: Code, call: cst.Call | None) -> cst.BaseExpression | None:
    assignment = code.parent(call) if call else None
    return assignment.targets[0].target if isinstance(assignment, cst.Assign) else None


def _making(fault: Fault, arm: Region, step: Event) -> Iterator[cst.Call]:
    """The call that makes the thing, with its casts, and the calls of helpers that only make inputs."""
    work = [event for event in arm.work if event.op not in _PREPARING]
    helpers = (each for each in step.stack if not any(each in event.stack for event in work))
    for call in filter(None, map(fault.call_of, (step, *helpers))):
        while isinstance(method := fault.code.parent(call), cst.Attribute) and last_name(method) in _PREPARING:
            if not isinstance(outer := fault.code.parent(method), cst.Call):
                break
            call = outer
        yield call
