from collections.abc import Iterator

from kaudit.auditor.model.findings import Category, Severity
from kaudit.auditor.source.benchmark import BenchmarkFacts
from kaudit.auditor.source.flow.events import Event
from kaudit.auditor.source.timing.regions import Clock
from kaudit.rules.base import Example, Hit, Rule
from kaudit.rules.options import ScanOptions


class SingleSample(Rule):
    """Two timings of the same code differ by several percent, and now and then by far more. One call of each arm
    cannot tell a gain from that.
    """

    id = "single-sample"
    category = Category.BIAS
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

    def check_benchmark(self, script: BenchmarkFacts, options: ScanOptions) -> Iterator[Hit]:
        for pair in script.ratios:
            for arm in pair.arms:
                own_loops = [loop for loop in arm.start.loops if pair.ratio and loop not in pair.ratio.loops]
                once = arm.is_manual or (arm.clock is Clock.TIMEIT and arm.start.op == "timeit")
                if (
                    pair.ratio
                    and once
                    and arm.calls == 1
                    and all(loop.count == 1 for loop in own_loops)
                    and not _pooled(pair.ratio, script)
                ):
                    yield Hit(arm.place, f"The ratio rests on one call of {pair.name(arm)}.")
                    break


def _pooled(ratio: Event, script: BenchmarkFacts) -> bool:
    """The ratio is itself one sample of many."""
    return bool(ratio.loops) and any(event.op == "append" and ratio.result in event.args for event in script.events)
