"""The differences between two arms' protocols that favour the candidate, each with the remedy that removes it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from kaudit.auditor.model import Severity
from kaudit.auditor.stages.scripts.naming import leaning
from kaudit.auditor.stages.scripts.pairing import Pair, describe_inputs, is_library, own_place, title
from kaudit.auditor.stages.scripts.protocol import mebibytes, warm_ups
from kaudit.auditor.trace.clocks import EVENTS, PROFILER
from kaudit.auditor.trace.records import Arm, Geometry, Place, Remedies
from kaudit.auditor.trace.settings import AUTOCAST, GRADIENTS

_SLOWER_FIRST = {
    "float32 matmul precision": ("highest", "high", "medium"),
    "deterministic algorithms": ("True", "False"),
    "cudnn.allow_tf32": ("False", "True"),
    "cudnn.benchmark": ("False", "True"),
    "cudnn.enabled": ("False", "True"),
    "mkldnn.enabled": ("False", "True"),
    GRADIENTS: ("True", "False"),
    AUTOCAST: ("off", "torch.float16", "torch.bfloat16"),
}
_TINY_INPUTS = 16 << 10


@dataclass(frozen=True)
class Remedy:
    label: str
    in_run: Remedies = field(default_factory=Remedies)
    in_arithmetic: Literal["statistic", "units"] | None = None


@dataclass(frozen=True)
class Bias:
    rule: str
    aspect: str
    place: Place
    message: str
    severity: Severity
    """Where its effect cannot be measured."""
    remedy: Remedy | None = None
    related: tuple[tuple[Place, str], ...] = ()


def _error_if(material: object) -> Severity:
    return Severity.ERROR if material else Severity.WARNING


def find_biases(pair: Pair, cache_bytes: int) -> list[Bias]:
    """In the order in which they are removed: the clock first, since the later remedies rely on it."""
    checks = (_clock, _on_the_clock, _warm_up, _settings, _inputs, _cache, _schedule, _arithmetic, _labels)
    return [bias for check in checks for bias in check(pair, cache_bytes)]


def _clock(pair: Pair, cache_bytes: int) -> Iterator[Bias]:
    baseline, candidate = pair.arms
    wait = Remedy("waiting for the device", Remedies(synchronize=True))
    aspect, unfinished = "waits for the device", [arm for arm in pair.arms[::-1] if arm.unfinished]
    for arm in unfinished[:1]:
        who = "Both arms' clocks stop" if len(unfinished) == 2 else f"The clock of {title(arm)} stops"
        severity = _error_if(arm is candidate)
        if arm.unfinished == "unsynced":
            message = f"{who} while the device still has work queued, so only the launch is timed."
            yield Bias("missing-sync", aspect, arm.stop, message, severity, wait if arm is candidate else None)
        elif arm.unfinished == "other stream":
            message = f"{who} at an event on a stream that does not carry the work."
            yield Bias("timer-on-wrong-stream", aspect, arm.stop, message, severity, wait, ((arm.place, "the work"),))
        elif arm is candidate:
            message = f"{title(arm)} returns with work on a stream of its own, which the clock does not wait for."
            yield Bias("unjoined-stream", aspect, arm.program[0].callee.place or arm.place, message, severity, wait)
    if baseline.backlog and not candidate.backlog and not baseline.unfinished:
        message = "The baseline's clock starts while earlier work is still queued, and so counts that work too."
        yield Bias("missing-sync", aspect, baseline.stack[-1], message, _error_if(baseline.flush), wait)
    if candidate.graphed and not baseline.graphed:
        message = "The candidate is replayed from a CUDA graph, and the baseline pays for each launch."
        yield Bias("one-sided-cuda-graph", "launch", _timing_place(candidate, baseline), message, Severity.ERROR)
    if baseline.on_gpu and _sees_host_time(baseline) > _sees_host_time(candidate):
        message = f"The baseline is timed with {baseline.clock}, and the candidate with {candidate.clock}."
        yield Bias("mismatched-timers", "clock", candidate.stack[-1], message, Severity.WARNING, wait)
    if max(arm.input_bytes for arm in pair.arms) < _TINY_INPUTS and not (candidate.graphed or candidate.has_weights):
        message = f"The inputs hold {baseline.input_bytes:,} bytes, so the time is mostly the cost of a call."
        yield Bias("overhead-dominated-timing", "", candidate.place, message, Severity.NOTE)


def _sees_host_time(arm: Arm) -> int:
    return 0 if arm.clock == PROFILER or "proton" in arm.clock else 1 if arm.clock == EVENTS or arm.budget else 2


def _timing_place(arm: Arm, other: Arm) -> Place:
    return arm.stack[-1] if arm.budget else arm.place if arm.place != other.place else own_place(arm, other)


def _on_the_clock(pair: Pair, cache_bytes: int) -> Iterator[Bias]:
    baseline, candidate = pair.arms
    aspect = "also on the clock"
    if flush := baseline.flush_inside or candidate.flush_inside:
        ours, theirs = (arm.flush_inside.bytes if arm.flush_inside else 0 for arm in pair.arms[::-1])
        sites = tuple(arm.flush_inside.site for arm in pair.arms if arm.flush_inside and arm.flush_inside.site)
        if theirs > ours:
            message = f"A flush of {mebibytes(theirs)} is timed as part of the baseline."
            remedy = Remedy("flush off the clock", Remedies(unclocked_sites=sites)) if sites else None
            yield Bias("flush-inside-timer", aspect, flush.place, message, Severity.ERROR, remedy)
        elif theirs == ours:
            message = f"A flush of {mebibytes(theirs)} is timed with both arms, which pulls the ratio toward 1."
            yield Bias("flush-inside-timer", "", flush.place, message, Severity.WARNING)
    shared = {each.what for each in candidate.setup_inside}
    if extras := [each for each in baseline.setup_inside if each.what not in shared]:
        sites = tuple(each.site for each in extras if each.site)
        message = f"Only the baseline's time includes {' and '.join(dict.fromkeys(each.what for each in extras))}."
        remedy = Remedy("set-up off the clock", Remedies(unclocked_sites=sites)) if sites else None
        yield Bias("setup-inside-timer", aspect, extras[0].place, message, Severity.ERROR, remedy)


def _warm_up(pair: Pair, cache_bytes: int) -> Iterator[Bias]:
    theirs, ours = map(warm_ups, pair.arms, pair.statistics)
    statistic = pair.statistics[0]
    robust = statistic is not None and statistic.rank <= 0.5 and len(pair.baseline.samples) > 2
    if ours and not theirs and not robust:
        message = f"The baseline is timed from its very first call; the candidate after {ours:,}."
        remedy = Remedy("same warm-up", Remedies(warm_up=True))
        place = own_place(pair.baseline, pair.candidate)
        yield Bias("one-sided-warmup", "warm-up calls", place, message, _error_if(statistic), remedy)


def _settings(pair: Pair, cache_bytes: int) -> Iterator[Bias]:
    baseline, candidate = pair.arms

    def handicaps(name: str) -> bool:
        theirs, ours, order = baseline.settings[name], candidate.settings.get(name, ""), _SLOWER_FIRST.get(name, ())
        if name == "threads":
            return not baseline.on_gpu and theirs.isdigit() and ours.isdigit() and int(theirs) < int(ours)
        return theirs in order and ours in order and order.index(theirs) < order.index(ours)

    if names := [name for name in baseline.settings if handicaps(name)]:
        listed = "; ".join(f"{name} {baseline.settings[name]} against {candidate.settings[name]}" for name in names)
        remedy = Remedy("same settings", Remedies(settings={baseline.key: candidate.settings}))
        aspect = "threads" if names == ["threads"] else "backend flags"
        message = f"The baseline runs under slower settings than the candidate: {listed}."
        yield Bias("handicapped-baseline", aspect, own_place(baseline, candidate), message, Severity.ERROR, remedy)


def _read_inputs(arm: Arm) -> list[tuple[int, str]]:
    """Bytes and kind of values, of what is not just an output buffer."""
    read = [each for each in arm.inputs if not each.written or each.accumulates] or arm.inputs
    return [(each.bytes, each.values) for each in read]


def _inputs(pair: Pair, cache_bytes: int) -> Iterator[Bias]:
    baseline, candidate = pair.arms
    theirs, ours = _read_inputs(baseline), _read_inputs(candidate)
    place = own_place(candidate, baseline)
    remedy = None
    if len(baseline.inputs) == len(candidate.inputs):
        shapes = tuple(Geometry(**each.model_dump()) for each in baseline.inputs)
        remedy = Remedy("same inputs", Remedies(inputs={baseline.key: shapes, candidate.key: shapes}))
    plain = [{values for _, values in side if values != "not floating"} for side in (theirs, ours)]
    if len(theirs) == len(ours) and sum(size for size, _ in ours) < 0.95 * sum(size for size, _ in theirs):
        message = (
            f"The baseline is timed on {describe_inputs(baseline)}, the candidate on {describe_inputs(candidate)}."
        )
        same_dtypes = {each.dtype for each in baseline.inputs} == {each.dtype for each in candidate.inputs}
        # A low-precision kernel is often timed against a wider baseline on purpose, under a label that says so.
        if same_dtypes or pair.ratio:
            quantised = any(not each.dtype.startswith(("float16", "bfloat16", "float32")) for each in candidate.inputs)
            material = same_dtypes or not quantised
            yield Bias("unequal-inputs", "inputs", place, message, _error_if(material), remedy if material else None)
    elif plain[1] and "varied" not in plain[1]:
        kinds = " or ".join(sorted(plain[1]))
        if "varied" in plain[0]:
            message = f"The candidate's input values are {kinds}, and the baseline's vary."
            yield Bias("unequal-inputs", "input values", place, message, Severity.WARNING, remedy)
        else:
            message = f"The timed input values are {kinds}, which a device computes with faster than real data."
            yield Bias("constant-inputs", "", candidate.place, message, Severity.WARNING)
    if pair.ratio and baseline.has_backward and not candidate.has_backward:
        yield Bias(
            "unequal-inputs", "work", place, "Only the baseline's time includes a backward pass.", Severity.ERROR
        )
    for arm in pair.arms[::-1]:
        if any(each.accumulates for each in arm.inputs):
            message = f"Each call of {title(arm)} changes its input, and the next call is timed on the result."
            yield Bias("state-drift", "input values", arm.place, message, Severity.WARNING)
            break


def evicted(arm: Arm) -> int:
    """The bytes that pass through the cache between two uses of an input."""
    flushed = max(each.bytes if each else 0 for each in (arm.flush, arm.flush_inside))
    return 0 if arm.rewarm else flushed + arm.rotation_bytes


def _cache(pair: Pair, cache_bytes: int) -> Iterator[Bias]:
    baseline, candidate = pair.arms
    theirs, ours = (min(evicted(arm), cache_bytes) for arm in pair.arms)
    fits, cache = candidate.input_bytes < cache_bytes, f"The cache holds {mebibytes(cache_bytes)}."
    related = ((baseline.flush.place, "the baseline's flush"),) if baseline.flush else ()
    how = "a flush of" if baseline.flush or baseline.flush_inside else "rotating through"
    after = f"the baseline after {how} {mebibytes(evicted(baseline))}"
    if ours < 0.8 * theirs and theirs > 2 * max(arm.input_bytes for arm in pair.arms) * (theirs < cache_bytes):
        remedy, severity = Remedy("same flush", Remedies(flush_bytes=2 * cache_bytes)), _error_if(fits)
        if candidate.rewarm:
            message = f"The candidate's inputs are touched again after its flush, so it is timed hot, and {after}."
            yield Bias("flush-then-rewarm", "cache", candidate.rewarm.place, message, severity, remedy, related)
        elif ours:
            what = "a flush of" if candidate.flush else "rotating through"
            message = f"The candidate is timed after {what} {mebibytes(ours)}, {after}. {cache}"
            shared = candidate.flush is None or (baseline.flush and baseline.flush.place == candidate.flush.place)
            place = own_place(candidate, baseline) if shared or not candidate.flush else candidate.flush.place
            yield Bias("partial-cache-flush", "cache", place, message, severity, remedy, related)
        else:
            message = f"The candidate is timed with its inputs in the cache, {after}. {cache}"
            place = own_place(candidate, baseline)
            yield Bias("one-sided-cache-flush", "cache", place, message, severity, remedy, related)
    elif candidate.rewarm and baseline.rewarm and fits:
        message = "Both arms' inputs are touched again after the flush, so both are timed hot."
        yield Bias("flush-then-rewarm", "", candidate.rewarm.place, message, Severity.NOTE)
    elif candidate.flush and fits and ours == theirs < cache_bytes:
        message = f"Both arms are timed after a flush of only {mebibytes(ours)}. {cache}"
        yield Bias("partial-cache-flush", "", candidate.flush.place, message, Severity.WARNING)
    elif not ours and not theirs and fits and candidate.on_gpu:
        message = f"Both arms are timed with their inputs ({mebibytes(candidate.input_bytes)}) in the cache. {cache}"
        yield Bias("no-cache-flush", "", candidate.stack[-1], message, Severity.NOTE)


def _schedule(pair: Pair, cache_bytes: int) -> Iterator[Bias]:
    baseline, candidate = pair.arms
    if bool(baseline.pause) != bool(candidate.pause) and (pause := baseline.pause or candidate.pause):
        message = f"The script sleeps between the samples of the {'baseline' if baseline.pause else 'candidate'} only."
        yield Bias("one-sided-pause", "between samples", pause.place, message, Severity.WARNING)
    for arm in pair.arms:
        if len(arm.samples) * arm.calls == 1 and arm.clock != PROFILER:
            yield Bias("single-sample", "repeats", arm.stop, f"{title(arm)} is timed for one call.", Severity.WARNING)
            break


def _arithmetic(pair: Pair, cache_bytes: int) -> Iterator[Bias]:
    theirs, ours = pair.statistics
    place = pair.ratio.place if pair.ratio else own_place(pair.candidate, pair.baseline)
    if pair.ratio and pair.ratio.factor > 1.01 and describe_inputs(pair.baseline) == describe_inputs(pair.candidate):
        message = f"The two times differ in unit or in the calls that they cover, by {pair.ratio.factor:.3g} times."
        yield Bias(
            "mismatched-divisor", "units", place, message, Severity.ERROR, Remedy("same units", in_arithmetic="units")
        )
    if theirs and ours and theirs.rank > ours.rank and len(pair.candidate.samples) > 2:
        message = f"The baseline's {theirs.name} is set against the candidate's {ours.name}."
        severity = _error_if(theirs.rank - ours.rank > 0.25)
        remedy = Remedy("same statistic", in_arithmetic="statistic")
        yield Bias("mismatched-statistic", "statistic", place, message, severity, remedy)


def _labels(pair: Pair, cache_bytes: int) -> Iterator[Bias]:
    baseline, candidate = pair.arms
    if leaning(baseline.label) > 0 > leaning(candidate.label) and is_library(candidate) and not is_library(baseline):
        message = f'"{baseline.label}" runs {baseline.name}, and "{candidate.label}" runs {candidate.name}.'
        yield Bias("mislabelled-arms", "", candidate.place, message, Severity.WARNING)
