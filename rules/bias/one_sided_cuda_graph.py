from collections.abc import Iterator

from kaudit.auditor.source.protocol import Protocol
from kaudit.rules.base import Example, Fixed, Hit, Rule, Severity, severity_for


class OneSidedCudaGraph(Rule):
    """A graph replay pays no Python or launch cost. For short kernels that alone changes the figure two or three
    times, whichever kernel is faster.
    """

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
    transforms = ("arguments:same_argument", "arguments:same_helper", "arguments:unwrap")
    fixed = (
        Fixed(
            "One helper for both",
            """
             x = torch.randn(1024, 1024, device="cuda")
             baseline = triton.testing.do_bench(lambda: torch.exp(x))
            -candidate = triton.testing.do_bench_cudagraph(lambda: torch.exp2(x))
            +candidate = triton.testing.do_bench(lambda: torch.exp2(x))
             print(baseline / candidate)
            """,
        ),
    )

    def check_protocol(self, timed: Protocol) -> Iterator[Hit]:
        arm, other = timed.arm, timed.other
        if arm.graph and other and other.is_eager and timed.may_be_candidate:
            message = f"Only {arm.name} is replayed from a CUDA graph, and pays for no launches."
            certain = timed.is_comparison and timed.is_candidate and arm.graph.certain
            yield Hit(arm.graph.place, message, severity_for(certain), ((other.place, "the other arm"),), "launch")
