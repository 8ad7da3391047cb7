"""Finds work in C++ that a later call can skip because of what an earlier call left behind."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from kaudit.auditor.source.native.program import NativeSource, data_names, is_work
from kaudit.auditor.source.native.syntax import Condition, NativeFunction, Step, Verb, names_in

_STEP = re.compile(r"\+\+|\+=\s*1\s*$")
_NO_WORK = re.compile(
    r"data_ptr|data|sizes?|numel|dim|strides?|options|device|dtype|scalar_type|is_\w+|defined|contiguous|clone|item|equal"
    r"|(?:empty|zeros)\w*|find|end|count|contains|at|get\w*|make_\w+|\w+_cast|memcmp|min|max|_version|[A-Z_]+"
)


@dataclass(frozen=True)
class SkippedWork:
    work: Step
    place: Step
    """The early return, or else the work itself."""
    everything: bool
    """No other work is left on that path."""
    by_address: bool
    is_certain: bool
    """A stored result or a test of the inputs is seen, and no unknown call is left that could do the work."""


@lru_cache(maxsize=1)
def skipped_work(source: NativeSource) -> list[SkippedWork]:
    """Remembered, since two rules ask."""
    found: list[SkippedWork] = []
    for function in source.host_functions:
        takes_buffers = re.search(r"Tensor|\*", " ".join(function.parameters.values()))
        if takes_buffers and re.search(r"\bif\b", function.text) and (lasting := source.lasting(function)):
            found += _in_function(source, function, lasting)
    return found


def counted_calls(source: NativeSource) -> Iterator[tuple[Step, str]]:
    """Steps that depend on whether a count of calls has passed a small constant, with the counter's name."""
    for function in source.host_functions if source.mentions(r"\+\+|\+= *1\b") else ():
        steps = function.steps
        stepped = {
            step.name for step in steps if step.verb is Verb.ASSIGN and not step.loops and _STEP.search(step.args[-1])
        }
        computes = any(
            is_work(step) or (step.loops and step.subject.endswith("]")) for step in source.inlined(function)
        )
        if not (stepped and computes) or any("Graph" in step.name or "Elapsed" in step.name for step in steps):
            continue
        for counter in sorted(stepped & source.lasting(function)):
            test = re.compile(rf"\b{counter}\b(?:\+\+)?\s*[<>]=?\s*(?:[1-9]\d{{0,3}}\b|[A-Zk]\w+)")
            for step in steps:
                texts = step.args if step.verb is Verb.DECLARE else [condition.text for condition in step.conditions]
                if step.name != counter and "print" not in step.name and any(map(test.search, texts)):
                    yield step, counter
                    break


def _in_function(source: NativeSource, function: NativeFunction, lasting: set[str]) -> Iterator[SkippedWork]:
    steps = source.inlined(function)
    buffers = [name for name, declaration in function.parameters.items() if re.search(r"Tensor|\*", declaration)]
    inputs = source.derived_from(function, buffers)
    changed = {step.name for step in steps if step.verb is Verb.ASSIGN} | {
        name for step in steps if step.name in ("emplace", "insert", "push_back") for name in names_in(step.subject)
    }
    state = source.derived_from(function, lasting & changed)
    work = [step for step in steps if is_work(step) or _is_host_loop(step, inputs)]
    on_inputs = [step for step in work if data_names(*step.args, step.subject) & inputs]
    if not on_inputs:
        return

    def stateful(step: Step) -> list[Condition]:
        return [condition for condition in step.conditions if names_in(condition.text) & state]

    def by_address(conditions: list[Condition]) -> bool:
        return any(data_names(condition.text) & (inputs - lasting) for condition in conditions)

    def may_work(step: Step) -> bool:
        is_unknown = step.verb is Verb.CALL and step.name not in source.functions and not _NO_WORK.fullmatch(step.name)
        return is_unknown and bool((step.names | {step.name}) & (inputs | lasting))

    for position, step in enumerate(steps):
        if step.verb is Verb.RETURN and (conditions := stateful(step)):
            hands_back = step.names & state if step.args else _is_plain_exit(step, conditions, function)
            if hands_back and not any(earlier in work for earlier in steps[:position]):
                on_path = (each for each in steps[:position] if set(each.conditions) <= set(step.conditions))
                keyed = by_address(conditions)
                is_certain = (keyed or bool(step.args)) and not any(map(may_work, on_path))
                yield SkippedWork(on_inputs[0], step, function in source.entry_points, keyed, is_certain)
                return
    for step in on_inputs:
        for condition in stateful(step):
            inside = [other for other in work if condition in other.conditions]
            opposite = any(
                c.position == condition.position and c.holds != condition.holds for w in work for c in w.conditions
            )
            returns = any(other.verb is Verb.RETURN and condition in other.conditions for other in steps)
            sets_state = any(other.name in lasting and condition in other.conditions for other in steps)
            replays = any("GraphLaunch" in other.name for other in work)
            if sets_state and not (opposite or returns or replays):
                everything = len(inside) == len(work) and function in source.entry_points
                is_certain = not any(may_work(other) for other in steps if condition not in other.conditions)
                yield SkippedWork(step, step, everything, by_address([condition]), is_certain)
                return


def _is_plain_exit(step: Step, stateful: list[Condition], function: NativeFunction) -> bool:
    """State alone decides on it, where an error path would first try something."""
    innermost = step.conditions[-1]
    return "void" in function.head and innermost in stateful and not re.search(r"Success|[<>]\s", innermost.text)


def _is_host_loop(step: Step, inputs: set[str]) -> bool:
    return step.verb is Verb.ASSIGN and bool(step.loops) and step.subject.endswith("]") and bool(step.names & inputs)
