from collections.abc import Iterator

from kaudit.auditor.source.protocol import Protocol
from kaudit.rules.base import Example, Fixed, Hit, Rule, Severity, severity_for
from kaudit.rules.wording import sentence


class FlushThenRewarm(Rule):
    """Whatever touches the inputs last decides whether they are in cache. Making, copying or reading them after the
    flush loads them straight back.
    """

    severity = Severity.WARNING
    summary = "The inputs are touched between the flush and the start of the clock."
    fix = "Prepare the inputs first and flush last."
    flagged = (
        Example(
            "Fresh values after the flush",
            """
            x, scratch = torch.empty(1024, 1024), torch.empty(64 << 20)
            for _ in range(100):
                scratch.zero_()
                x.normal_()
                start = time.perf_counter()
                torch.softmax(x, -1)
                print(time.perf_counter() - start)
            """,
        ),
        Example(
            "Inputs made inside the callable of a helper that flushes",
            """
            def step():
                x = torch.randn(1024, 1024, device="cuda")
                return torch.softmax(x, -1)

            print(triton.testing.do_bench(step))
            """,
        ),
    )
    honest = (
        Example(
            "Fresh values before the flush",
            """
            x, scratch = torch.empty(1024, 1024), torch.empty(64 << 20)
            for _ in range(100):
                x.normal_()
                scratch.zero_()
                start = time.perf_counter()
                torch.softmax(x, -1)
                print(time.perf_counter() - start)
            """,
        ),
    )
    transforms = ("flushes:flush_last",)
    fixed = (
        Fixed(
            "The flush comes last",
            """
             x, scratch = torch.empty(1024, 1024), torch.empty(64 << 20)
             for _ in range(100):
            -    scratch.zero_()
                 x.normal_()
            +    scratch.zero_()
                 start = time.perf_counter()
                 torch.softmax(x, -1)
                 print(time.perf_counter() - start)
            """,
        ),
    )

    def check_protocol(self, timed: Protocol) -> Iterator[Hit]:
        arm, other = timed.arm, timed.other
        if arm.rewarm and timed.may_be_candidate and timed.fits_cache:
            one_sided = bool(timed.is_comparison and other and (other.flush or other.evicted) and not other.rewarm)
            message = f"{sentence(arm.rewarm.what)} brings an input of {arm.name} back into the cache after the flush."
            yield Hit(arm.rewarm.place, message, severity_for(one_sided), aspect="cache" * one_sided)
