"""What qualifies a speedup, in sentences."""

from collections.abc import Iterator, Sequence

from kaudit.auditor.judge import statistics
from kaudit.auditor.judge.timing import headline
from kaudit.auditor.model import Conclusion, PeakMemory, Timing

_NOTABLE_OVERHEAD = 0.2
_NOTABLE_DRIFT = 0.2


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
        cost = f"The harness's own cost is {each.overhead_share:.0%} of the faster arm's runs{at(each)}"
        if any(sample.through_host for sample in each.samples):
            yield f"{cost}: the tensors had to travel through main memory, so the figure is only a lower bound."
        elif each.overhead_share > statistics.MOST_SUBTRACTED:
            yield f"{cost}, too much to subtract, so that arm may be faster than it reads. Use larger shapes."
        elif each.overhead_share > _NOTABLE_OVERHEAD:
            yield f"{cost}. It is subtracted, and the interval allows for an error in that."
        if abs(each.drift) > _NOTABLE_DRIFT:
            yield f"The baseline's time{at(each)} drifted by {each.drift:+.0%}; the arms are paired against that."
    samples = [sample for each in cold.values() for sample in statistics.counted(each.samples)]
    disturbed = sum(each.telemetry.disturbance is not None for each in samples)
    if 2 * disturbed > len(samples):
        cause = f"{disturbed} of {len(samples)} samples were throttled or contended"
        yield f"{cause}, which can slow one arm more than the other. Run again on an idle machine."
    elif conclusion is Conclusion.INCONCLUSIVE and not any(each.speedup.bound for each in cold.values()):
        yield "Noise won. Run again on an idle machine, without --quick, or with larger shapes."


def memory_remark(memory: PeakMemory | None) -> Iterator[str]:
    if memory:
        ours, theirs = (f"{each / 2**20:,.0f} MiB" for each in (memory.candidate_bytes, memory.baseline_bytes))
        source = "measured by kaudit" if memory.source == "judge" else "as its own worker reports it"
        yield f"Peak memory of a call: {ours}, {source}; the baseline needs {theirs}."


def _x(timing: Timing) -> str:
    speedup = timing.speedup
    figure = speedup.high if speedup.bound == "at most" else speedup.estimate
    return f"{speedup.bound or ''} {figure:.2f}x".strip()
