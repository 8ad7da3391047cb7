"""Interleaves the samples of two arms."""

from collections.abc import Iterator

import libcst as cst

from kaudit.rules.repairs.code import text
from kaudit.rules.repairs.edit import Edit, above, expression, moved, statement
from kaudit.rules.repairs.fault import Fault

_ROUNDS = 5


def merge_loops(fault: Fault) -> Iterator[Edit]:
    """Each arm has a loop of its own, with the same head."""
    code, starts = fault.code, [fault.start_of(arm) for arm in (fault.arm, fault.other)]
    loops = sorted({loop for each in starts if each and (loop := code.enclosing(each, cst.For))}, key=code.line)
    if len(loops) != 2 or loops[0] not in (block := code.block(loops[1])):
        return
    first, second = loops
    between = block[block.index(first) + 1 : block.index(second)]
    same_head = all(text(getattr(first, part)) == text(getattr(second, part)) for part in ("target", "iter"))
    # Only an empty list for the second arm's samples may stand between them.
    if same_head and all(text(each).endswith("= []") for each in between) and not (first.orelse or second.orelse):
        ours, theirs = ([each for each in loop.body.body if isinstance(each, cst.BaseStatement)] for loop in loops)
        if ours and theirs:
            comments = [*(line for line in above(second) if line.comment), *above(theirs[0])]
            theirs[0] = theirs[0].with_changes(leading_lines=comments)
            before = {first: list(map(moved, between))}
            yield Edit("Take both arms' samples in one loop", {}, before, {ours[-1]: theirs}, [*between, second])


def take_turns(fault: Fault) -> Iterator[Edit]:
    """Each arm's time is one expression. Both are measured in several rounds, and each gives its median."""
    code, ratio = fault.code, fault.ratio()
    if ratio is None:
        return
    figures = [code.followed(side) for side in (ratio.left, ratio.right)]
    calls = next(fault.timing_calls(), ())
    if not calls or not all(any(each in code.around(call) for call in calls) for each in figures):
        return
    figures.sort(key=code.line)
    first, second = map(code.statement, figures)
    if second not in (first, code.neighbour(first, 1)) or not code.can_use(code.names_in(figures[1]), first):
        return
    one, other = (
        cst.Name(code.fresh_name(f"{_stem(fault, each, index)}_rounds", first)) for index, each in enumerate(figures)
    )
    rounds = f"for _ in range({_ROUNDS}):\n    {{one}}.append({{first}})\n    {{other}}.append({{second}})"
    added = [
        statement("{one}, {other} = [], []", one=one, other=other),
        statement(rounds, one=one, other=other, first=figures[0], second=figures[1]),
    ]
    medians = {
        figure: expression("statistics.median({name})", name=name)
        for figure, name in zip(figures, (one, other), strict=True)
    }
    yield Edit("Time the arms in turns", medians, {first: added}, imports=("statistics",))


def _stem(fault: Fault, figure: cst.BaseExpression, index: int) -> str:
    match fault.code.parent(figure):
        case cst.Assign(targets=[cst.AssignTarget(target=cst.Name(value=name))]):
            return name
    return ("first", "second")[index]
