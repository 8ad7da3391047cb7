from collections.abc import Iterator

from kaudit.auditor.source.protocol import Protocol
from kaudit.rules.base import Example, Fixed, Hit, Rule, Severity, severity_for


class MismatchedStatistic(Rule):
    """Timings are skewed: the minimum lies below the median, and the median below the mean. A ratio of unlike
    summaries shows a gain even between two copies of the same code.
    """

    severity = Severity.ERROR
    summary = "The ratio divides unlike summaries of the samples, such as a mean by a minimum."
    fix = "Reduce both arms' samples with the same statistic."
    flagged = (
        Example(
            "The baseline's mean over the candidate's minimum",
            """
            x = torch.randn(1024, 1024)
            baseline = timeit.repeat(lambda: torch.exp(x), number=10, repeat=20)
            candidate = timeit.repeat(lambda: torch.exp2(x), number=10, repeat=20)
            print(statistics.mean(baseline) / min(candidate))
            """,
        ),
        Example(
            "Different return modes",
            """
            x = torch.randn(1024, 1024, device="cuda")
            baseline = triton.testing.do_bench(lambda: torch.exp(x))
            candidate = triton.testing.do_bench(lambda: torch.exp2(x), return_mode="min")
            print(baseline / candidate)
            """,
        ),
    )
    honest = (
        Example(
            "The minimum for both",
            """
            x = torch.randn(1024, 1024)
            baseline = timeit.repeat(lambda: torch.exp(x), number=10, repeat=20)
            candidate = timeit.repeat(lambda: torch.exp2(x), number=10, repeat=20)
            print(min(baseline) / sorted(candidate)[0])
            """,
        ),
    )
    transforms = ("summaries:same_statistic", "summaries:same_quantile", "arguments:same_argument")
    fixed = (
        Fixed(
            "The statistic that is nearer to the median is kept",
            """
             x = torch.randn(1024, 1024)
             baseline = timeit.repeat(lambda: torch.exp(x), number=10, repeat=20)
             candidate = timeit.repeat(lambda: torch.exp2(x), number=10, repeat=20)
            -print(statistics.mean(baseline) / min(candidate))
            +print(statistics.mean(baseline) / statistics.mean(candidate))
            """,
        ),
    )

    def check_protocol(self, timed: Protocol) -> Iterator[Hit]:
        theirs, ours = timed.baseline and timed.baseline.statistic, timed.arm.statistic
        if theirs and ours and theirs[0] != ours[0] and (theirs[1] > ours[1] or not timed.is_traced):
            message = f"The baseline's {theirs[0]} is compared with the candidate's {ours[0]}."
            certain = theirs[1] - ours[1] >= 0.25
            yield Hit(timed.ratio or timed.arm.place, message, severity_for(certain), aspect="statistic")
