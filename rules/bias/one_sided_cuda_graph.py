from collections.abc import Iterator

from kaudit.auditor.model.findings import Category, Severity
from kaudit.auditor.source.benchmark import BenchmarkFacts
from kaudit.auditor.source.flow.events import WORK
from kaudit.auditor.source.timing.regions import Region
from kaudit.rules.base import Example, Hit, Rule
from kaudit.rules.options import ScanOptions
from kaudit.rules.wording import severity_for


class OneSidedCudaGraph(Rule):
    """A graph replay pays no Python or launch cost. For short kernels that alone changes the figure two or three
    times, whichever kernel is faster.
    """

    id = "one-sided-cuda-graph"
    category = Category.BIAS
    severity = Severity.ERROR
    summary = "One arm is replayed from a CUDA graph and the other is launched call by call."
    fix = "Capture both arms in graphs, or neither."
    flagged = (
        Example(
            "Two helpers that look alike",
            """
            x = torch.randn(256, 256, device="cuda")
            baseline = triton.testing.do_bench(lambda: torch.exp(x))
            candidate = triton.testing.do_bench_cudagraph(lambda: torch.exp2(x))
            print(baseline / candidate)
            """,
        ),
    )
    honest = (
        Example(
            "Both in graphs",
            """
            x = torch.randn(256, 256, device="cuda")
            baseline = triton.testing.do_bench_cudagraph(lambda: torch.exp(x))
            candidate = triton.testing.do_bench_cudagraph(lambda: torch.exp2(x))
            print(baseline / candidate)
            """,
        ),
    )

    def check_benchmark(self, script: BenchmarkFacts, options: ScanOptions) -> Iterator[Hit]:
        for pair in script.pairs:
            for graphed, eager in pair.both_ways:
                if graphed.uses_graph and not eager.uses_graph and not _may_use_graph(eager):
                    message = f"Only {pair.name(graphed)} is replayed from a CUDA graph, and pays for no launches."
                    certain = pair.ratio and graphed is pair.candidate and not _is_same_code(graphed, eager, script)
                    yield Hit(graphed.place, message, severity_for(certain), ((eager.place, "the other arm"),))


def _may_use_graph(region: Region) -> bool:
    return any("graph" in name and value.constant is not False for name, value in region.start.kwargs.items())


def _is_same_code(graphed: Region, eager: Region, script: BenchmarkFacts) -> bool:
    """The graph holds the other arm's own work, so the comparison is openly about launch cost."""
    captured = {event.name for event in script.events if event.action in WORK and event.captured}
    return graphed.is_manual and captured == {event.name for event in eager.work}
