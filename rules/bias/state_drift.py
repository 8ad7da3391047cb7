from collections.abc import Iterator

from kaudit.auditor.source.protocol import Protocol
from kaudit.rules.base import Example, Fixed, Hit, Rule, Severity
from kaudit.rules.wording import sentence


class StateDrift(Rule):
    """An op that updates its input in place sees other values in each repeat. They may overflow, collapse to zero
    or become sorted, and the time changes with them.
    """

    severity = Severity.WARNING
    summary = "The timed call changes its own input, and nothing restores it between repeats."
    fix = "Restore the input outside the timer, or write to a separate output."
    flagged = (
        Example(
            "The input is squared a hundred times",
            """
            x = torch.rand(4096, 4096, device="cuda")
            print(triton.testing.do_bench(lambda: x.mul_(x)))
            """,
        ),
    )
    honest = (
        Example(
            "Restored before each sample",
            """
            original = torch.rand(4096, 4096)
            x = original.clone()
            for _ in range(100):
                x.copy_(original)
                start = time.perf_counter()
                x.mul_(x)
                print(time.perf_counter() - start)
            """,
        ),
    )
    transforms = ("inputs:restore_input",)
    fixes_are_safe = False
    fixed = (
        Fixed(
            "The input is restored before each sample",
            """
             x = torch.randn(1024, 1024)
            +x_as_drawn = x.clone()
             for _ in range(100):
            +    x.copy_(x_as_drawn)
                 start = time.perf_counter()
                 x.mul_(x)
                 print(time.perf_counter() - start)
            """,
        ),
    )

    def check_protocol(self, timed: Protocol) -> Iterator[Hit]:
        for step in timed.arm.drift:
            message = f"{sentence(step.what)} changes an input, so each repeat runs on other values."
            yield Hit(step.place, message, aspect="input values")
