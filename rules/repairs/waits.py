"""Makes a clock wait for the device."""

import re
from collections.abc import Iterator

import libcst as cst

from kaudit.auditor.source.timing.regions import Clock, Region
from kaudit.rules.repairs.code import Code, last_name, text
from kaudit.rules.repairs.edit import Edit, Statements, copied, expression, operand, statement, with_keyword
from kaudit.rules.repairs.fault import Fault

_WAITS = re.compile(r"(if .*:\s+)?[\w.()]*sync\w*\(.*\)\s*(#.*)?")
_OTHER_FRAMEWORKS = re.compile(r"^\s*(import|from) (jax|mlx|cupy|tensorflow)\b", re.MULTILINE)
_FALLS_BACK = re.compile(r"is_available\(\).*\belse\b|[\"']cpu[\"']")


def is_wait(node: cst.BaseStatement | None) -> bool:
    return node is not None and _WAITS.fullmatch(text(copied(node))) is not None


def _synchronize(code: Code, at: cst.CSTNode) -> str:
    source = code.file_of(at).source
    named = (kind for kind in ("cuda", "mps", "xpu") if re.search(rf"[\"'.]{kind}\b", source))
    return f"torch.{next(named, 'cuda')}.synchronize()"


def wait_for(fault: Fault, at: cst.BaseStatement) -> cst.BaseStatement:
    """The wait that the code nearby already uses, such as one that names a device."""
    code = fault.code
    for each in code.block(at):
        if is_wait(each) and ".synchronize(" in text(each) and "torch." in text(each):
            own = copied(each)
            if "#" in text(own) and isinstance(own, cst.SimpleStatementLine):
                own = own.with_changes(trailing_whitespace=cst.TrailingWhitespace())
            # A condition of the script's own may be the reason why an arm does not wait.
            if isinstance(own, cst.SimpleStatementLine) and code.can_use(code.names_in(each), at):
                return own
    wait = _synchronize(code, at)
    may_lack_a_gpu = _FALLS_BACK.search(code.file_of(at).source) or (fault.is_read and not _on_gpu(fault.arm))
    return statement(f"if {wait.replace('synchronize', 'is_available')}:\n    {wait}" if may_lack_a_gpu else wait)


def _on_gpu(arm: Region | None) -> bool:
    return arm is not None and arm.on_gpu


def off_the_clock(
    fault: Fault, arm: Region, start: cst.BaseStatement, work: Statements
) -> dict[cst.BaseStatement, Statements]:
    """Places `work` before the clock's start, so that the device has finished it by then."""
    if (previous := fault.code.neighbour(start, -1)) and is_wait(previous):
        return {previous: work}
    needs_wait = arm.on_gpu and arm.clock in (Clock.HOST, Clock.TIMEIT)
    return {start: [*work, wait_for(fault, start)] if needs_wait else work}


def add_waits(fault: Fault) -> Iterator[Edit]:
    code, arm = fault.code, fault.arm
    start, end = fault.start_of(arm), arm and code.statement_at(arm.end)
    if not (arm and start and end) or _OTHER_FRAMEWORKS.search(code.file_of(start).source):
        return
    if arm.clock is Clock.HOST and len(arm.end.loops) > len(arm.start.loops):
        return  # A clock that is read as a loop goes on reports progress, and a wait there would slow the loop.
    if arm.clock is Clock.TIMEIT:
        yield from _wait_in_timeit(fault, arm, start)
    # With an event right after it, the host's clock is there to time the launch.
    elif arm.clock is Clock.HOST and ".record(" not in text(code.neighbour(end, 1) or end):
        readings = [start] if (fault.place.path, fault.place.line) == (arm.start.path, arm.start.line) else [start, end]
        bare = [each for each in readings if not _always_waits(code.neighbour(each, -1))]
        if bare:
            waits = {each: [wait_for(fault, each)] for each in bare}
            yield Edit("Wait for the device before the clock is read", before=waits, imports=("torch",))


def _always_waits(node: cst.BaseStatement | None) -> bool:
    return is_wait(node) and not (isinstance(node, cst.If) and not re.search("cuda|device", text(node.test)))


def _wait_in_timeit(fault: Fault, arm: Region, start: cst.BaseStatement) -> Iterator[Edit]:
    timer, timed, wait = fault.call_of(arm.start), fault.timed_expression(arm), _synchronize(fault.code, start)
    if not (timer and timed):
        return
    changes: dict[cst.CSTNode, cst.CSTNode]
    if isinstance(timed, cst.SimpleString) and len(timed.quote) == 1:
        waiting = timed.with_changes(value=f"{timed.value[:-1]}; {wait}{timed.quote}")
        call = timer.with_deep_changes(timer.args[0], value=waiting)
        if not ({1, "setup"} & fault.code.arguments(timer).keys() or re.search(r"torch\b|globals\(\)", text(timer))):
            call = with_keyword(call, "setup", cst.SimpleString(f"{timed.quote}import torch{timed.quote}"))
        changes = {timer: call}
    elif isinstance(timed, cst.Lambda):
        changes = {timed.body: expression(f"({{work}}, {wait})", work=timed.body)}
    elif not isinstance(timed, cst.BaseString):
        changes = {timed: expression(f"lambda: ({{work}}(), {wait})", work=operand(timed))}
    else:
        return
    description, imports = "Wait for the device in each timed call", ("torch",)
    if not is_wait(fault.code.neighbour(start, -1)):
        yield Edit(description, changes, {start: [wait_for(fault, start)]}, imports=imports)
    yield Edit(description, changes, imports=imports)


def join_streams(fault: Fault) -> Iterator[Edit]:
    """Only for a stream that the script enters between its events. One that a kernel starts is the kernel's fault."""
    code, start, end = fault.code, fault.start_of(fault.arm), fault.code.statement_at(fault.place)
    if not (start and end and start in code.block(end)):
        return
    block = code.block(end)
    for timed in block[block.index(start) : block.index(end)]:
        for item in code.inside(timed, cst.WithItem):
            if isinstance(entered := item.item, cst.Call) and last_name(entered) == "stream" and entered.args:
                side = entered.args[0].value
                if isinstance(side, cst.Call) or not code.can_use(code.names_in(side), end):
                    continue
                added = {end: [statement("torch.cuda.current_stream().wait_stream({side})", side=side)]}
                if not any(f"{text(side)}.wait_" in text(each) for each in block):
                    added[timed] = [statement("{side}.wait_stream(torch.cuda.current_stream())", side=side)]
                yield Edit(f"Join `{text(side)}` before the end event", before=added, imports=("torch",))
