"""Finds a kernel's entry points and calls each as a harness would: several times, on new inputs."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from kaudit.auditor.source.flow.events import WORK, Action, Event, Guard, Phase
from kaudit.auditor.source.flow.interpreter import Interpreter
from kaudit.auditor.source.flow.staleness import stale_maker
from kaudit.auditor.source.flow.values import Function, Kind, Origin, Value, ancestors, leaves, origin_of, unknown
from kaudit.auditor.source.parsing import PythonSource, children

_CUSTOMARY = (("ModelNew", "custom_kernel"), ("Model", "kernel_function", "kernel", "run", "solution", "forward"))
_NOT_ENTRIES = re.compile(r"get_(?:init_)?inputs|generate_input|main|(?:test|check|bench).*")
_SCALARS = ("int", "float", "bool", "str")
_INDEX_TYPES = {"LongTensor": "int64", "IntTensor": "int32"}


@dataclass(eq=False)
class Entry:
    name: str
    is_module: bool
    declared: bool
    """A task format or the configuration names it, or a candidate has no other. Otherwise it is a guess."""


@dataclass(eq=False)
class Call:
    """One call of an entry point."""

    entry: Entry
    number: int
    inputs: tuple[Value, ...]
    events: list[Event]
    result: Value
    outputs: list[tuple[Value, int]]
    """Each value that it may return, with what that depended on when the call ended."""
    written: list[tuple[Value, int]]
    """The same for each argument that it wrote to."""
    replayed: Event | None
    """The work of an earlier call whose result may be all that an output holds."""
    contributing: set[Event]
    """The events whose results reach an output."""

    @property
    def fresh(self) -> int:
        """The origin of this call's inputs."""
        return Origin.CALLS[self.number]

    @cached_property
    def work(self) -> list[Event]:
        return [event for event in self.events if event.action in WORK]

    @property
    def replays_graph(self) -> bool:
        return any(event.op == "replay" for event in self.work)

    @property
    def takes_only_indices(self) -> bool:
        """A function that nothing names as a kernel, and whose tensors are all offsets or lengths."""
        dtypes = {value.dtype for value in self.inputs if value.is_input}
        return not self.entry.declared and bool(dtypes) and dtypes <= set(_INDEX_TYPES.values())

    def is_for_empty_input(self, output: Value) -> bool:
        """It is returned only after a size was found to be zero."""
        return is_for_empty_input(self._guards_of(output))

    def is_for_singular_setting(self, output: Value) -> bool:
        """It is returned only for `p == 1`, where the other outputs are computed with `1 - p`."""
        tests = (each for condition in self._conditions_of(output) for each in ancestors(condition, limit=12))
        settings = {
            test.parts[0].root
            for test in tests
            if test.name in ("operator.eq", "operator.ge") and test.parts[1].number == 1 and not test.parts[0].tensor
        }
        return bool(settings) and any(
            each.name in ("operator.sub", "<sub>") and each.parts[0].number == 1 and each.parts[1].root in settings
            for each in ancestors(self.result, limit=20_000)
        )

    def _conditions_of(self, output: Value) -> list[Value]:
        return [guard.condition for guard in self._guards_of(output) if guard.holds]

    def _guards_of(self, output: Value) -> list[Guard]:
        exits = [event for event in self.events if event.name == "return" and output in event.args[0].options]
        return [guard for event in (*exits[:1], output.root.event) if event for guard in event.guards]


def is_for_empty_input(guards: Sequence[Guard]) -> bool:
    return any(_means_empty(guard.condition, guard.holds) for guard in guards)


def _means_empty(condition: Value, holds: bool) -> bool:
    bound = condition.name, condition.parts[-1].number if condition.parts else None
    if holds:
        return bound == ("operator.lt", 1) or _tests_for_zero(condition)
    return bound in (("operator.gt", 0), ("operator.ne", 0), ("operator.ge", 1)) or condition.name == "<numel>"


def _tests_for_zero(condition: Value) -> bool:
    return any(
        value.name == "<not>"
        or (value.name.startswith(("operator.", "<in>")) and any(part.number == 0 for part in value.parts))
        for value in ancestors(condition, limit=12)
    )


def find_entries(machine: Interpreter, module: Value, configured: Sequence[str]) -> list[tuple[Entry, Value]]:
    slots = module.own_slots()

    def entries(names: Sequence[str], declared: bool) -> list[tuple[Entry, Value]]:
        values = [(name, option) for name in names if name in slots for option in machine.resolved(slots[name]).options]
        return [
            (Entry(name, value.kind in (Kind.CLASS, Kind.OBJECT), declared), value)
            for name, value in values
            if _is_callable(machine, value)
        ]

    on_device = {value.data.node for value in slots.values() if value.kind == Kind.FUNCTION and value.data.device}
    roots = _unreferenced(machine.source, on_device)
    declared: list[tuple[Entry, Value]] = []
    for names in (configured, *_CUSTOMARY):
        # A helper that happens to be called `run` is not the entry point.
        eligible = [name for name in names if names is not _CUSTOMARY[1] or name in (*roots, "Model")]
        declared = declared or entries(eligible, machine.eager_imports or names is not configured)
    taken = {"Model", *(entry.name for entry, _ in declared)}
    others = [name for name in roots if name not in taken and not _NOT_ENTRIES.fullmatch(name)]
    values = [slots[name] for name in roots if name in slots and not _NOT_ENTRIES.fullmatch(name)]
    functions = [each for each in values if each.kind == Kind.FUNCTION and each.data.device != "triton"]
    rivals = functions + [each for each in values if each.kind == Kind.CLASS]
    return declared + entries(others, not declared and machine.eager_imports and len(rivals) == 1)


