"""Whether a timed region waits for the device, as far as reading shows."""

import ast
import re
from itertools import takewhile

from kaudit.auditor.source.benchmark import BenchmarkFacts
from kaudit.auditor.source.flow import vocabulary
from kaudit.auditor.source.flow.events import WORK, Action, Event
from kaudit.auditor.source.flow.values import NONE, Kind, Origin, Value, ancestors, origin_of
from kaudit.auditor.source.project import imported_names
from kaudit.auditor.source.protocol import Step
from kaudit.auditor.source.streams import joining_event, reads_back, side_streams, streams_of, waits_for_device
from kaudit.auditor.source.timing.regions import Clock, Region

LONG_STRETCH = 10
_LAZY_FRAMEWORKS = ("jax.", "mlx.")
_QUEUING_LIBRARIES = vocabulary.words("jax mlx cupy triton")
_CALLS = ("()", ".forward", ".backward", ".__call__")
_GPU_WORDS = re.compile(r"cuda|gpu|triton|device", re.IGNORECASE)


def missing_waits(script: BenchmarkFacts, region: Region) -> tuple[Step | None, Step | None]:
    """The wait that is missing before a host clock stops, and the one before it starts."""
    queued = [event for event in region.work if _is_queued(event) and not reads_back(event)]
    if not _needs_waits(script, region) or (queued and _logs_progress(script, region, queued)):
        return None, None
    if queued and not any(_waits(event) for event in region.inside if event.index > queued[-1].index):
        return _early_end(script, region, queued), None
    if queued:
        earlier = takewhile(lambda event: not _waits(event), reversed(region.before))
        work = next((event for event in earlier if event.action in WORK and _is_queued(event)), None)
        return None, Step(region.start, certain=False, related=((work, "queued here"),)) if work else None
    given = _given_calls(region)
    later = (event for event in region.inside if given and event.index > given[-1].index)
    if given and not any(map(_waits, later)) and _may_use_a_gpu(script):
        message = "Nothing waits for the device, so if the timed code uses a GPU, only its launch is timed."
        return Step(region.end, message, certain=False), None
    return None, None


def work_on_other_stream(region: Region) -> Step | None:
    """Work that the event at the region's end does not wait for."""
    named = region.end.argument(0, "stream") if region.clock is Clock.EVENTS else NONE
    if region.clock not in (Clock.EVENTS, Clock.DO_BENCH) or origin_of(named) & Origin.UNKNOWN:
        return None
    timed = side_streams(region.end.stream if named.kind == Kind.CONSTANT else named)
    for work in reversed(region.work):
        carrying, later = streams_of(work), [event for event in region.inside if event.index > work.index]
        if carrying & timed or not (carrying or timed) or work.captured:
            continue
        if not (joining_event(carrying, later) or (timed and any(event.op.startswith("wait") for event in later))):
            certain = bool(carrying) or work.action is Action.LIBRARY
            return Step(region.end, certain=certain, related=((work, "this runs on another stream"),))
    return None


def _needs_waits(script: BenchmarkFacts, region: Region) -> bool:
    has_own_clock = region.timer_argument("timer").name in vocabulary.CLOCKS
    on_cpu = any(_means_a_gpu(guard.condition) is (not guard.holds) for guard in region.start.guards)
    blocking = script.settings_at(region.start).get("CUDA_LAUNCH_BLOCKING")
    is_blocking = blocking and blocking.value.constant not in ("0", "")
    return (region.clock in (Clock.HOST, Clock.TIMEIT) or has_own_clock) and not (on_cpu or is_blocking)


def _means_a_gpu(condition: Value) -> bool | None:
    """Whether the script is on a GPU if this holds. None if it is about something else."""
    if condition.name in ("torch.cuda.is_available", "<is_cuda>"):
        return True
    if condition.name == "<not>":
        inner = _means_a_gpu(condition.parts[0])
        return None if inner is None else not inner
    named = [part.constant for part in condition.parts if part.constant in ("cpu", "cuda")]
    if condition.name in ("operator.eq", "operator.ne") and len(named) == 1:
        return ("cuda" in named) == (condition.name == "operator.eq")
    return None


