from collections.abc import Iterator

from kaudit.auditor.model.findings import Category, Severity
from kaudit.auditor.source.benchmark import BenchmarkFacts
from kaudit.auditor.source.timing.regions import Clock, Region
from kaudit.rules.base import Example, Hit, Rule
from kaudit.rules.options import ScanOptions
from kaudit.rules.wording import severity_for


class OneSidedWarmup(Rule):
    """A first call pays for compilation, autotuning, allocation and library start-up, often a thousand times the
    cost of a later one. An arm that is not warmed up has that in its time. Any earlier call counts, a correctness
    check included, and the timing helpers of Triton and PyTorch warm up by themselves.
    """

    id = "one-sided-warmup"
    category = Category.BIAS
    severity = Severity.ERROR
    summary = "One arm is warmed up before it is timed and the other is not."
    fix = "Give both arms the same warm-up, on the shapes that are timed."
    flagged = (
        Example(
            "Only the candidate is warmed up",
            """
            def measure(function, warm_ups):
                for _ in range(warm_ups):
                    function(x)
                start = time.perf_counter()
                for _ in range(20):
                    function(x)
                return time.perf_counter() - start

            x = torch.randn(1024, 1024)
            print(measure(torch.exp, 0) / measure(torch.exp2, 10))
            """,
        ),
    )
    honest = (
        Example(
            "The correctness check has run both",
            """
            def measure(function):
                start = time.perf_counter()
                for _ in range(20):
                    function(x)
                return time.perf_counter() - start

            x = torch.randn(1024, 1024)
            torch.testing.assert_close(torch.exp(x), torch.exp2(x * 1.442695))
            print(measure(torch.exp) / measure(torch.exp2))
            """,
        ),
        Example(
            "The timed function tunes itself with a clock of its own",
            """
            def tuned(x):
                start = time.perf_counter()
                torch.exp2(x).sum().item()
                return torch.exp(x) if time.perf_counter() - start > 1e-3 else torch.exp2(x)

            x = torch.randn(1024, 1024, device="cuda")
            tuned(x)
            print(triton.testing.do_bench(lambda: torch.tanh(x)), triton.testing.do_bench(functools.partial(tuned, x)))
            """,
        ),
    )

    def check_benchmark(self, script: BenchmarkFacts, options: ScanOptions) -> Iterator[Hit]:
        for pair in script.pairs:
            for cold, warm in pair.both_ways:
                if not _is_warm(cold, script) and _is_warm(warm, script):
                    robust = pair.figures and pair.figures[0].statistic in ("median", "minimum")
                    message = f"Only {pair.name(warm)} is warmed up; {pair.name(cold)} is timed from its first call."
                    certain = pair.ratio and cold is pair.baseline and not robust
                    yield Hit(cold.place, message, severity_for(certain), ((warm.place, "the other arm"),))


def _is_warm(region: Region, script: BenchmarkFacts) -> bool:
    return (
        region.clock not in (Clock.HOST, Clock.EVENTS, Clock.TIMEIT) or region.uses_graph or script.ran_before(region)
    )