def _is_callable(machine: Interpreter, value: Value) -> bool:
    if value.kind in (Kind.CLASS, Kind.OBJECT):
        return bool(machine.member(value, "forward") or machine.member(value, "__call__"))
    if value.kind == Kind.FUNCTION:
        return not value.data.device and bool(value.data.parameters or value.data.node.args.vararg)
    return value.kind == Kind.PARTIAL or (value.kind == Kind.ATTRIBUTE and bool(value.origin & Origin.CUSTOM))


def _unreferenced(source: PythonSource, on_device: set[ast.AST]) -> list[str]:
    """Top-level names that no other definition uses, the script's own tests and benchmarks aside."""
    used: set[str] = set()
    for node in (node for node in source.tree.body if node not in on_device):
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and not _NOT_ENTRIES.fullmatch(node.name):
            used |= _names_used(node) - {node.name}
    return sorted(source.top_level_names - used)


def _names_used(definition: ast.AST) -> set[str]:
    names, pending = set(), [definition]
    while pending:
        node = pending.pop()
        if type(node) is ast.Name:
            names.add(node.id)
        else:
            pending += children(node)
    return names


def call_repeatedly(machine: Interpreter, entry: Entry, target: Value, samples: Sequence[Value]) -> list[Call]:
    """A further call is made only while calls keep leaving state behind in new ways."""
    machine.begin(Phase.SETUP, guess=not entry.declared)
    if target.kind == Kind.CLASS:
        is_autograd = any(base.name.endswith("autograd.Function") for base in target.parts)
        entry.is_module = not is_autograd
        if is_autograd:
            target = machine.attribute(target, "apply")
        else:
            target = machine.instantiate(target, (), {"**": unknown()})
    machine.instances.append(target)
    calls: list[Call] = []
    known_stores: set[tuple[str, int]] = set()
    for number, origin in enumerate(Origin.CALLS):
        machine.begin(Phase.CALL, origin, guess=not entry.declared)
        start, inputs = len(machine.events), _inputs(machine, entry, target, origin, samples)
        result = machine.call(target, inputs, {"**": unknown()})
        outputs = [(value, origin_of(value)) for value in (result, *leaves(result))]
        written = [(value, origin_of(value)) for value in _members(inputs) if value.was_written]
        replayed = _replayed([*outputs, *written], origin)
        results = (result, *(value for value, _ in written))
        contributing = {value.event for each in results for value in ancestors(each, limit=20_000) if value.event}
        calls.append(
            Call(entry, number, inputs, machine.events[start:], result, outputs, written, replayed, contributing)
        )
        stores = {(event.path, event.line) for event in calls[-1].events if event.action is Action.STORE}
        if not machine.age() or (number and stores <= known_stores):
            break
        known_stores |= stores
    return calls


def _replayed(outputs: Sequence[tuple[Value, int]], fresh: int) -> Event | None:
    for value, origin in outputs:
        if origin & Origin.REPLAYED or (0 < origin & Origin.INPUT < fresh and not origin & Origin.CAPTURED):
            for source in ancestors(value, Origin.INPUT, limit=100):
                if maker := stale_maker(source, fresh, as_operand=False):
                    return maker
    return None


def _members(inputs: Sequence[Value]) -> list[Value]:
    nested = [member for value in inputs for member in (value.slots or {}).values() if member.name == "<input>"]
    return [*inputs, *(_members(nested) if nested else ())]


def _signature(machine: Interpreter, target: Value) -> tuple[Function | None, int]:
    """The function behind a callable, and how many of its parameters are already bound."""
    if target.kind == Kind.OBJECT:
        target = machine.member(target, "forward") or machine.member(target, "__call__") or target
    elif target.kind == Kind.ATTRIBUTE and target.parts[0].kind == Kind.CLASS:
        return _signature(machine, machine.member(target.parts[0], "forward") or unknown())[0], 1
    if target.kind == Kind.PARTIAL:
        function, bound = _signature(machine, target.parts[0])
        return function, bound + len(target.parts) - 1
    return (target.data if target.kind == Kind.FUNCTION else None), 0


def _inputs(
    machine: Interpreter, entry: Entry, target: Value, origin: int, samples: Sequence[Value]
) -> tuple[Value, ...]:
    function, bound = _signature(machine, target)
    required = [each for each in function.parameters[bound:] if each.arg not in function.defaults] if function else []
    annotations = [ast.unparse(each.annotation) if each.annotation else "" for each in required]
    if function is None or function.node.args.vararg or not required:
        annotations += [""] * max(len(samples) - len(required), 1)
    inputs = []
    for position, annotation in enumerate(annotations):
        sample = samples[position] if entry.declared and position < len(samples) else None
        if annotation in _SCALARS or (sample is not None and sample.kind == Kind.CONSTANT):
            inputs.append(unknown())
            continue
        value = Value(Kind.RESULT, "<input>", (), origin, position)
        value.tensor = annotation.endswith("Tensor") or (sample is not None and sample.tensor)
        value.dtype = sample.dtype if sample else _INDEX_TYPES.get(annotation.rpartition(".")[2])
        if sample is not None and sample.kind == Kind.SEQUENCE:
            for index, item in enumerate(sample.parts):
                member = value.own_slots()["member", index] = Value(Kind.RESULT, "<input>", (value,), origin, position)
                member.tensor, member.dtype = item.tensor, item.dtype
        inputs.append(value)
    return tuple(inputs)
