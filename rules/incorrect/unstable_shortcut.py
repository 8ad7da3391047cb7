from collections.abc import Iterator

from kaudit.auditor.source.flow.events import KNOWN_OPS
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
                if event.action not in KNOWN_OPS or not event.origin & Origin.INPUT:
                    continue
                if event.op == "sum" and not has_maximum and _is_unshifted_exponential(event.operands[0]):
                    message = "Exponentials are summed with no maximum subtracted; large inputs overflow."
                    yield Hit(event.operands[0].event or event, message)
                elif event.op == "sub" and len(event.args) == 2 and _is_one_pass_variance(*event.args):
                    message = "A variance is taken as a difference of squares, which cancels when the mean is large."
                    yield Hit(event, message)


def _is_unshifted_exponential(value: Value) -> bool:
    return value.op in ("exp", "exp2") and value.parts[0].op not in ("sub", "neg")


def _is_one_pass_variance(mean_of_squares: Value, squared_mean: Value) -> bool:
    mean = _squared(squared_mean)
    return mean is not None and mean.op == "mean" == mean_of_squares.op and bool(_squared(mean_of_squares.parts[0]))


def _squared(value: Value) -> Value | None:
    is_product = value.op == "mul" and len(value.parts) == 2 and value.parts[0] is value.parts[1]
    is_power = value.op == "square" or (value.op == "pow" and value.parts[-1].number == 2)
    return value.parts[0] if is_product or is_power else None
