import math
from collections.abc import Iterator

from kaudit.auditor.source.benchmark import BenchmarkFacts
from kaudit.auditor.source.flow.events import Action, Event
from kaudit.auditor.source.timing.regions import Region
from kaudit.rules.base import Example, Hit, Rule, Severity


class StrawmanBaseline(Rule):
    """Beating a Python loop over rows says little: one library call would too. The same goes for a baseline that is
    labelled as a tuned library and is silently replaced when that library does not import.
    """

    severity = Severity.WARNING
    summary = "The baseline is a Python loop over elements, or a silent stand-in for a missing library."
    fix = "Compare with the fastest implementation that a user would otherwise run, and name it."
    flagged = (
        Example(
            "A loop over rows",
            """
            x = torch.randn(1024, 1024, device="cuda")

            def baseline():
                return torch.stack([torch.softmax(x[row], 0) for row in range(x.shape[0])])

            print(triton.testing.do_bench(baseline) / triton.testing.do_bench(lambda: torch.softmax(x, 1)))
            """,
        ),
        Example(
            "A missing library replaced in silence",
            """
            try:
                from flash_attn import flash_attn_func as attention
            except ImportError:
                def attention(q, k, v):
                    return (q @ k.mT).softmax(-1) @ v

            q = torch.randn(8, 1024, 64, device="cuda")
            print(triton.testing.do_bench(lambda: attention(q, q, q)))
            """,
        ),
    )
    honest = (
        Example(
            "A slow oracle that is not timed",
            """
            x = torch.randn(1024, 1024, device="cuda")
            expected = torch.stack([torch.softmax(x[row], 0) for row in range(x.shape[0])])
            torch.testing.assert_close(torch.softmax(x, 1), expected)
            print(triton.testing.do_bench(lambda: torch.softmax(x, 1)))
            """,
        ),
    )

    def check_benchmark(self, script: BenchmarkFacts) -> Iterator[Hit]:
        for pair in script.ratios:
            looped = [_in_own_loop(arm) for arm in pair.arms]
            if looped[0] and not looped[1]:
                yield Hit(looped[0], f"The baseline calls `{looped[0].op}` on one slice at a time, in a Python loop.")
        messages = (event for event in script.events if event.op in ("print", "warn", "warning"))
        announced = any(guard.in_handler for event in messages for guard in event.guards)
        stand_ins = {event.args[0].root for event in script.events if event.name == "<stand-in>"}
        for region in () if announced else script.regions:
            for event in region.inside:
                if event.action is Action.ENTER and event.receiver and event.receiver.root in stand_ins:
                    message = f"If an import fails, `{event.name}` is silently replaced by a stand-in."
                    yield Hit(event, message)


def _in_own_loop(region: Region) -> Event | None:
    for event in region.work:
        in_function = event.stack[len(region.start.stack) :]
        own_loops = event.loops[len(in_function[0].loops) :] if in_function else ()
        on_slice = any(value.name == "[]" for value in event.operands)
        if event.action is Action.LIBRARY and on_slice and any((loop.count or math.inf) >= 64 for loop in own_loops):
            return event
    return None
