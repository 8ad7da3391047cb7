"""Finds work that a C++ function leaves running on a side stream."""

import re
from collections.abc import Iterator

from kaudit.auditor.source.native.program import DEVICE_WAIT, NativeSource, is_work
from kaudit.auditor.source.native.syntax import NativeFunction, Step, Verb, names_in

_MAKERS = frozenset({"getStreamFromPool", "cudaStreamPerThread"})
_SELECTS = re.compile(r"\w*Set_?[sS]tream\w*|setCurrent\w+Stream|\w*StreamGuard")


def unjoined_work(source: NativeSource) -> Iterator[tuple[NativeFunction, Step]]:
    if not source.mentions("|".join(("StreamCreate", *_MAKERS))):
        return
    shared = _shared_streams(source)
    for function in source.entry_points:
        if work := _left_running(source.inlined(function), shared - set(function.parameters)):
            yield function, work


def _track(step: Step, side: set[str]) -> None:
    """Keep up which variables hold a side stream."""
    if "StreamCreate" in step.name and step.args:
        side.update(re.findall(r"\w+", re.sub(r"\[[^]]*\]", "", step.args[0]))[-1:])
    elif step.verb is Verb.DECLARE or (step.verb is Verb.ASSIGN and step.subject == step.name):
        value = " ".join(step.args)
        if step.names & side and not re.search(r"getCurrent|getDefault", value):
            side.add(step.name)
        elif step.verb is Verb.DECLARE or value not in ("nullptr", "0"):
            side.discard(step.name)


def _shared_streams(source: NativeSource) -> set[str]:
    """Globals and members that hold a side stream, and functions that return one."""
    shared = set(_MAKERS)
    for step in (step for piece in source.pieces for step in piece.globals):
        _track(step, shared)
    for function in source.host_functions:
        side = set(shared)
        for step in function.steps:
            _track(step, side)
            if step.verb is Verb.RETURN and step.names & side and "tream" in function.head:
                shared.add(function.name)
        shared |= side - {step.name for step in function.steps if step.verb is Verb.DECLARE}
    return shared


def _left_running(steps: list[Step], side: set[str]) -> Step | None:
    pending: Step | None = None
    selected = capturing = False
    for step in steps:
        on_side = bool(step.names & side)
        if _SELECTS.fullmatch(step.name) or "StreamGuard" in step.subject:
            selected = on_side
        elif step.name.endswith(("BeginCapture", "EndCapture")):
            capturing = step.name.endswith("BeginCapture")
        elif is_work(step) and not capturing:
            explicit = bool(names_in(" ".join(step.launch[3:])) & side) if step.verb is Verb.LAUNCH else on_side
            uses_current = step.verb is Verb.CALL or "getCurrent" in "".join(step.launch)
            pending = step if explicit or (selected and uses_current) else pending
        elif _joins(step, side):
            pending, selected = None, False
        _track(step, side)
        if selected and step.verb is Verb.DECLARE and "getCurrent" in "".join(step.args):
            side.add(step.name)
    return pending


def _joins(step: Step, side: set[str]) -> bool:
    if step.name.endswith("StreamWaitEvent") or step.name == "block":
        return not names_in("".join(step.args[:1])) & side
    if step.name == "synchronize" or step.name.endswith("StreamSynchronize"):
        return bool(step.names & side) or step.subject.endswith("::")
    return bool(DEVICE_WAIT.fullmatch(step.name)) or step.name.endswith("EventSynchronize")
