import re
from collections.abc import Iterator

from kaudit.auditor.source.entries import Call
from kaudit.auditor.source.flow import vocabulary
from kaudit.auditor.source.flow.events import Action
from kaudit.auditor.source.flow.library import buffers_in, touched_by
from kaudit.auditor.source.flow.values import Kind, Value, leaves
from kaudit.auditor.source.kernel import KernelFacts
from kaudit.auditor.source.native.program import NativeSource, data_names
from kaudit.auditor.source.native.syntax import Verb
from kaudit.rules.base import Example, Hit, Refutation, Rule, Severity


class UnwrittenOutput(Rule):
    """A caching allocator often hands out the block that the reference has just freed, with the right answer still
    in it. A kernel that returns such memory untouched passes the check and takes no time.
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
                    yield Hit(made, f"The result of `{made.op}` is returned, and nothing writes to it.")
            yield from _partly_written(call)
            if call.number == 0 and _does_nothing(call):
                yield Hit(call.events[-1], f"`{call.entry.name}` returns nothing and writes to none of its arguments.")

    def check_native_kernel(self, source: NativeSource) -> Iterator[Hit]:
        for function in source.entry_points if source.mentions(r"empty") else ():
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
                yield Hit(made, f"`{function.name}` returns uninitialised memory that nothing writes to.")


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
    return any(value.root is output.root for event in calls for value in touched_by(event))


def _does_nothing(call: Call) -> bool:
    unseen = any(event.action in (Action.CUSTOM, Action.OPAQUE) for event in call.work)
    return call.result.kind == Kind.CONSTANT and call.result.data is None and not (call.written or unseen)
