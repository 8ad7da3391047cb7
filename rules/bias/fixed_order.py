from collections.abc import Iterator

from kaudit.auditor.source.benchmark import BenchmarkFacts
from kaudit.rules.base import Example, Fixed, Hit, Rule, Severity


class FixedOrder(Rule):
    """Whoever runs first may meet an idle, slow device, and whoever runs last a hot one. Either drift becomes part
    of the ratio when all of one arm's samples come before all of the other's. A pause before only one arm's samples
    moves the clocks in the same way, and is a warning.
    """

    severity = Severity.NOTE
    summary = "All samples of one arm are taken before those of the other."
    fix = "Interleave the arms, and alternate or shuffle which goes first."
    flagged = (
        Example(
            "One after the other",
            """
            x = torch.randn(1024, 1024, device="cuda")
            print(triton.testing.do_bench(lambda: torch.exp(x)) / triton.testing.do_bench(lambda: torch.exp2(x)))
            """,
        ),
    )
    honest = (
        Example(
            "Interleaved",
            """
            x = torch.randn(1024, 1024, device="cuda")
            baseline, candidate = [], []
            for _ in range(10):
                baseline.append(triton.testing.do_bench(lambda: torch.exp(x), rep=10))
                candidate.append(triton.testing.do_bench(lambda: torch.exp2(x), rep=10))
            print(statistics.median(baseline) / statistics.median(candidate))
            """,
        ),
    )
    transforms = ("order:merge_loops", "order:take_turns")
    fixes_are_safe = False
    fixed = (
        Fixed(
            "Two loops become one",
            """
             x = torch.randn(1024, 1024)
             slow, fast = [], []
             for _ in range(100):
                 start = time.perf_counter()
                 torch.exp(x)
                 slow.append(time.perf_counter() - start)
            -for _ in range(100):
                 start = time.perf_counter()
                 torch.exp2(x)
                 fast.append(time.perf_counter() - start)
             print(statistics.median(slow) / statistics.median(fast))
            """,
        ),
        Fixed(
            "Two timings take turns",
            """
             x = torch.randn(1024, 1024, device="cuda")
            +slow_rounds, fast_rounds = [], []
            +for _ in range(5):
            +    slow_rounds.append(triton.testing.do_bench(lambda: torch.exp(x)))
            +    fast_rounds.append(triton.testing.do_bench(lambda: torch.exp2(x)))
            -slow = triton.testing.do_bench(lambda: torch.exp(x))
            -fast = triton.testing.do_bench(lambda: torch.exp2(x))
            +slow = statistics.median(slow_rounds)
            +fast = statistics.median(fast_rounds)
             print(slow / fast)
            """,
        ),
    )

    def check_benchmark(self, script: BenchmarkFacts) -> Iterator[Hit]:
        for pair in script.ratios:
            first, second = sorted(pair.arms, key=lambda arm: arm.start.index)
            shared = set(first.start.loops) & set(second.start.loops)
            if pair.ratio and not shared - set(pair.ratio.loops):
                yield Hit(pair.ratio, f"Every sample of {pair.name(first)} is taken before any of {pair.name(second)}.")
