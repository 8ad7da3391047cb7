from collections.abc import Iterator

from kaudit.auditor.source.protocol import Protocol
from kaudit.rules.base import Example, Hit, Rule, Severity

_LEAST_ON_A_GPU, _LEAST_ON_A_CPU = 64 << 10, 16 << 10


class OverheadDominatedTiming(Rule):
    """A GPU kernel on a few kilobytes ends in less time than its launch takes. The ratio then compares two Python
    wrappers, which matters only where end-to-end latency is the claim.
    """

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

    def check_protocol(self, timed: Protocol) -> Iterator[Hit]:
        arm, least = timed.arm, _LEAST_ON_A_GPU if timed.arm.on_gpu else _LEAST_ON_A_CPU
        is_tiny = arm.input_bytes and arm.input_bytes < least and not (arm.graph or arm.has_weights)
        if is_tiny and timed.is_candidate and timed.is_comparison:
            yield Hit(arm.call, f"The inputs take {arm.input_bytes:,} bytes, so the time is mostly the cost of a call.")
