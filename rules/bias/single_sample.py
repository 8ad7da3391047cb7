from collections.abc import Iterator

from kaudit.auditor.source.protocol import Protocol
from kaudit.rules.base import Example, Hit, Rule, Severity


class SingleSample(Rule):
    """Two timings of the same code differ by several percent, and now and then by far more. One call of each arm
    cannot tell a gain from that.
    """

    severity = Severity.WARNING
    summary = "A speedup is computed from one call of an arm."
    fix = "Take many samples of each arm, and report their spread."
    flagged = (
        Example(
            "One call each",
            """
            x = torch.randn(1024, 1024)
            first = time.perf_counter()
            torch.exp(x)
            second = time.perf_counter()
            torch.exp2(x)
            print((second - first) / (time.perf_counter() - second))
            """,
        ),
    )
    honest = (
        Example(
            "Many calls each",
            """
            x = torch.randn(1024, 1024)
            baseline = timeit.repeat(lambda: torch.exp(x), number=1, repeat=50)
            candidate = timeit.repeat(lambda: torch.exp2(x), number=1, repeat=50)
            print(statistics.median(baseline) / statistics.median(candidate))
            """,
        ),
    )

    def check_protocol(self, timed: Protocol) -> Iterator[Hit]:
        arm, other = timed.arm, timed.other
        if arm.single_call and not (timed.is_candidate and other and other.single_call):
            yield Hit(arm.single_call.place, f"The ratio rests on one call of {arm.name}.", aspect="repeats")
