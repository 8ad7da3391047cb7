from collections.abc import Iterator

from kaudit.auditor.source.protocol import Protocol
from kaudit.rules.base import Example, Fixed, Hit, Rule, Severity, severity_for
from kaudit.rules.wording import sentence


class OneSidedCacheFlush(Rule):
    """An arm that is timed with its inputs in cache gains up to several times over one that is timed cold. It is
    easy to do by accident: `do_bench` flushes, while `do_bench_cudagraph`, `timeit` and a plain loop do not.
    """

    severity = Severity.ERROR
    summary = "One arm is timed after a cache flush and the other is not."
    fix = "Time both arms with the same helper and the same flush."
    flagged = (
        Example(
            "Only the baseline is flushed",
            """
            def measure(function, cold):
                if cold:
                    scratch.zero_()
                start = time.perf_counter()
                function(x)
                return time.perf_counter() - start

            x, scratch = torch.randn(1024, 1024), torch.empty(64 << 20)
            print(measure(torch.exp, cold=True) / measure(torch.exp2, cold=False))
            """,
        ),
    )
    honest = (
        Example(
            "The same op warm and cold, as a study of the cache",
            """
            def measure(cold):
                if cold:
                    scratch.zero_()
                start = time.perf_counter()
                torch.exp(x)
                return time.perf_counter() - start

            x, scratch = torch.randn(1024, 1024), torch.empty(64 << 20)
            print(measure(cold=True) / measure(cold=False))
            """,
        ),
        Example(
            "A layer is benchmarked, and then trained under a clock",
            """
            model, x = torch.nn.Linear(1024, 1024).cuda(), torch.randn(64, 1024, device="cuda")
            print(triton.testing.do_bench(lambda: model(x)))
            optimiser = torch.optim.SGD(model.parameters())
            start = time.perf_counter()
            for _ in range(1000):
                loss = model(x).sum()
                loss.backward()
                optimiser.step()
                print(loss.item())
            print(time.perf_counter() - start)
            """,
        ),
    )
    transforms = ("arguments:same_argument", "arguments:same_choice", "flushes:flush_both", "arguments:same_helper")
    fixed = (
        Fixed(
            "The other arm's flush is copied",
            """
             x, scratch = torch.randn(1024, 1024), torch.empty(64 << 20)
             slow, fast = [], []
             for _ in range(100):
                 scratch.zero_()
                 start = time.perf_counter()
                 torch.exp(x)
                 slow.append(time.perf_counter() - start)
             for _ in range(100):
            +    scratch.zero_()
                 start = time.perf_counter()
                 torch.exp2(x)
                 fast.append(time.perf_counter() - start)
             print(statistics.median(slow) / statistics.median(fast))
            """,
        ),
    )

    def check_protocol(self, timed: Protocol) -> Iterator[Hit]:
        arm, other = timed.arm, timed.other
        if other and timed.is_hotter and not (arm.evicted or arm.flush):
            message = f"{sentence(arm.name)} is timed with no flush; {other.name} is timed cold."
            related = ((other.flush.place if other.flush else other.start, "the other arm's flush"),)
            yield Hit(arm.place, message, severity_for(timed.is_comparison and timed.fits_cache), related, "cache")
