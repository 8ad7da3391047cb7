import math
from collections.abc import Iterator

from kaudit.auditor.model.findings import Category, Severity
from kaudit.auditor.source.benchmark import BenchmarkFacts
from kaudit.auditor.source.timing.arms import Figure
from kaudit.rules.base import Example, Hit, Rule
from kaudit.rules.options import ScanOptions
from kaudit.rules.wording import severity_for


class MismatchedDivisor(Rule):
    """Each arm's total must be divided by its own number of calls and brought to the same unit. Seconds against
    milliseconds, or a count applied twice, multiplies the claim by that factor.
    """

    id = "mismatched-divisor"
    category = Category.BIAS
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

    def check_benchmark(self, script: BenchmarkFacts, options: ScanOptions) -> Iterator[Hit]:
        for pair in script.ratios:
            baseline, candidate = map(_per_call, pair.figures) if pair.figures else (None, None)
            if not (pair.ratio and baseline and candidate):
                continue
            factor = baseline / candidate
            # A percentage is often written as `100 * a / b`.
            is_percentage = pair.baseline.calls == pair.candidate.calls and math.isclose(max(factor, 1 / factor), 100)
            if not is_percentage and not math.isclose(factor, 1, rel_tol=1e-6):
                # A loop in only one arm may be that arm's algorithm.
                both_loop = all(arm.calls != 1 or not arm.is_manual for arm in pair.arms)
                message = f"For equally fast arms this ratio would read {factor:.3g}, from units and counts alone."
                yield Hit(pair.ratio, message, severity_for(both_loop or pair.baseline.calls == pair.candidate.calls))


def _per_call(figure: Figure) -> float | None:
    """What the figure reads when one call takes one second."""
    if any(event.op == "replay" for event in figure.region.work):
        return None  # A graph may hold several calls.
    calls, unit = figure.region.calls, figure.region.unit
    return figure.scale * calls / unit if figure.scale and calls and unit and not figure.inverted else None
