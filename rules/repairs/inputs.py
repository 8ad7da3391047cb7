"""Gives both arms the same inputs, and keeps those inputs as they were drawn."""

import re
from collections.abc import Iterator

import libcst as cst

from kaudit.rules.repairs.code import Code, last_name, text
from kaudit.rules.repairs.edit import Edit, moved, statement
from kaudit.rules.repairs.fault import Fault
from kaudit.rules.repairs.waits import off_the_clock

_CONSTANT = re.compile(r"(zeros|ones|empty)(_like)?")


def _operands(code: Code, timed: cst.BaseExpression | None) -> list[cst.BaseExpression]:
    """What a timed expression is applied to."""
    match timed:
        case cst.Lambda():
            return _operands(code, timed.body)
        case cst.Name() if isinstance(written := code.followed(timed), cst.Lambda | cst.Call):
            return _operands(code, written)
        case cst.BinaryOperation():
            return [timed.left, timed.right]
        case cst.Call():
            given = [arg.value for arg in timed.args[last_name(timed) == "partial" :] if not (arg.keyword or arg.star)]
            owner = timed.func.value if isinstance(timed.func, cst.Attribute) else None
            return [owner, *given] if owner and code.assigned(owner) else given
    return []


def _operand_pairs(fault: Fault) -> Iterator[tuple[list[cst.BaseExpression], list[cst.BaseExpression]]]:
    code = fault.code
    for ours, theirs in fault.timing_calls():
        if ours.args and theirs.args:
            yield _operands(code, ours.args[0].value), _operands(code, theirs.args[0].value)
            if text(ours.func) == text(theirs.func):
                yield [arg.value for arg in ours.args[1:]], [arg.value for arg in theirs.args[1:]]
    if fault.arm and fault.other and fault.arm.is_manual:
        yield _operands(code, fault.timed_expression(fault.arm)), _operands(code, fault.timed_expression(fault.other))


def _copies(code: Code, old: list[cst.BaseExpression], new: list[cst.BaseExpression]) -> Iterator[Edit]:
    differing = {a: b for a, b in zip(old, new, strict=False) if text(a) != text(b)}
    tensors = {a: b for a, b in differing.items() if not isinstance(b, cst.BaseNumber | cst.BaseString)}
    for changes in [tensors, differing][: 1 + (tensors != differing)] if len(old) == len(new) else ():
        if changes and all(code.can_use(code.names_in(b), code.statement(a)) for a, b in changes.items()):
            shown = ", ".join(dict.fromkeys(f"`{text(each)}`" for each in changes.values()))
            yield Edit(f"Time both arms on {shown}", changes, safe=False)


def same_inputs(fault: Fault) -> Iterator[Edit]:
    """This arm gets the other's. With two dtypes the baseline changes, since a kernel often takes only its own."""
    by_dtype = re.search(r"given \S*float\S* inputs", fault.message) is not None
    for ours, theirs in _operand_pairs(fault):
        if by_dtype:
            yield from _copies(fault.code, theirs, ours)
            yield from _same_cast(fault.code, theirs, ours)
        yield from _copies(fault.code, ours, theirs)


def _same_cast(code: Code, old: list[cst.BaseExpression], new: list[cst.BaseExpression]) -> Iterator[Edit]:
    """The narrow inputs are made only after the baseline has been timed, so their lines move up."""
    differing = {a: b for a, b in zip(old, new, strict=False) if text(a) != text(b)}
    made = [code.assigned(each) for each in differing.values()]
    if len(old) != len(new) or not made or not all(made):
        return
    lines = sorted({code.statement(each) for each in made if each}, key=code.line)
    both = code.in_one_block(old[0], lines[0])
    if both and all(each in code.block(both[0]) and code.can_use(code.names_in(each), both[0]) for each in lines):
        moving = list(map(moved, lines))
        yield Edit("Time both arms in the candidate's dtype", differing, {both[0]: moving}, remove=lines, safe=False)


def random_inputs(fault: Fault) -> Iterator[Edit]:
    code = fault.code
    timed = fault.timed_expression(fault.arm) if fault.arm else None
    if timed is None or not re.search("constant data|few distinct", fault.message):
        return
    changes = {}
    for made in map(code.followed, _operands(code, timed)):
        if isinstance(made, cst.Call) and isinstance(made.func, cst.Attribute) and text(made.func.value) == "torch":
            found = _CONSTANT.fullmatch(last_name(made))
            if found and found[0] != "empty_like" and not re.search("int|long|bool|float8", text(made)):
                changes[made.func.attr] = cst.Name(f"randn{found[2] or ''}")
    if changes:
        yield Edit("Time on random values", changes, safe=False)


def restore_input(fault: Fault) -> Iterator[Edit]:
    """For samples of one call each, on one tensor."""
    code, arm, start = fault.code, fault.arm, fault.start_of(fault.arm)
    loop = code.enclosing(start, cst.For) if start else None
    if not (arm and start and loop and arm.is_manual and arm.calls == 1):
        return
    match list({text(each): each for each in _operands(code, fault.timed_expression(arm))}.values()):
        case [cst.Name() as tensor] if code.can_use([tensor], loop):
            kept = cst.Name(code.fresh_name(f"{tensor.value}_as_drawn", loop))
            restore = statement("{tensor}.copy_({kept})", tensor=tensor, kept=kept)
            added = {loop: [statement("{kept} = {tensor}.clone()", kept=kept, tensor=tensor)]}
            first = code.block(start)[0]
            before = off_the_clock(fault, arm, start, [restore]) if first is start else {first: [restore]}
            yield Edit(f"Restore `{tensor.value}` before each sample", before={**added, **before}, safe=False)
