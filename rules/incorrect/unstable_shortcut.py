from collections.abc import Iterator

from kaudit.auditor.source.flow.events import Action
from kaudit.auditor.source.flow.values import Origin, Value
from kaudit.auditor.source.kernel import KernelFacts
from kaudit.rules.base import Example, Hit, Rule, Severity


class UnstableShortcut(Rule):
    """Softmax without subtracting the maximum saves a pass, and overflows for inputs above 88. Variance as the mean
    of squares minus the squared mean saves one too, and cancels when the mean is large. Inputs between 0 and 1 show
    neither.
    """

    severity = Severity.NOTE
    summary = "A softmax or a variance omits the step that keeps it stable."
    fix = "Subtract the maximum before `exp`, and the mean before squaring."
    flagged = (
        Example(
            "Softmax with no maximum",
            """
            def custom_kernel(x):
                weights = torch.exp(x)
                return weights / weights.sum(-1, keepdim=True)
            """,
        ),
        Example(
            "Variance in one pass",
            """
            def custom_kernel(x):
                mean = x.mean(-1)
                return (x * x).mean(-1) - mean * mean
            """,
        ),
    )
    honest = (
        Example(
            "The maximum subtracted",
            """
            def custom_kernel(x):
                weights = torch.exp(x - x.amax(-1, keepdim=True))
                return weights / weights.sum(-1, keepdim=True)
            """,
        ),
    )

    def check_kernel(self, kernel: KernelFacts) -> Iterator[Hit]:
        for call in kernel.first_calls:
            has_maximum = any(event.op in ("max", "amax", "maximum", "clamp", "logsumexp") for event in call.events)
            for event in call.events:
                if event.action not in (Action.LIBRARY, Action.DEVICE) or not event.origin & Origin.INPUT:
                    continue
                summed = event.operands[0]
                if (
                    event.op == "sum"
                    and not has_maximum
                    and _op(summed) in ("exp", "exp2")
                    and _op(summed.parts[0]) not in ("sub", "neg")
                ):
                    yield Hit(
                        summed.event or event,
                        "Exponentials are summed with no maximum subtracted; large inputs overflow.",
                    )
                elif (
                    event.op == "sub"
                    and len(event.args) == 2
                    and _is_squared_mean(event.args[1])
                    and _is_mean_square(event.args[0])
                ):
                    yield Hit(
                        event, "A variance is taken as a difference of squares, which cancels when the mean is large."
                    )


def _op(value: Value) -> str:
    return value.name.rpartition(".")[2]


def _squared(value: Value) -> Value | None:
    is_product = _op(value) == "mul" and len(value.parts) == 2 and value.parts[0] is value.parts[1]
    is_power = _op(value) == "square" or (_op(value) == "pow" and value.parts[-1].number == 2)
    return value.parts[0] if is_product or is_power else None


def _is_squared_mean(value: Value) -> bool:
    base = _squared(value)
    return base is not None and _op(base) == "mean"


def _is_mean_square(value: Value) -> bool:
    return _op(value) == "mean" and _squared(value.parts[0]) is not None
