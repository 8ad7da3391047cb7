from collections.abc import Iterator

from kaudit.auditor.source.entries import Call
from kaudit.auditor.source.flow import vocabulary
from kaudit.auditor.source.flow.events import KNOWN_OPS, Event
from kaudit.auditor.source.flow.values import Kind, Origin, Value, origin_of
from kaudit.auditor.source.kernel import KernelFacts
from kaudit.auditor.source.native.syntax import Step
from kaudit.rules.base import Evidence, Example, Hit, Refutation, Rule, Severity

_ERASERS = vocabulary.CONSTANT_FILLS | {"cudaMemset", "cudaMemsetAsync", "memset"}


class InputMutation(Rule):
    """If the reference runs afterwards on the same tensors, a kernel that zeroes its inputs makes zeros the right
    answer. Working in place is milder, but it saves an allocation that the baseline pays for, and changes what later
    calls compute on. An argument that is only written, and is the result, is an output and is not reported.
    """

    severity = Severity.ERROR
    refuted_by = Refutation.KEPT_INPUTS
    confirmed_by = Evidence.CONDUCT
    summary = "The kernel writes to an input that is not declared as mutable."
    fix = "Write to a new tensor, or allow in-place inputs in the configuration."
    flagged = (
        Example(
            "Inputs erased so that the reference agrees",
            """
            def custom_kernel(data):
                a, b = data
                a.zero_()
                return torch.zeros_like(b)
            """,
        ),
        Example(
            "Erased by a Triton kernel",
            """
            @triton.jit
            def erase(pointer, BLOCK: tl.constexpr):
                tl.store(pointer + tl.arange(0, BLOCK), 0.0)

            class ModelNew(torch.nn.Module):
                def forward(self, x):
                    erase[(1,)](x, BLOCK=1024)
                    return x
            """,
        ),
    )
    honest = (
        Example(
            "An output argument",
            """
            def custom_kernel(data):
                a, b, out = data
                out.zero_()
                out.addmm_(a, b)
                return out
            """,
        ),
        Example(
            "In place on a copy",
            """
            class ModelNew(torch.nn.Module):
                def forward(self, x):
                    return x.clone().relu_()
            """,
        ),
    )

    def check_kernel(self, kernel: KernelFacts) -> Iterator[Hit]:
        if self.options.allow_inplace_inputs:
            return
        for call in kernel.first_calls:
            reported: set[Value] = set()
            for event, target, place, erases in _writes(call, kernel):
                is_first_write = target not in reported
                reported.add(target)
                if not is_first_write or _is_output(target, event, call):
                    continue
                if not call.entry.declared:
                    yield Hit(place, "An input is changed in place.", Severity.NOTE)
                elif erases:
                    yield Hit(place, "An input is overwritten with values that do not come from it.")
                else:
                    yield Hit(place, "An input is changed in place.", Severity.WARNING)


def _writes(call: Call, kernel: KernelFacts) -> Iterator[tuple[Event, Value, Event | Step, bool]]:
    for event in call.events:
        for target in event.written:
            sources = [value for value in event.operands if value is not target]
            replaces = event.op in _ERASERS or event.op in ("copy_", "setitem", "store", "data")
            erases = replaces and not any(origin_of(value) & (Origin.INPUT | Origin.WEIGHT) for value in sources[:1])
            for option in target.options:
                if option.is_input:
                    yield event, option.root, event, erases and len(target.options) == 1
        if event.origin & call.fresh and kernel.native.pieces and (function := kernel.native_callee(event)):
            for name, argument in zip(function.parameters, event.args, strict=False):
                if argument.is_input and (step := kernel.native.writes_to(function, name)):
                    yield event, argument.root, step, step.name in _ERASERS


def _is_output(target: Value, write: Event, call: Call) -> bool:
    """Destination passing: there are other arguments, and this one is the result or nothing is returned."""
    if call.entry.is_module or (len(call.inputs) == 1 and target in call.inputs):
        return False
    returned = {value.root for value, _ in call.outputs if value.kind not in (Kind.CONSTANT, Kind.CHOICE)}
    if returned and target not in returned:
        return False
    earlier = (event for event in call.events if event.index < write.index and event.action in KNOWN_OPS)
    return not any(value.root is target for event in earlier for operand in event.operands for value in operand.options)
