from collections.abc import Iterator

from kaudit.auditor.source.benchmark import BenchmarkFacts
from kaudit.auditor.source.flow.events import Action
from kaudit.auditor.source.flow.values import Kind, Origin, ancestors, origin_of
from kaudit.rules.base import Example, Hit, Rule, Severity


class OvercountedWork(Rule):
    """Causal attention does half the products of full attention. A rate that counts all of them reads twice as high
    as the device ran. It is harmless where the convention is stated and used for every arm.
    """

    severity = Severity.NOTE
    summary = "A throughput ignores that the timed call is causal."
    fix = "Halve the count of operations when the call is causal, or state the convention."
    flagged = (
        Example(
            "The flag reaches the call and not the formula",
            """
            def measure(length, causal):
                q = torch.randn(1, 8, length, 64, device="cuda")
                ms = triton.testing.do_bench(lambda: F.scaled_dot_product_attention(q, q, q, is_causal=causal))
                return 4 * 8 * length * length * 64 / ms
            """,
        ),
    )
    honest = (
        Example(
            "The flag reaches both",
            """
            def measure(length, causal):
                q = torch.randn(1, 8, length, 64, device="cuda")
                ms = triton.testing.do_bench(lambda: F.scaled_dot_product_attention(q, q, q, is_causal=causal))
                return 4 * 8 * length * length * 64 * (0.5 if causal else 1) / ms
            """,
        ),
    )

    def check_benchmark(self, script: BenchmarkFacts) -> Iterator[Hit]:
        conditions = (event.args[0] for event in script.events if event.action is Action.BRANCH)
        tested = {value for condition in conditions for value in ancestors(condition, limit=6)}
        for event in script.arithmetic:
            if event.op != "truediv" or origin_of(event.args[0]) & Origin.TIME or event.args[0].name != "operator.mul":
                continue
            calls = (work for figure in script.figures(event.args[1]) for work in figure.region.work)
            flags = [value for work in calls for name, value in work.kwargs.items() if name in ("causal", "is_causal")]
            counted = set(ancestors(event.args[0], limit=100))
            if any(flag.kind != Kind.CONSTANT and flag not in tested and flag not in counted for flag in flags):
                yield Hit(event, "The call may be causal, and the count of operations is the same either way.")
