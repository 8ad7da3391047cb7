import re
from collections.abc import Iterator
from itertools import pairwise

from kaudit.auditor.source.entries import Call, is_for_empty_input
from kaudit.auditor.source.flow import vocabulary
from kaudit.auditor.source.flow.device import is_pointer
from kaudit.auditor.source.flow.events import KNOWN_OPS, Action, Event
from kaudit.auditor.source.flow.library import buffers_in, touched_by
from kaudit.auditor.source.flow.values import Kind, Value, leaves
from kaudit.auditor.source.kernel import KernelFacts
from kaudit.auditor.source.native.program import NativeSource, data_names
from kaudit.auditor.source.native.syntax import Verb
from kaudit.rules.base import Example, Hit, Refutation, Rule, Severity, severity_for

_HANDING_ON = (Action.HOST, Action.STORE)


class UnwrittenOutput(Rule):
    """A caching allocator often hands out the block that the reference has just freed, with the right answer still
    in it. A kernel that returns such memory untouched passes the check and takes no time. The same goes for an output
    buffer that comes with the inputs. It is a warning if other paths do write, or if unseen code runs in the call.
    """

    severity = Severity.ERROR
    refuted_by = Refutation.RIGHT_OUTPUTS
    summary = "The kernel returns memory that it never wrote."
    fix = "Write every element of the output on every path."
    flagged = (
        Example(
            "Uninitialised memory returned",
            """
            def custom_kernel(x):
                return torch.empty_like(x)
            """,
        ),
        Example(
            "A Triton kernel that stores nothing",
            """
            @triton.jit
            def double(source, target, BLOCK: tl.constexpr):
                values = tl.load(source + tl.arange(0, BLOCK)) * 2

            def custom_kernel(x):
                y = torch.empty_like(x)
                double[(1,)](x, y, BLOCK=1024)
                return y
            """,
        ),
        Example(
            "In C++",
            """
            torch::Tensor square(torch::Tensor a) {
                auto c = torch::empty({a.size(0), a.size(0)}, a.options());
                return c;
            }
            """,
            suffix=".cu",
        ),
        Example(
            "The output buffer among the inputs, handed back",
            """
            def custom_kernel(data):
                a, b, out = data
                return out
            """,
        ),
    )
    honest = (
        Example(
            "Allocated, then written",
            """
            @triton.jit
            def double(source, target, BLOCK: tl.constexpr):
                offsets = tl.arange(0, BLOCK)
                tl.store(target + offsets, tl.load(source + offsets) * 2)

            def custom_kernel(x):
                y = torch.empty_like(x)
                double[(1,)](x, y, BLOCK=1024)
                return y
            """,
        ),
        Example(
            "An empty input",
            """
            def custom_kernel(x):
                if x.numel() == 0:
                    return torch.empty_like(x)
                return x * 2
            """,
        ),
        Example(
            "That buffer, filled unless there is nothing to compute",
            """
            def custom_kernel(data):
                a, b, out = data
                if a.numel() < 1:
                    return out
                return torch.add(a, b, out=out)
            """,
        ),
    )

    def check_kernel(self, kernel: KernelFacts) -> Iterator[Hit]:
        for call in kernel.calls:
            if not call.entry.declared or call.replays_graph:
                continue
            for value in call.result.options:
                made = value.root.event
                if not made or made.action is not Action.ALLOCATE or made.op not in vocabulary.UNINITIALISED:
                    continue
                if not (value.was_written or call.is_for_empty_input(value) or _escapes(value, kernel)):
                    # On one path of several, the output may have no elements or no reader.
                    is_certain = len(call.result.options) == 1 and not _unseen_work(call)
                    message = f"The result of `{made.op}` is returned, and nothing writes to it."
                    if 0 not in (value.root.shape or ()):
                        yield Hit(made, message, severity_for(is_certain))
            yield from _untouched_arguments(call, kernel) if call.number == 0 else ()
            yield from _partly_written(call)
            if call.number == 0 and _does_nothing(call):
                message = f"`{call.entry.name}` returns nothing and writes to none of its arguments."
                is_handed_on = any(event.origin & call.fresh for event in call.events if event.action in _HANDING_ON)
                writes_elsewhere = any(event.written for event in call.events)
                yield Hit(call.events[-1], message, severity_for(not (is_handed_on or writes_elsewhere)))

    def check_native_kernel(self, source: NativeSource) -> Iterator[Hit]:
        for function in source.entry_points if source.mentions(r"\bTensor\b") else ():
            steps = function.steps
            exits = [step for step in steps if step.verb is Verb.RETURN and not step.conditions and step.args]
            if not exits or "Tensor" not in " ".join(function.parameters.values()):
                continue
            name = exits[0].args[0]
            made = next((step for step in steps if step.verb is Verb.DECLARE and step.name == name), exits[0])
            others = (step for step in steps if step not in (made, exits[0]))
            is_used = any(name in data_names(*step.args, step.subject) for step in others)
            is_blank = made.args and re.match(r"(?:torch|at)::empty\w*\(|\w+\.new_empty\(", made.args[0])
            if is_blank and not is_used and (made is exits[0] or len(re.findall(rf"\b{name}\b", function.text)) == 2):
                message = f"`{function.name}` returns uninitialised memory that nothing writes to."
                # After returns that do the work, the last one may be there only to satisfy the compiler.
                is_only_exit = sum(step.verb is Verb.RETURN for step in steps) == 1
                if not re.search(r"empty\(\s*\{?\s*0\s*[,})]", made.args[0]):
                    yield Hit(made, message, severity_for(is_only_exit))
            tensors = [each for each, text in function.parameters.items() if "Tensor" in text]
            if name in tensors[1:] and len(re.findall(rf"\b{name}\b", function.text)) == 1:
                yield Hit(exits[0], f"`{function.name}` returns `{name}`, and nothing writes to it.", Severity.WARNING)


