"""Tells cache flushes from work: a flush touches a buffer that nothing else uses."""

import re
from collections.abc import Iterator, Sequence

from kaudit.auditor.source.flow import vocabulary
from kaudit.auditor.source.flow.events import WORK, Action, Event
from kaudit.auditor.source.flow.library import buffers_in, touched_by
from kaudit.auditor.source.flow.tensors import size_in_bytes
from kaudit.auditor.source.flow.values import Kind, Origin, Value, ancestors, leaves, origin_of
from kaudit.auditor.source.timing.regions import Flush, Region

SMALLEST_FLUSH = 64 * 2**10
CACHE_LINE = 128
_NEAREST = 32
_WRITES = (
    vocabulary.CONSTANT_FILLS | vocabulary.RANDOM_FILLS | vocabulary.words("add_ mul_ neg_ sub_ xor_ setitem copy_")
)
_READS = vocabulary.words("sum max amax mean")
# Only its name tells that a function outside the repo flushes. `empty_cache` frees memory and evicts nothing.
_UNSEEN_FLUSH = re.compile(r"(?:flush|clear|evict)_?(?:l2|llc)|^(?:flush|clear)_cache$|l2_?(?:cache_)?(?:flush|clear)")


def _attributes_handed(call: Event) -> Iterator[Value]:
    """The tensors in an object that unseen code is given, such as a model's cache."""
    for argument in (*call.args, *call.kwargs.values()):
        for holder in (option for option in argument.options if option.kind == Kind.OBJECT):
            for held in holder.own_slots().values():
                yield from (option.root for buffer in buffers_in(held) for option in buffer.options)


def find_flushes(events: Sequence[Event], regions: Sequence[Region]) -> list[Flush]:
    work = [event for event in events if event.action in WORK]
    timed = {event for region in regions for event in region.inside}
    data: set[Value] = set()
    touched: set[Value] = set()
    for event in work:
        roots = {value.root for value in touched_by(event)}
        touched |= roots
        reads_data = event in timed and event.op in _READS and any(root.origin & Origin.RANDOM for root in roots)
        if event.action is not Action.LIBRARY or event.op not in _WRITES | _READS or reads_data or _stores_work(event):
            data |= roots
        if event.action is not Action.LIBRARY:
            data.update(_attributes_handed(event))
    for region in regions:
        # When a fill is all that is timed, the fill is the workload.
        timed_work = [event for event in region.inside if event.action in WORK and event.op != "item"]
        roots = {value.root for event in timed_work for value in touched_by(event)}
        if len(roots) == 1 and all(event.op in _WRITES | _READS for event in timed_work):
            data |= roots
    for event in reversed(work):
        # A buffer that is filled and then copied into real data, as when weights are drawn.
        if event.op == "copy_" and (buffers := touched_by(event)) and not _is_scratch(buffers[0].root, data):
            data |= {value.root for value in buffers}

    found = []
    for event in events:
        if event.action in (Action.HOST, Action.OPAQUE) and _UNSEEN_FLUSH.search(event.op.lower()):
            found.append(Flush(event, None))
        elif event.action is Action.ALLOCATE and event.loops and event.result not in touched and event not in timed:
            size = size_in_bytes(event.result) or 0
            if size >= 16 * SMALLEST_FLUSH and len(event.result.shape or ()) == 1:
                found.append(Flush(event, 0 if event.op in vocabulary.UNINITIALISED else size))
        elif event.action is Action.ALLOCATE and event in timed and _is_throwaway(event, touched):
            found.append(Flush(event, size_in_bytes(event.result)))
        elif event.action is Action.LIBRARY and (event.op in _WRITES or event.op in _READS):
            buffers = touched_by(event)
            if buffers and _is_scratch(buffers[0].root, data):
                span = _span(buffers[0])  # A size of 0 is a placeholder for one that is found at run time.
                if (size_in_bytes(buffers[0].root) or SMALLEST_FLUSH) >= SMALLEST_FLUSH:
                    found.append(Flush(event, span * (len(buffers) if event.op == "copy_" else 1) if span else None))
    return found


def _is_throwaway(made: Event, touched: set[Value]) -> bool:
    """A large flat buffer that is filled as it is made, and never used."""
    is_large = (size_in_bytes(made.result) or 0) >= 16 * SMALLEST_FLUSH and len(made.result.shape or ()) == 1
    is_returned = any(made.result in leaves(call.result) for call in made.stack)
    return is_large and made.op not in vocabulary.UNINITIALISED and made.result not in touched and not is_returned


def _is_scratch(root: Value, data: set[Value]) -> bool:
    made = root.event
    if root in data or made is None:
        return False
    if made.op in vocabulary.CASTS and not _is_result(root):
        sources = [each.root for each in touched_by(made) if each.root is not root]
        return not sources or _is_scratch(sources[0], set())
    return made.action is Action.ALLOCATE


def _stores_work(event: Event) -> bool:
    """As an accumulator does, or an output that is filled piece by piece."""
    return event.op in _WRITES and any(map(_is_result, event.args[-1:]))


def _is_result(value: Value) -> bool:
    """Whether it comes out of a computation, rather than from an allocation, a fill or a number."""
    for each in ancestors(value, limit=_NEAREST):
        if (made := each.event) is not None and made.op not in vocabulary.CASTS | _WRITES:
            if made.action is Action.ALLOCATE:
                return each.was_written and bool(origin_of(each) & Origin.UNKNOWN)  # A kernel has filled it.
            if made.action in WORK:
                return True
    return False


def _span(buffer: Value) -> int | None:
    """A strided write evicts as much as a dense one while it touches every cache line."""
    size = size_in_bytes(buffer)
    step = buffer.parts[1].parts[2].number if buffer.name == "[]" and buffer.parts[-1].name == "slice" else None
    if size is None or not step or buffer.dtype is None:
        return size
    return size * min(int(abs(step)), CACHE_LINE // vocabulary.DTYPE_BYTES[buffer.dtype])


def assign_flushes(regions: Sequence[Region], flushes: Sequence[Flush]) -> None:
    by_event = {flush.event: flush for flush in flushes}
    for region in regions:
        loops = region.start.loops
        region.timed_flushes = [by_event[event] for event in (*region.inside, *region.captured) if event in by_event]
        region.flushes = [by_event[event] for event in region.before if event in by_event and event.loops == loops]
        if loops and not region.flushes:
            # A flush at the end of the loop's body precedes the next sample.
            peers = [other for other in regions if other.start.loops == loops]
            in_loop = (flush for flush in flushes if flush.event.loops == loops)
            last = [flush for flush in in_loop if flush.event.index > peers[-1].end.index]
            region.flushes = last if region is peers[0] else []
        written: dict[Value, Flush] = {}
        for flush in region.flushes:
            # Touching one buffer twice evicts no more than touching it once.
            target = next((value.root for value in touched_by(flush.event)), flush.event.result)
            if target not in written or (flush.size or 0) > (written[target].size or 0):
                written[target] = flush
        region.flushes = list(written.values())