def _is_queued(event: Event) -> bool:
    is_lazy = event.name.startswith(_LAZY_FRAMEWORKS) or event.under("jax.jit", "mlx.core.compile") is not None
    return (bool(event.origin & Origin.GPU) or is_lazy or event.op == "replay") and not _waits(event)


def _waits(event: Event) -> bool:
    named = event.op in ("synchronize", "block_until_ready", "device_get") or event.name == "mlx.core.eval"
    named = named and not event.name.startswith("torch.cpu.")
    return named or waits_for_device(event) or reads_back(event) or _reads_tokens(event)


def _reads_tokens(event: Event) -> bool:
    """A language model looks at each token to know when to stop, and a tokeniser at each that it is given."""
    if event.action not in (Action.OPAQUE, Action.LIBRARY):  # A model of unknown type may pass for a tensor.
        return False
    if event.op == vocabulary.GENERATE:
        return not {"max_new_tokens", "max_length", "generation_config"}.isdisjoint(event.kwargs)
    return event.op.endswith("decode") and any(
        value.event and value.event.op == vocabulary.GENERATE and _reads_tokens(value.event)
        for value in ancestors(event.argument(0), limit=12)
    )


def _may_use_a_gpu(script: BenchmarkFacts) -> bool:
    """Comments do not count."""
    names = (each for node in ast.walk(script.source.tree) for each in vars(node).values() if isinstance(each, str))
    imported = {name for name, _ in imported_names(script.source)}
    return bool(imported & _QUEUING_LIBRARIES) or ("torch" in imported and any(map(_GPU_WORDS.search, names)))


def _given_calls(region: Region) -> list[Event]:
    """Its calls of a callable or a model that it is given, if nothing shows on which device they run."""
    unseen = (event for event in region.work if event.receiver is not None and event.origin & Origin.UNKNOWN)
    return [] if region.inputs else [event for event in unseen if event.name in _CALLS or _is_held(event)]


def _is_held(call: Event) -> bool:
    """A callable in a field of the helper's own object."""
    callee = call.receiver
    return callee is not None and callee.kind == Kind.ATTRIBUTE and callee.parts[0].kind == Kind.OBJECT


def _logs_progress(script: BenchmarkFacts, region: Region, queued: list[Event]) -> bool:
    """Training that waits at every step and is compared with nothing. What spills over is counted by the next step."""
    if not region.trains or any(region in pair.arms for pair in script.ratios):
        return False
    in_steps = [event for event in region.inside if event.loops and event.index > queued[0].index]
    holds_steps = any(_waits(event) and event.loops != region.start.loops for event in in_steps)
    return holds_steps or (any(map(_waits_for_gpu, in_steps)) and _runs_back_to_back(script, region))


def _early_end(script: BenchmarkFacts, region: Region, queued: list[Event]) -> Step:
    related = ((queued[-1], "queued here"),)
    awaits_a_part = any(_waits_for_gpu(event) for event in region.inside if event.index > queued[0].index)
    if awaits_a_part and _runs_back_to_back(script, region):
        message = "Device work after the last wait is counted in the next sample, which skews all but the mean."
        return Step(region.end, message, certain=False, related=related)
    # One reading around a long stretch that waits now and then is a progress report.
    is_session = not region.repeats and any(map(_waits, region.inside)) and len(region.work) > LONG_STRETCH
    unseen_wait = queued[-1].action is not Action.LIBRARY and script.kernel_text_mentions("Synchronize")
    if awaits_a_part:
        message = "The clock is read with no wait for the last device work, so it times only that work's launch."
    else:
        message = f"The clock is read with no wait for the device after {region.label}, so it times only the launch."
    return Step(region.end, message, certain=not (unseen_wait or is_session), related=related)


def _waits_for_gpu(event: Event) -> bool:
    """Reading back a tensor that may be on the host proves no wait."""
    return _waits(event) and (bool(event.origin & Origin.GPU) or not reads_back(event))


def _runs_back_to_back(script: BenchmarkFacts, region: Region) -> bool:
    """As the steps of a training loop do: nothing between two samples lets the device catch up off the clock."""
    if not region.start.loops:
        return False
    in_loop = (event for event in script.events if region.start.loops[-1] in event.loops)
    between = (event for event in in_loop if not region.start.index <= event.index <= region.end.index)
    return not any(event.op == "sleep" or _waits_for_gpu(event) for event in between)
