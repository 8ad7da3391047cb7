from collections.abc import Iterator

from kaudit.auditor.source.benchmark import BenchmarkFacts
from kaudit.auditor.source.flow.values import Kind, leaves
from kaudit.rules.base import Example, Hit, Rule, Severity


class FragileAggregate(Rule):
    """The arithmetic mean of ratios is ruled by the largest: 10x on one shape and 0.1x on another average to 5x.
    The maximum is the luckiest case, noise included.
    """

    severity = Severity.NOTE
    summary = "The headline is the arithmetic mean or the maximum of several speedups."
    fix = "Report every case, and summarise with the geometric mean."
    flagged = (
        Example(
            "A plain mean",
            """
            speedups = []
            for size in (256, 1024, 4096):
                x = torch.randn(size, size, device="cuda")
                speedups.append(triton.testing.do_bench(lambda: x.erf()) / triton.testing.do_bench(lambda: x.tanh()))
            print(statistics.mean(speedups))
            """,
        ),
    )
    honest = (
        Example(
            "A geometric mean",
            """
            speedups = []
            for size in (256, 1024, 4096):
                x = torch.randn(size, size, device="cuda")
                speedups.append(triton.testing.do_bench(lambda: x.erf()) / triton.testing.do_bench(lambda: x.tanh()))
            print(statistics.geometric_mean(speedups))
            """,
        ),
    )

    def check_benchmark(self, script: BenchmarkFacts) -> Iterator[Hit]:
        ratios = {pair.ratio.result for pair in script.ratios if pair.ratio}
        for event in script.events if ratios else ():
            is_summary = event.op in ("mean", "fmean", "average", "sum", "max") and len(event.args) == 1
            summarised = leaves(event.args[0]) if is_summary and event.args[0].kind == Kind.SEQUENCE else ()
            if any(value.root in ratios for value in summarised):
                yield Hit(event, f"Speedups of several cases are summarised with `{event.op}`.")
