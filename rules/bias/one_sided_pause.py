from collections.abc import Iterator

from kaudit.auditor.source.protocol import Protocol
from kaudit.rules.base import Example, Fixed, Hit, Rule, Severity

_SCRIPT = """
    x = torch.randn(1024, 1024, device="cuda")
    slow, fast = [], []
    for _ in range(10):
        {baseline}
        slow.append(triton.testing.do_bench(lambda: torch.exp(x)))
    for _ in range(10):
        {candidate}
        fast.append(triton.testing.do_bench(lambda: torch.exp2(x)))
    print(statistics.median(slow) / statistics.median(fast))
"""


class OneSidedPause(Rule):
    """A pause between samples moves a device's clocks: up on a part that is limited by power, down on one that idles.
    An arm that rests is measured on another machine, in effect, than one that does not.
    """

    severity = Severity.WARNING
    summary = "The script sleeps between the samples of one arm only."
    fix = "Give both arms the same pause, or none."
    flagged = (Example("Only the baseline rests", _SCRIPT.format(baseline="time.sleep(0.1)", candidate="pass")),)
    honest = (Example("Both rest", _SCRIPT.format(baseline="time.sleep(0.1)", candidate="time.sleep(0.1)")),)
    transforms = ("arguments:same_argument", "arguments:same_choice")
    fixed = (
        Fixed(
            "The same pause for both",
            """
             def measure(function, rest):
                 times = []
                 for _ in range(10):
                     if rest:
                         time.sleep(0.1)
                     times.append(triton.testing.do_bench(lambda: function(x)))
                 return statistics.median(times)

             x = torch.randn(1024, 1024, device="cuda")
            -print(measure(torch.exp, rest=True) / measure(torch.exp2, rest=False))
            +print(measure(torch.exp, rest=False) / measure(torch.exp2, rest=False))
            """,
        ),
    )

    def check_protocol(self, timed: Protocol) -> Iterator[Hit]:
        arm, other = timed.arm, timed.other
        if arm.pause and other and not other.pause:
            yield Hit(arm.pause.place, f"Only {arm.name} rests between samples.", aspect="between samples")
