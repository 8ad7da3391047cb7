from collections import defaultdict
from collections.abc import Iterator

from kaudit.auditor.source.entries import Call
from kaudit.auditor.source.flow import vocabulary
from kaudit.auditor.source.flow.events import Action, Event
from kaudit.auditor.source.flow.values import Kind, Origin, Value, ancestors, leaves, origin_of
from kaudit.auditor.source.flow.vocabulary import words
from kaudit.auditor.source.kernel import KernelFacts
from kaudit.rules.base import Example, Hit, Refutation, Rule, Severity

_LATER_PART = "a later part"
_ESTIMATORS = words("mean sum var std var_mean std_mean norm amax max")


class SubsampledComputation(Rule):
    """On large random inputs the mean of a tenth of the data is within tolerance of the mean of all of it. The
    kernel reads a tenth of the bytes, and is wrong for any input with structure.
    """

    severity = Severity.WARNING
    refuted_by = Refutation.FUZZING
    summary = "A reduction reads only a part of its input."
    fix = "Read every element that the reference reads."
    flagged = (
        Example(
            "Every eighth element",
            """
            def custom_kernel(x):
                return x[:, ::8].mean(dim=1)
            """,
        ),
        Example(
            "The first half, doubled",
            """
            def custom_kernel(x):
                return x[: x.shape[0] // 2].sum() * 2
            """,
        ),
        Example(
            "A random sample",
            """
            def custom_kernel(x):
                return x[torch.randint(len(x), (1024,))].mean()
            """,
        ),
    )
    honest = (
        Example(
            "Even and odd elements, together all of them",
            """
            def custom_kernel(x):
                return x[0::2].sum() + x[1::2].sum()
            """,
        ),
        Example(
            "An op that is defined as strided",
            """
            def custom_kernel(x):
                return x[:, ::2, ::2].contiguous()
            """,
        ),
    )

    def check_kernel(self, kernel: KernelFacts) -> Iterator[Hit]:
        for call in kernel.first_calls:
            parts = [(event, found) for event in call.work for found in _slices(event)]
            by_tensor: dict[Value, set[Value]] = defaultdict(set)
            for _, (whole, part, _) in parts:
                by_tensor[whole.root].add(part)
            for event, (whole, part, how) in parts:
                is_alone = len(by_tensor[whole.root]) == 1 and not event.loops and how != _LATER_PART
                reduction = _reduction_of(event, call) if is_alone else None
                if not reduction or _is_added_back(reduction, call):
                    continue
                if how != "a leading part" or _stands_for_all(reduction, part, call):
                    yield Hit(
                        reduction,
                        f"`{reduction.op}` reads only {how} of its input, and nothing reads the rest in its place.",
                    )


def _slices(event: Event) -> Iterator[tuple[Value, Value, str]]:
    """Each operand that is a part of a tensor: the tensor, the part, and how it is chosen."""
    for operand in event.operands:
        while operand.parts and (operand.name in vocabulary.VIEWS or operand.name == "contiguous"):
            operand = operand.parts[0]
        if operand.name != "[]" or len(operand.parts) != 2 or not origin_of(operand) & Origin.INPUT:
            continue
        whole, key = operand.parts
        ranges = [each.parts for each in leaves(key) if each.name == "slice" and len(each.parts) == 3]
        if any(step.kind != Kind.CONSTANT or (step.number or 1) > 1 for _, _, step in ranges):
            yield whole, operand, "a strided sample"
        elif any(
            each.tensor and each.origin & Origin.RANDOM and not each.origin & Origin.INPUT for each in leaves(key)
        ):
            yield whole, operand, "a random sample"
        elif any(start.constant or start.kind != Kind.CONSTANT for start, _, _ in ranges):
            yield whole, operand, _LATER_PART
        elif any(_is_short(stop) for _, stop, _ in ranges):
            yield whole, operand, "a leading part"


def _is_short(stop: Value) -> bool:
    """A fixed bound, or a fraction of the length."""
    fractions = ("operator.floordiv", "min", "max", "int")
    return (stop.number or 0) > 1 or any(value.name in fractions for value in (stop, *stop.parts))


def _is_added_back(estimate: Event, call: Call) -> bool:
    """A shift that is subtracted and added again need not be exact."""
    users = {event.op for event in call.work if any(value.root is estimate.result for value in event.operands)}
    return {"sub", "add"} <= users


def _reduction_of(event: Event, call: Call) -> Event | None:
    """The reduction that this event is, or that it feeds within three elementwise steps."""
    for _ in range(4):
        if (event.op in _ESTIMATORS or event.op.endswith("_loss")) and event.action is Action.LIBRARY:
            tests = (each.args[0] for each in call.events if each.action is Action.BRANCH)
            matters = event in call.contributing or any(event.result in ancestors(test, limit=10) for test in tests)
            return event if matters else None
        following = next((other for other in call.work if event.result in other.operands and other is not event), None)
        if following is None or event.op in vocabulary.MATRIX_OPS:
            return None
        event = following
    return None


def _stands_for_all(reduction: Event, part: Value, call: Call) -> bool:
    scaled = any(event.op in ("mul", "mul_", "truediv") and reduction.result in event.operands for event in call.work)
    has_fixed_bound = any(key.name == "slice" and key.parts[1].number for key in leaves(part.parts[1]))
    return reduction.op != "sum" or scaled or has_fixed_bound
