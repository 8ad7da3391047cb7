from collections.abc import Iterator

from kaudit.auditor.source.protocol import Protocol
from kaudit.rules.base import Example, Hit, Rule, Severity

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

    def check_protocol(self, timed: Protocol) -> Iterator[Hit]:
        arm, other = timed.arm, timed.other
        if arm.pause and other and not other.pause:
            yield Hit(arm.pause.place, f"Only {arm.name} rests between samples.", aspect="between samples")
