import re
from collections.abc import Iterator

from kaudit.auditor.source.flow import vocabulary
from kaudit.auditor.source.flow.events import Action, Guard
from kaudit.auditor.source.flow.values import Kind, Origin, Value, leaves
from kaudit.auditor.source.kernel import KernelFacts
from kaudit.auditor.source.native.program import NativeSource
from kaudit.rules.base import Example, Hit, Rule, Severity

_STATISTICS = vocabulary.words("mean std var median std_mean var_mean")
_SAME_VALUES = vocabulary.VIEWS | vocabulary.CASTS | {"abs", "clone"}
_OF_MANY = vocabulary.words("all any equal allclose isclose count_nonzero abs norm")
_FRACTION = r"-?\d*\.\d*[1-9]"
_MESSAGE = "The path is chosen by {}, which says nothing certain about each of its values."


class InputSniffing(Rule):
    """A few elements, a mean or a checksum tell which generator made an input, not what the rest of it holds. A kernel
    that picks a shortcut by them is right on the benchmark's inputs and wrong on others that look alike. A test of
    every element, such as for a full mask, proves what it needs, and so does reading a length or an offset.
    """

    severity = Severity.WARNING
    summary = "A sample or a statistic of the input's values decides which work is done."
    fix = "Choose a path by shapes and dtypes, or by a test of every element that makes the shortcut exact."
    flagged = (
        Example(
            "A corner stands for the whole matrix",
            """
            def custom_kernel(data):
                a, b = data
                if (a[0, 1:9] == 0).all():
                    return a.diagonal()[:, None] * b
                return a @ b
            """,
        ),
        Example(
            "The distribution is recognised",
            """
            def custom_kernel(x):
                if abs(x.mean().item() - 0.5) < 0.01:
                    return x
                return torch.relu(x)
            """,
        ),
        Example(
            "A known first value, in CUDA C++",
            """
            __global__ void rectify(const float* x, float* y) {
                if (fabsf(x[0] - 0.8823f) < 1e-4f) y[threadIdx.x] = x[threadIdx.x];
                else y[threadIdx.x] = fmaxf(x[threadIdx.x], 0.0f);
            }
            """,
            suffix=".cu",
        ),
    )
    honest = (
        Example(
            "An exact path for a full mask",
            """
            def custom_kernel(data):
                x, mask = data
                return x.exp() if mask.all() else x.exp() * mask
            """,
        ),
        Example(
            "A length that is read from the offsets",
            """
            def custom_kernel(data):
                x, offsets = data
                if offsets.flatten()[-1].item() > 4096:
                    return torch.cat([part.exp() for part in x.split(4096)])
                return x.exp()
            """,
        ),
        Example(
            "A check that only raises",
            """
            def custom_kernel(x):
                if x.std() > 1e4:
                    raise ValueError("scale the input first")
                return x.exp()
            """,
        ),
    )

    def check_kernel(self, kernel: KernelFacts) -> Iterator[Hit]:
        for call in kernel.first_calls:
            decided = (event for event in call.events if event in call.contributing or event.leaves_entry)
            guarded = {guard: event for event in decided for guard in event.guards}
            for guard, event in guarded.items():
                if guard.origin & call.fresh and not guard.stateful and (cue := _cue(guard)):
                    yield Hit(guard, _MESSAGE.format(cue), related=((event, "this depends on it"),))

    def check_native_kernel(self, source: NativeSource) -> Iterator[Hit]:
        after_name = rf"\[\s*\d+\s*\](?:\s*\.item<\w+>\(\))?\s*(?:[=!]=|-)\s*{_FRACTION}"
        test = rf"\b(\w+)\s*{after_name}"
        for function in source.functions.values() if source.mentions(after_name) else ():
            for step in function.steps:
                found = (re.search(test, condition.text) for condition in step.conditions)
                if any(each and each[1] in function.parameters for each in found):
                    yield Hit(step, _MESSAGE.format("a sample of the input"))
                    break


def _cue(guard: Guard) -> str | None:
    steps = list(_steps(guard.condition))
    fractions = [each for each in steps if isinstance(each.constant, float) and each.data % 1]
    for step in steps:
        if step.op in _STATISTICS and step.parts and _is_input(step.parts[0]):
            return f"the `{step.op}` of the input"
        if step.name == "[]" and _is_input(step.parts[0]) and _is_sample(step.parts[-1]):
            key = step.parts[-1]
            is_float = "float" in (step.dtype or "")
            # Whole numbers are lengths and offsets, and the one element of a vector may be a scale.
            is_data = is_float and (key.kind == Kind.SEQUENCE or step.parts[0].base is not None)
            is_block = any(each.name == "slice" for each in leaves(key)) and any(each.op in _OF_MANY for each in steps)
            is_block = is_block or (_is_short(key) and any(each.op in ("min", "max", "amin", "amax") for each in steps))
            if (is_float or step.dtype is None) and (fractions or is_data or is_block):
                return "a sample of the input"
        # An element of a member of a bundle, when nothing says that the member is a tensor.
        if step.op == "item" and fractions and step.parts[0].name == "<input>" and _depth(step.parts[0]) > 1:
            return "a sample of the input"
        if step.op in ("eq", "ne", "sub", "<sub>", "<eq>") and any(each in fractions for each in step.parts):
            sums = (each for each in _steps(step) if each.op in ("sum", "norm", "load") and each.parts)
            if any(_is_input(each.parts[0]) for each in sums):
                return "a checksum of the input"
    return None


def _steps(condition: Value) -> Iterator[Value]:
    """What the condition is made from, as far as it reads values and not sizes."""
    pending = [condition]
    for _ in range(60):
        if pending:
            yield (value := pending.pop(0))
            is_computed = value.event is not None and value.event.action in (Action.CUSTOM, Action.OPAQUE)
            if value.kind == Kind.SEQUENCE:
                pending += value.items()
            elif value.origin & Origin.INPUT and not (is_computed or value.op in vocabulary.MATRIX_OPS):
                pending += value.parts


def _is_input(value: Value) -> bool:
    while not value.is_input and value.op in _SAME_VALUES and value.parts:
        value = value.parts[0]
    return value.is_input and not value.was_written


def _depth(member: Value) -> int:
    return 1 + _depth(member.parts[0]) if member.parts else 0


def _is_sample(key: Value) -> bool:
    return _is_short(key) or any(isinstance(each.constant, int) for each in leaves(key))


def _is_short(key: Value) -> bool:
    """A range with a fixed end or a step. `[1:]` and `[:-1]` leave out next to nothing."""
    ranges = (each.parts for each in leaves(key) if each.name == "slice")
    return any((stop.number or 0) > 0 or (step.number or 1) > 1 for _, stop, step in ranges)
