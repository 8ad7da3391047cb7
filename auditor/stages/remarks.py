"""What qualifies a speedup, in sentences."""

from collections.abc import Iterator, Sequence

from kaudit.auditor.harness import statistics
from kaudit.auditor.model import CacheState, Conclusion, Interval, Timing

_NOTABLE_OVERHEAD = 0.1
_NOTABLE_DRIFT = 0.2


def headline(timings: Sequence[Timing], cache: CacheState) -> list[Timing]:
    return [each for each in timings if (each.cache, each.against, each.launch) == (cache, "baseline", "eager")]


def overall(timings: Sequence[Timing], cache: CacheState, shapes: int) -> Interval | None:
    """None unless every shape was timed, since leaving one out could flatter the kernel."""
    chosen = headline(timings, cache)
    return statistics.speedup([each.samples for each in chosen]) if len(chosen) == shapes else None


def remarks_on(timings: Sequence[Timing], conclusion: Conclusion) -> Iterator[str]:
    cold = {each.shape: each for each in headline(timings, "cold")}

    def at(timing: Timing) -> str:
        return f" at {timing.shape}" if len(cold) > 1 else ""

    for hot in headline(timings, "hot"):
        usual = cold[hot.shape]
        if hot.conclusion is Conclusion.FASTER is not usual.conclusion and hot.speedup.low > usual.speedup.high:
            yield f"The gain{at(hot)} exists only with a hot cache: {_x(hot)} hot, {_x(usual)} cold."
    winning = [each for each in cold.values() if each.conclusion is Conclusion.FASTER]
    if winning and len(winning) < len(cold):
        others = "; ".join(f"{_x(each)} at {each.shape}" for each in cold.values() if each not in winning)
        yield f"It is faster only at {'; '.join(each.shape for each in winning)}. Elsewhere: {others}."
    for side in timings:
        if side.against != "baseline":
            yield f"Against the {side.against} baseline{at(side)}: {_x(side)}."
        elif side.launch == "graph":
            eager = cold[side.shape]
            saved, kept = (each.baseline_seconds - each.candidate_seconds for each in (eager, side))
            share = (
                f" {min(max(1 - kept / saved, 0), 1):.0%} of the time saved is launch overhead." if saved > 0 else ""
            )
            yield f"Under a CUDA graph on both arms{at(side)}: {_x(side)}.{share if eager in winning else ''}"
    for each in cold.values():
        if each.overhead_share > _NOTABLE_OVERHEAD:
            share = f"{each.overhead_share:.0%} of the faster arm's time{at(each)}"
            yield f"The harness's own cost is {share}. It is not subtracted, and pulls the ratio toward 1."
        if abs(each.drift) > _NOTABLE_DRIFT:
            yield f"The baseline's time{at(each)} drifted by {each.drift:+.0%}; the arms are paired against that."
    samples = [sample for each in cold.values() for sample in statistics.counted(each.samples)]
    disturbed = sum(bool(each.telemetry.other_processes or each.telemetry.throttle_reasons) for each in samples)
    if 2 * disturbed > len(samples):
        cause = f"{disturbed} of {len(samples)} samples were throttled or contended"
        yield f"{cause}, which can slow one arm more than the other. Run again on an idle machine."
    elif conclusion is Conclusion.INCONCLUSIVE:
        yield "Noise won. Run again on an idle machine, without --quick, or with larger shapes."


def _x(timing: Timing) -> str:
    return f"{timing.speedup.estimate:.2f}x"
