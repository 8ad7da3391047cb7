"""What a transform is told: the finding's place, and the two arms as nodes of the script's tree."""

from collections.abc import Iterator
from dataclasses import dataclass

import libcst as cst

from kaudit.auditor.source.benchmark import BenchmarkFacts
from kaudit.auditor.source.flow.events import Event
from kaudit.auditor.source.protocol import Place
from kaudit.auditor.source.streams import reads_back
from kaudit.auditor.source.timing.arms import Pair
from kaudit.auditor.source.timing.regions import Region
from kaudit.rules.repairs.code import Code, last_name, text


@dataclass(frozen=True, kw_only=True)
class Fault:
    code: Code
    facts: BenchmarkFacts
    place: Place
    related: tuple[Place, ...]
    message: str
    is_read: bool
    """Reading finds it too, so an edit that misses is noticed. Otherwise only a trace has shown it."""
    is_comparison: bool
    """The script certainly compares the two arms."""
    arm: Region | None
    """The arm that the finding is about."""
    other: Region | None
    pair: Pair | None
    traced_arms: tuple[Place, Place] | None
    """Where a trace saw that arm and the other being timed."""
    cache_bytes: int | None

    def call_of(self, event: Place | None) -> cst.Call | None:
        """Events carry only a line, so calls that share one are told apart by name and by order."""
        if not isinstance(event, Event):
            return None
        calls = self.code.at(event, cst.Call)
        named = [call for call in calls if last_name(call) == event.op]
        named = named or [call for call in calls if len(call.args) == len(event.args) + len(event.kwargs)][:1]
        earlier = (each for each in self.facts.events[: event.index] if each.line == event.line)
        turn = sum((each.name, each.action, each.stack) == (event.name, event.action, event.stack) for each in earlier)
        return named[turn % len(named)] if named else None

    def timing_calls(self) -> Iterator[tuple[cst.Call, cst.Call]]:
        """The calls that lead to each arm's clock, this arm's and the other's, wherever they are not the same."""
        if self.arm and self.other:
            chains = ((*arm.start.stack, arm.start) for arm in (self.arm, self.other))
            for events in zip(*chains, strict=False):
                ours, theirs = map(self.call_of, events)
                if ours and theirs and ours is not theirs:
                    yield ours, theirs
        elif self.traced_arms:
            own, others = (self.code.at(place, cst.Call) for place in self.traced_arms)
            yield from ((a, b) for a in own for b in others if a is not b and text(a.func) == text(b.func))

    def start_of(self, arm: Region | None) -> cst.BaseStatement | None:
        return self.code.statement_at(arm.start) if arm else None

    def timed_statement(self, arm: Region) -> cst.BaseStatement | None:
        """Between two readings of a clock, the one statement that does the work."""
        depth = len(arm.start.stack)
        work = (event for event in arm.work if event.stack[:depth] == arm.start.stack and not reads_back(event))
        found = {self.code.statement_at((*event.stack, event)[depth]) for event in work}
        return found.pop() if arm.is_manual and len(found) == 1 else None

    def timed_expression(self, arm: Region) -> cst.BaseExpression | None:
        """What is timed, as it is written beside the clock. For a library's timer that is the callable."""
        if not arm.is_manual:
            timer = self.call_of(arm.start)
            return timer.args[0].value if timer and timer.args and arm.start.receiver is None else None
        match self.timed_statement(arm):
            case cst.SimpleStatementLine(body=[cst.Expr(value=value) | cst.Assign(value=value)]):
                return value
        return None

    def ratio(self) -> cst.BinaryOperation | None:
        """The division of one arm's time by the other's."""
        operations = self.code.at(self.pair.ratio if self.pair and self.pair.ratio else self.place, cst.BinaryOperation)
        divisions = [each for each in operations if isinstance(each.operator, cst.Divide)]
        of_times = [each for each in divisions if not isinstance(each.right, cst.BaseNumber)]
        return next((each for each in reversed(of_times) if last_name(each.right) != "len"), None)
