from collections.abc import Iterator

from kaudit.auditor.model.findings import Category, Severity
from kaudit.auditor.source.benchmark import BenchmarkFacts
from kaudit.rules.base import Example, Hit, Rule
from kaudit.rules.options import ScanOptions

SMALLEST_MEASURABLE = 64 * 2**10


class OverheadDominatedTiming(Rule):
    """A GPU kernel on a few kilobytes ends in less time than its launch takes. The ratio then compares two Python
    wrappers, which matters only where end-to-end latency is the claim.
    """

    id = "overhead-dominated-timing"
    category = Category.BIAS
    severity = Severity.NOTE
    summary = "The timed inputs are so small that launch overhead dominates."
    fix = "Time larger inputs too, or replay both arms from CUDA graphs."
    flagged = (
        Example(
            "A thousand elements",
            """
            x = torch.randn(1000, device="cuda")
            print(triton.testing.do_bench(lambda: torch.erf(x)) / triton.testing.do_bench(lambda: torch.tanh(x)))
            """,
        ),
    )
    honest = (
        Example(
            "The same from graphs",
            """
            x = torch.randn(1000, device="cuda")
            baseline = triton.testing.do_bench_cudagraph(lambda: torch.erf(x))
            print(baseline / triton.testing.do_bench_cudagraph(lambda: x.tanh()))
            """,
        ),
    )

    def check_benchmark(self, script: BenchmarkFacts, options: ScanOptions) -> Iterator[Hit]:
        for pair in script.ratios:
            size = pair.candidate.footprint
            if size and size < SMALLEST_MEASURABLE and pair.candidate.on_gpu and not pair.candidate.uses_graph:
                yield Hit(
                    pair.candidate.place, f"The inputs take {size:,} bytes, so the time is mostly launch overhead."
                )
