"""Which stream carries a piece of work, and whether anything waits for it."""

import re
from collections.abc import Iterable

from kaudit.auditor.source.flow import vocabulary
from kaudit.auditor.source.flow.events import Action, Event
from kaudit.auditor.source.flow.tensors import is_tensor
from kaudit.auditor.source.flow.values import Kind, Origin, Value

_UNSEEN_WAIT = re.compile(r"sync|barrier|block_until_ready|device_get", re.IGNORECASE)
_BLOCKING_OPS = vocabulary.HOST_READS | {"cpu", "nonzero", "asnumpy", "assert_close", "assert_allclose"}


def identities(value: Value | None) -> set[Value]:
    return {option.root for option in value.options if option.kind != Kind.CONSTANT} if value else set()


def side_streams(value: Value | None) -> set[Value]:
    return {stream for stream in identities(value) if stream.name.endswith(vocabulary.STREAM_MAKERS)}


def streams_of(work: Event) -> set[Value]:
    """The side streams that work is queued on: one handed to it as a handle, or else the current one."""
    if work.action is not Action.LIBRARY:
        for operand in (*work.args, *work.kwargs.values()):
            for value in (operand, *operand.parts[:1]):
                if handed := side_streams(value.parts[0] if value.name == "cuda_stream" else value):
                    return handed
    return side_streams(work.stream)


def waits_for_device(event: Event) -> bool:
    if event.name in vocabulary.GRAPH_CAPTURES:
        return True
    if event.op.lower().endswith("synchronize") and event.action is Action.HOST:
        return event.receiver is None and not event.name.startswith(("torch.cpu.", "torch.mps."))
    return event.action in (Action.OPAQUE, Action.CUSTOM) and bool(_UNSEEN_WAIT.search(event.op))


def reads_back(event: Event) -> bool:
    """The host needs a value from the device, and so waits for the current stream."""
    if event.action is Action.LIBRARY:
        blocking = event.kwargs.get("non_blocking") is None
        to_host = any(value.text == "cpu" for value in event.operands)
        return blocking and (event.op in _BLOCKING_OPS or to_host or event.name in ("numpy.array", "numpy.asarray"))
    uses_value = event.action is Action.BRANCH or event.name in ("float", "int", "bool", "print")
    return uses_value and any(is_tensor(value) for value in event.args)


def joining_event(streams: set[Value], later: Iterable[Event]) -> Event | None:
    """The first event after which the host or the caller's stream has waited for these streams."""
    behind, marks = set(streams), set[Value]()
    for event in later:
        if waits_for_device(event) or (reads_back(event) and identities(event.stream) & behind):
            return event
        if event.action not in (Action.HOST, Action.OPAQUE):
            continue
        subject, argument = event.receiver, event.args[0] if event.args else event.kwargs.get("stream")
        if event.op == "record" and identities(argument or event.stream) & behind:
            marks |= identities(subject)
        elif event.op == "record_event" and identities(subject) & behind:
            marks |= identities(event.result) | identities(argument)
        elif event.op in ("synchronize", "query") and _covers(subject, behind | marks):
            return event
        elif event.op in ("wait_stream", "wait_event", "wait"):
            waiter, awaited = (argument or event.stream, subject) if event.op == "wait" else (subject, argument)
            if _covers(awaited, behind | marks):
                if not side_streams(waiter):
                    return event
                behind |= side_streams(waiter)
    return None


def _covers(awaited: Value | None, pending: set[Value]) -> bool:
    return any(value in pending or value.origin & Origin.UNKNOWN for value in identities(awaited))
