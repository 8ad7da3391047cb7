"""Timing helpers of libraries. Each is followed as a call of its callable between two marks."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from kaudit.auditor.source.flow import containers
from kaudit.auditor.source.flow.events import Action, Event, Loop
from kaudit.auditor.source.flow.values import NONE, Kind, Origin, Value, sequence, unknown

if TYPE_CHECKING:
    from kaudit.auditor.source.flow.interpreter import Interpreter
    from kaudit.auditor.source.flow.machine import Arguments, Keywords

TIMER_END = "<timer end>"
_TIMER_CLASSES = ("timeit.Timer", "torch.utils.benchmark.Timer", "torch.utils.benchmark.utils.timer.Timer")
_TIMER_METHODS = ("timeit", "repeat", "autorange", "blocked_autorange", "adaptive_autorange")
# Nothing but its name tells that an unseen function times its argument.
_UNSEEN_TIMER = re.compile(r"bench|timeit|measure|(^|_)tim(e|er|ing)(_|$)", re.IGNORECASE)


def call_timer(machine: Interpreter, name: str, args: Arguments, kwargs: Keywords) -> Value | None:
    op = name.rpartition(".")[2]
    if name in ("timeit.timeit", "timeit.repeat"):
        return _time_statement(machine, machine.emit(Action.HOST, name, None, args, kwargs), None)
    if name in _TIMER_CLASSES:
        return machine.result(machine.emit(Action.HOST, name, None, args, kwargs), 0)
    timed = args[0] if args else kwargs.get("fn", NONE)
    is_callable = any(_needs_no_arguments(option) for option in timed.options) or "input_args" in kwargs
    if not (op.startswith("do_bench") or (is_callable and _UNSEEN_TIMER.search(op))):
        return None
    start = machine.emit(Action.HOST, name, None, args, kwargs)
    outer = machine.loops
    machine.loops = (*outer, Loop(None))
    passed = containers.known_items(kwargs["input_args"]) if "input_args" in kwargs else ()
    machine.call(timed, passed or (), {} if op.startswith("do_bench") else {"*": unknown()})
    machine.loops = outer
    time = _finish(machine, start)
    quantiles = containers.known_items(start.argument(4, "quantiles")) if op.startswith("do_bench") else None
    if not quantiles:
        return time
    picked = [Value(Kind.RESULT, "<quantile>", (time, quantile), Origin.TIME) for quantile in quantiles]
    return sequence(picked) if len(picked) > 1 else picked[0]


def _needs_no_arguments(value: Value) -> bool:
    if value.kind == Kind.FUNCTION:
        return all(parameter.arg in value.data.defaults for parameter in value.data.parameters)
    return value.kind == Kind.PARTIAL


def call_timer_method(machine: Interpreter, owner: Value, name: str, args: Arguments, kwargs: Keywords) -> Value | None:
    if owner.name not in _TIMER_CLASSES or name not in _TIMER_METHODS or owner.event is None:
        return None
    return _time_statement(machine, machine.emit(Action.HOST, f"{owner.name}.{name}", owner, args, kwargs), owner.event)


def _time_statement(machine: Interpreter, start: Event, timer: Event | None) -> Value:
    settings = timer or start
    statement, setup = settings.argument(0, "stmt"), settings.argument(1, "setup")
    names = {"<timer>": NONE, **(settings.kwargs.get("globals", NONE).slots or {})}
    if setup.text:
        machine.evaluate_text(setup.text, names)
        start = machine.emit(Action.HOST, start.name, start.receiver, start.args, start.kwargs)
    number = start.argument(0 if timer and start.op == "timeit" else -1, "number").constant
    outer = machine.loops
    machine.loops = (*outer, Loop(number if isinstance(number, int) else None))
    if statement.text is None:
        machine.call(statement, (), {})
    else:
        machine.evaluate_text(statement.text, names)
    machine.loops = outer
    return _finish(machine, start)


def _finish(machine: Interpreter, start: Event) -> Value:
    machine.line = start.line
    return machine.result(machine.emit(Action.HOST, TIMER_END, machine.result(start, 0)), 0, Origin.TIME)
