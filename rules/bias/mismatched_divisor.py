from collections.abc import Iterator

from kaudit.auditor.source.protocol import Protocol
from kaudit.rules.base import Example, Fixed, Hit, Rule, Severity, severity_for


class MismatchedDivisor(Rule):
    """Each arm's total must be divided by its own number of calls and brought to the same unit. Seconds against
    milliseconds, or a count applied twice, multiplies the claim by that factor.
    """

    severity = Severity.ERROR
    summary = "The two times in a ratio are in different units, or cover different numbers of calls."
    fix = "Divide each total by the number of calls that it covers, once, and use one unit."
    flagged = (
        Example(
            "Totals over different counts",
            """
            x = torch.randn(1024, 1024)
            baseline = timeit.timeit(lambda: torch.exp(x), number=100)
            candidate = timeit.timeit(lambda: torch.exp2(x), number=20)
            print(baseline / candidate)
            """,
        ),
    )
    honest = (
        Example(
            "Different counts, each divided out",
            """
            x = torch.randn(1024, 1024)
            baseline = timeit.timeit(lambda: torch.exp(x), number=100) / 100
            candidate = timeit.timeit(lambda: torch.exp2(x), number=20) / 20
            print(baseline / candidate)
            """,
        ),
    )
    transforms = ("summaries:own_count", "arguments:same_argument")
    fixed = (
        Fixed(
            "The same count for both",
            """
             x = torch.randn(1024, 1024)
             baseline = timeit.timeit(lambda: torch.exp(x), number=100)
            -candidate = timeit.timeit(lambda: torch.exp2(x), number=20)
            +candidate = timeit.timeit(lambda: torch.exp2(x), number=100)
             print(baseline / candidate)
            """,
        ),
        Fixed(
            "A total is divided by its own count",
            """
             x = torch.randn(1024, 1024)
             baseline = timeit.timeit(lambda: torch.exp(x), number=100) / 100
            -candidate = timeit.timeit(lambda: torch.exp2(x), number=20) / 100
            +candidate = timeit.timeit(lambda: torch.exp2(x), number=20) / 20
             print(baseline / candidate)
            """,
        ),
    )

    def check_protocol(self, timed: Protocol) -> Iterator[Hit]:
        reading = timed.reading if timed.is_traced else max(timed.reading, 1 / timed.reading)
        if timed.is_candidate and timed.factor and reading > 1.01:
            message = f"For equally fast arms this ratio would read {timed.reading:.3g}, from units and counts alone."
            yield Hit(timed.factor.place, message, severity_for(timed.factor.certain), aspect="units")
