from collections.abc import Iterator

from kaudit.auditor.model.findings import Category, Severity
from kaudit.auditor.source.benchmark import BenchmarkFacts
from kaudit.auditor.source.timing.regions import Clock
from kaudit.rules.base import Example, Hit, Rule
from kaudit.rules.options import ScanOptions


class MismatchedTimers(Rule):
    """A host clock counts Python, launch and synchronisation; events and the helpers built on them count little of
    that. The difference is tens of microseconds a call, and it all goes to one arm.
    """

    id = "mismatched-timers"
    category = Category.BIAS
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

    def check_benchmark(self, script: BenchmarkFacts, options: ScanOptions) -> Iterator[Hit]:
        on_host = (Clock.HOST, Clock.TIMEIT, Clock.TORCH_TIMER)
        for pair in script.ratios:
            clocks = [arm.clock for arm in pair.arms]
            if Clock.UNSEEN not in clocks and (clocks[0] in on_host) != (clocks[1] in on_host) and pair.baseline.on_gpu:
                message = f"The baseline is timed with {clocks[0]}, the candidate with {clocks[1]}."
                yield Hit(pair.candidate.place, message, related=((pair.baseline.place, "the baseline"),))
