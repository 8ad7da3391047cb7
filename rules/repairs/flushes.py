"""Makes a cache flush large enough, gives it to both arms, and puts it last before the clock."""

import math
from collections.abc import Iterator

import libcst as cst

from kaudit.auditor.source.flow.library import touched_by
from kaudit.auditor.source.timing.regions import Flush
from kaudit.rules.repairs.code import last_name, text
from kaudit.rules.repairs.edit import Edit, copied, expression, moved, operand
from kaudit.rules.repairs.fault import Fault
from kaudit.rules.repairs.waits import off_the_clock
from kaudit.rules.wording import mebibytes

_USUAL_BYTES = 256 * 2**20
"""As in Triton's `do_bench`, which covers the cache of every card so far."""


def enlarge(fault: Fault) -> Iterator[Edit]:
    flush = next(iter(fault.arm.flushes or fault.arm.timed_flushes), None) if fault.arm else None
    if not (flush and flush.size):
        return
    theirs, cache = (fault.other and fault.other.flush_size) or 0, fault.cache_bytes or 0
    wanted = theirs if theirs > flush.size and theirs >= cache else max(_USUAL_BYTES, 2 * cache)
    written = fault.code.statement_at(flush.event)
    for part in fault.code.inside(written, cst.Subscript) if written else ():
        if isinstance(fault.code.parent(part), cst.Attribute) and isinstance(part.slice[0].slice, cst.Slice):
            yield Edit("Flush the whole buffer", {part: part.value})
    made = next((value.root.event for value in touched_by(flush.event)), flush.event)
    allocation = fault.call_of(made)
    if made and allocation and allocation.args and not last_name(allocation).endswith("_like"):
        callers = [call for event in reversed(made.stack) if (call := fault.call_of(event))]
        old, new = _scaled(fault, allocation.args[0].value, wanted / flush.size, callers)
        yield Edit(f"Flush {mebibytes(wanted)} or more", {old: new})


def _scaled(
    fault: Fault, size: cst.BaseExpression, factor: float, callers: list[cst.Call]
) -> tuple[cst.BaseExpression, cst.BaseExpression]:
    """The number that sets a size, and what it becomes."""
    match size:
        case cst.Integer():
            digits = "_" if "_" in size.value else ""
            return size, size.with_changes(value=format(math.ceil(size.evaluated_value * factor), digits))
        case cst.Float() if "e6" in size.value:
            return size, size.with_changes(value=f"{math.ceil(size.evaluated_value * factor / 1e6)}e6")
        case (
            cst.BinaryOperation(left=cst.Integer(value="1"), operator=cst.LeftShift(), right=cst.Integer() as power)
            | cst.BinaryOperation(left=cst.Integer(value="2"), operator=cst.Power(), right=cst.Integer() as power)
        ):
            return power, power.with_changes(value=str(power.evaluated_value + math.ceil(math.log2(factor))))
        case cst.BinaryOperation(operator=cst.Multiply() | cst.FloorDivide() | cst.Divide() | cst.LeftShift()):
            return _scaled(fault, size.left, factor, callers)
        case cst.Tuple(elements=[first, *_]) | cst.List(elements=[first, *_]):
            return _scaled(fault, first.value, factor, callers)
        case cst.Call(func=cst.Name(value="int"), args=[only]):
            return _scaled(fault, only.value, factor, callers)
        case cst.Name() if source := _only_source(fault, size, callers):
            return _scaled(fault, source, factor, callers[isinstance(fault.code.binding(size), cst.Param) :])
    return size, expression(f"{math.ceil(factor)} * {{size}}", size=operand(size))


def _only_source(fault: Fault, name: cst.Name, callers: list[cst.Call]) -> cst.BaseExpression | None:
    """Where a variable gets its value, unless something else is computed from it too."""
    code, binding = fault.code, fault.code.binding(name)
    uses = [each for each in code.file_of(name).reads if each.value == name.value and code.binding(each) is binding]
    uses = [each for each in uses if not code.enclosing(each, cst.FormattedString)]
    if isinstance(binding, cst.Param) and callers and len(uses) == 1:
        given = code.arguments(callers[0], code.enclosing(binding, cst.FunctionDef)).get(name.value)
        return given.value if given else binding.default
    return code.assigned(name) if len(uses) == 1 else None


def _flush_statement(fault: Fault, flush: Flush, start: cst.BaseStatement) -> cst.BaseStatement | None:
    """In the function that starts the clock: the flush itself, or the call that leads to it."""
    function = fault.code.enclosing(start, cst.FunctionDef)
    found = (fault.code.statement_at(event) for event in (flush.event, *reversed(flush.event.stack)))
    return next((each for each in found if each and fault.code.enclosing(each, cst.FunctionDef) is function), None)


def flush_both(fault: Fault) -> Iterator[Edit]:
    code, arm, other = fault.code, fault.arm, fault.other
    start, other_start = fault.start_of(arm), fault.start_of(other)
    if not (arm and other and start and other_start and other.flushes and arm.is_manual):
        return
    flush = _flush_statement(fault, other.flushes[0], other_start)
    if flush is None or not code.can_use(code.names_in(flush), start):
        return
    added = off_the_clock(fault, arm, start, [copied(flush)])
    condition = code.enclosing(flush, cst.If)
    if condition and condition in code.block(start) and code.block(flush) == [flush] and not condition.orelse:
        unconditional = flush.with_changes(
            leading_lines=[*condition.leading_lines, *getattr(flush, "leading_lines", ())]
        )
        yield Edit("Flush before both arms", {condition: unconditional}, safe=fault.is_comparison)
    yield Edit(f"Run `{text(copied(flush))}` before both arms", before=added, safe=fault.is_comparison)


def flush_last(fault: Fault) -> Iterator[Edit]:
    code, arm, start = fault.code, fault.arm, fault.start_of(fault.arm)
    flush = _flush_statement(fault, arm.flushes[-1], start) if arm and start and arm.flushes else None
    if arm and start and flush and (both := code.in_one_block(flush, start)) and both[1] is start:
        added = off_the_clock(fault, arm, start, [moved(both[0])])
        yield Edit("Flush after the inputs are prepared", before=added, remove=[both[0]])
