"""When a timing says more of the machine than of the kernel."""

from collections.abc import Sequence

from kaudit.auditor.judge.statistics import half_width
from kaudit.auditor.model import Conclusion, Interval, Timing

MOST_NOISE = 0.10
_LOOSE = 0.07
_WIDEST = 1.0
"""The ends of such an interval are four times apart."""


def noise_in(timings: Sequence[Timing]) -> str | None:
    """Why these timings cannot be trusted. The device or the baseline's own runs must show the cause."""
    for timing in (each for each in timings if each.noise is not None):
        samples = [each for each in timing.samples if each.excluded is None]
        if 2 * sum(each.telemetry.disturbance is not None for each in samples) > len(samples):
            return "Most samples were throttled or contended. Run again on an idle machine."
        # A slow spell that both arms share leaves their ratio alone.
        if timing.noise and timing.noise > MOST_NOISE and half_width(timing.speedup) > _LOOSE:
            return f"The baseline differs from itself by up to {timing.noise:.0%}. Run again on an idle machine."
    return None


def says_nothing(measured: Interval, conclusion: Conclusion) -> bool:
    return conclusion is Conclusion.INCONCLUSIVE and not measured.bound and half_width(measured) > _WIDEST
