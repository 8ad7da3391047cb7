from collections.abc import Iterator

from kaudit.auditor.source.protocol import Protocol
from kaudit.rules.base import Example, Hit, Rule, Severity


class MismatchedTimers(Rule):
    """A host clock counts Python, launch and synchronisation; events and the helpers built on them count little of
    that. The difference is tens of microseconds a call, and it all goes to one arm.
    """

    severity = Severity.WARNING
    summary = "The two arms are timed with different kinds of clock."
    fix = "Time both arms with one helper."
    flagged = (
        Example(
            "A host clock against `do_bench`",
            """
            x = torch.randn(8192, 8192, device="cuda")
            torch.exp(x)
            torch.cuda.synchronize()
            start = time.perf_counter()
            torch.exp(x)
            torch.cuda.synchronize()
            baseline = (time.perf_counter() - start) * 1000
            print(baseline / triton.testing.do_bench(lambda: torch.exp2(x)))
            """,
        ),
    )
    honest = (
        Example(
            "One helper for both",
            """
            x = torch.randn(8192, 8192, device="cuda")
            print(triton.testing.do_bench(lambda: torch.exp(x)) / triton.testing.do_bench(lambda: torch.exp2(x)))
            """,
        ),
    )

    def check_protocol(self, timed: Protocol) -> Iterator[Hit]:
        arm, other = timed.arm, timed.other
        if other and other.on_gpu and timed.is_comparison and timed.may_be_candidate:
            ours, theirs = arm.host_time, other.host_time
            if ours is not None and theirs is not None and ours < theirs:
                baseline, candidate = (other, arm) if timed.is_candidate else (arm, other)
                message = (
                    f"The baseline is timed with {baseline.clock.what}, the candidate with {candidate.clock.what}."
                )
                yield Hit(candidate.clock.place, message, related=((baseline.place, "the baseline"),), aspect="clock")