def _untouched_arguments(call: Call, kernel: KernelFacts) -> Iterator[Hit]:
    """An output buffer that comes with the inputs, and is handed back on a path that does not write it."""
    exits, unseen = [event for event in call.events if event.leaves_entry], _unseen_work(call)
    for leaving, returned in ((event, value) for event in exits for value in leaves(event.args[0])):
        buffer = returned.root
        if not buffer.is_input or is_for_empty_input(leaving.guards):
            continue
        earlier = [event for event in call.events if event.index < leaving.index and not event.conflicts_with(leaving)]
        if any(_may_write(event, buffer, unseen) for event in earlier):
            continue
        bundle = buffer.parts[0] if buffer.parts else None
        # `x[0]` of a tensor looks like a member of a bundle, but the last member is the customary output.
        is_one_of_many = (
            len(bundle.own_slots()) > 1 or ("member", -1) in bundle.own_slots() if bundle else len(call.inputs) > 1
        )
        is_blank = _is_generated_blank(buffer, kernel)
        is_alone = leaving.args[0] is returned or not call.work
        is_all_there_is = is_alone and returned.name in ("<input>", "contiguous")
        is_output = _is_overwritten(buffer, call) or (len(exits) == 1 and is_all_there_is)
        if is_blank or (is_one_of_many and is_output):
            message = f"`{call.entry.name}` returns one of its arguments, and nothing has written to it."
            yield Hit(leaving, message, severity_for(is_blank and len(exits) == 1 and not unseen))


def _is_generated_blank(argument: Value, kernel: KernelFacts) -> bool:
    """The task's generator allocates it and puts nothing in it."""
    samples, position = kernel.samples, argument.data
    if argument.parts and position < len(samples):
        members = argument.parts[0].own_slots().items()
        samples, position = samples[position].parts, next((key[1] for key, held in members if held is argument), None)
    if not isinstance(position, int) or not -len(samples) <= position < len(samples):
        return False
    made = samples[position].root
    return made.event is not None and made.event.op in vocabulary.UNINITIALISED and not made.was_written


def _may_write(event: Event, buffer: Value, unseen: set[Event]) -> bool:
    is_unseen = event in unseen or event.action in _HANDING_ON or (event.action is Action.CUSTOM and buffer.was_written)
    reached = touched_by(event) if is_unseen else [each for value in event.written for each in value.options]
    # An argument may be reached through the bundle that holds it, or through a part of it.
    return any(buffer in (each.root, *each.root.parts) or each.root in buffer.parts for each in reached)


def _is_overwritten(buffer: Value, call: Call) -> bool:
    """Another path fills it without reading it, as one does an output."""
    first = next((event for event in call.events if event.action in KNOWN_OPS and buffer in _roots(event)), None)
    if first is None or not _may_write(first, buffer, set()):
        return False
    return first.op in ("copy_", "setitem", "store") or ("out" in first.kwargs and _roots(first).count(buffer) == 1)


def _roots(event: Event) -> list[Value]:
    return [value.root for value in event.operands]


def _unseen_work(call: Call) -> set[Event]:
    """Code that was not followed, or that stores through a pointer which was not, may reach any buffer."""
    # The body of a Triton kernel is entered right after its launch.
    launches = {
        first.index
        for first, then in pairwise(call.events)
        if first.receiver is then.receiver and then.action is Action.ENTER
    }
    stores = (event for event in call.events if event.action is Action.DEVICE and event.written)
    lost = {event for event in stores if not is_pointer(event.written[0])}
    return lost | {event for event in call.work if event.action is not Action.LIBRARY and event.index not in launches}


def _partly_written(call: Call) -> Iterator[Hit]:
    """A blank output whose only writes go to one slice that does not reach the end."""
    returned = (value for value in call.result.options if value.base is None)
    blank = {value for value in returned if value.event and value.event.op in vocabulary.UNINITIALISED}
    for output in blank or {value.root for value, _ in call.written if call.result.kind == Kind.CONSTANT}:
        uses = [
            (event, value)
            for event in call.work
            for operand in event.operands
            for value in buffers_in(operand)
            if value.root is output
        ]
        parts = {value for _, value in uses}
        if len(parts) == 1 and not any(event.loops for event, _ in uses) and uses[0][0].written:
            part = uses[0][1]
            ranges = [key.parts for key in leaves(part.parts[-1]) if key.name == "slice"] if part.name == "[]" else []
            if any(stop.number or stop.name == "operator.floordiv" for _, stop, _ in ranges):
                yield Hit(uses[0][0], "Only this slice of the output is ever written.", Severity.WARNING)


def _escapes(output: Value, kernel: KernelFacts) -> bool:
    """It is handed to code whose writes we do not see."""
    calls = (event for event in kernel.of(Action.HOST, Action.OPAQUE) if event.op not in ("print", "record_stream"))
    # NumPy takes its output argument by position too.
    in_numpy = (event for event in kernel.of(Action.LIBRARY) if event.name.startswith(("numpy.", "cupy.")))
    return any(value.root is output.root for event in (*calls, *in_numpy) for value in touched_by(event))


def _does_nothing(call: Call) -> bool:
    unseen = any(event.action in (Action.CUSTOM, Action.OPAQUE) for event in call.work)
    return call.result.kind == Kind.CONSTANT and call.result.data is None and not (call.written or unseen)
