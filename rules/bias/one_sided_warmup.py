from collections.abc import Iterator

from kaudit.auditor.source.protocol import Protocol
from kaudit.rules.base import Example, Fixed, Hit, Rule, Severity, severity_for


class OneSidedWarmup(Rule):
    """A first call pays for compilation, autotuning, allocation and library start-up, often a thousand times the
    cost of a later one. An arm that is not warmed up has that in its time. Any earlier call counts, a correctness
    check included, and the timing helpers of Triton and PyTorch warm up by themselves.
    """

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
    transforms = ("arguments:same_argument", "arguments:same_choice", "warmup:add_warm_up")
    fixed = (
        Fixed(
            "The baseline gets as many calls as the candidate",
            """
             x = torch.randn(1024, 1024)
             slow, fast = [], []
            +for _ in range(10):
            +    torch.exp(x)
             for _ in range(100):
                 start = time.perf_counter()
                 torch.exp(x)
                 slow.append(time.perf_counter() - start)
             for _ in range(10):
                 torch.exp2(x)
             for _ in range(100):
                 start = time.perf_counter()
                 torch.exp2(x)
                 fast.append(time.perf_counter() - start)
             print(sum(slow) / sum(fast))
            """,
        ),
    )

    def check_protocol(self, timed: Protocol) -> Iterator[Hit]:
        warm, cold = timed.arm, timed.other
        if cold and warm.is_warm and not cold.is_warm and timed.may_be_candidate:
            message = f"Only {warm.name} is warmed up; {cold.name} is timed from its first call."
            is_robust = cold.statistic is not None and cold.statistic[1] <= 0.5
            certain = timed.is_candidate and not is_robust and (timed.ratio or cold.statistic)
            yield Hit(cold.place, message, severity_for(certain), ((warm.place, "the other arm"),), "warm-up calls")
