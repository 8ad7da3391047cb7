"""Times the baseline under the candidate's flags and modes."""

from collections.abc import Iterator

import libcst as cst

from kaudit.auditor.source.timing.regions import Region
from kaudit.rules.repairs.code import last_name, text
from kaudit.rules.repairs.edit import Edit, above, copied, moved
from kaudit.rules.repairs.fault import Fault

_MODES = ("no_grad", "inference_mode", "autocast", "sdpa_kernel", "flags")


def _timing(fault: Fault, arm: Region) -> list[cst.BaseStatement]:
    """The statements that lead to an arm's work, outermost first."""
    places = (
        (*arm.work[0].stack, arm.work[0])[: len(arm.start.stack) + 1]
        if arm.is_manual
        else (*arm.start.stack, arm.start)
    )
    return [found for place in places if (found := fault.code.statement_at(place))]


def _both_arms(fault: Fault) -> Iterator[tuple[cst.BaseStatement, cst.BaseStatement]]:
    """The baseline's statement and the candidate's."""
    if fault.pair:
        yield from zip(*(_timing(fault, arm) for arm in fault.pair.arms), strict=False)
    elif fault.traced_arms:
        baseline, candidate = map(fault.code.statement_at, fault.traced_arms)
        if baseline and candidate:
            yield baseline, candidate


def same_mode(fault: Fault) -> Iterator[Edit]:
    """Only the candidate runs in a `with` block, such as `no_grad`."""
    code = fault.code
    for baseline, candidate in _both_arms(fault):
        for block in (each for each in code.around(candidate) if isinstance(each, cst.With)):
            modes = [item for item in block.items if last_name(item.item) in _MODES]
            if not modes or block in code.around(baseline):
                continue
            if not all(code.can_use(code.names_in(item), baseline) for item in modes):
                continue
            description = f"Time both arms under `{text(modes[0].item)}`"
            if code.neighbour(baseline, 1) is block and len(modes) == len(block.items) and candidate in block.body.body:
                first = code.block(candidate)[0]
                yield Edit(description, before={first: [moved(baseline)]}, remove=[baseline])
            items = [cst.WithItem(item.item) for item in modes]
            wrapped = cst.With(items, cst.IndentedBlock([copied(baseline)]), leading_lines=above(baseline))
            yield Edit(description, {baseline: wrapped})


def same_flag(fault: Fault) -> Iterator[Edit]:
    """A process-wide setting changes between the arms."""
    if not fault.pair:
        return
    code = fault.code
    theirs, ours = (fault.facts.settings_at(arm.work[0]) for arm in fault.pair.arms)
    for name, setting in ours.items():
        earlier = theirs.get(name)
        wanted = code.statement_at(setting.event)
        if (earlier and earlier.event is setting.event) or not isinstance(wanted, cst.SimpleStatementLine):
            continue
        description = f"Time both arms with `{text(copied(wanted))}`"
        own = code.statement_at(earlier.event) if earlier else None
        if isinstance(own, cst.SimpleStatementLine):
            if own is not wanted and code.can_use(code.names_in(wanted), own):
                yield Edit(description, {own: own.with_changes(body=wanted.body)})
            continue
        for baseline in reversed(
            [
                *filter(None, map(code.statement_at, fault.pair.baseline.start.stack)),
                fault.start_of(fault.pair.baseline),
            ]
        ):
            both = code.in_one_block(baseline, wanted) if baseline else None
            if both and both[1] is wanted and code.can_use(code.names_in(wanted), both[0]):
                yield Edit(description, before={_first_use(fault, both[0]): [moved(wanted)]}, remove=[wanted])


def _first_use(fault: Fault, timing: cst.BaseStatement) -> cst.BaseStatement:
    """The baseline's warm-up must run under the setting too."""
    names = {event.name for event in fault.pair.baseline.work} if fault.pair else set()
    uses = (each for event in fault.facts.events if event.name in names for each in (*event.stack, event))
    block = fault.code.block(timing)
    for use in filter(None, map(fault.code.statement_at, uses)):
        holder = next((each for each in fault.code.around(use) if isinstance(each, cst.For) and each in block), None)
        if holder and block.index(holder) < block.index(timing):
            return holder
    return timing
