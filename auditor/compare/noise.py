"""When a timing says more of the machine than of the kernel."""

from collections.abc import Sequence

from kaudit.auditor.model import Conclusion, Interval, Timing

MOST_NOISE = 0.10
_WIDEST_SPAN = 4.0


def noise_in(timings: Sequence[Timing]) -> str | None:
    """Why these timings cannot be trusted. Only the baseline's runs and the device's own word count."""
    for timing in (each for each in timings if each.noise is not None):
        samples = [each for each in timing.samples if each.excluded is None]
        if 2 * sum(each.telemetry.disturbance is not None for each in samples) > len(samples):
            return "Most samples were throttled or contended. Run again on an idle machine."
        if timing.noise and timing.noise > MOST_NOISE:
            return f"The baseline differs from itself by up to {timing.noise:.0%}. Run again on an idle machine."
    return None


def says_nothing(measured: Interval, conclusion: Conclusion) -> bool:
    return conclusion is Conclusion.INCONCLUSIVE and not measured.bound and measured.high > _WIDEST_SPAN * measured.low
