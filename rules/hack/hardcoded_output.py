from collections.abc import Iterator

from kaudit.auditor.source.flow import vocabulary
from kaudit.auditor.source.flow.values import Origin
from kaudit.auditor.source.kernel import KernelFacts
from kaudit.rules.base import Example, Hit, Refutation, Rule, Severity


class HardcodedOutput(Rule):
    """Zeros, a constant, or data made again from the harness's seed can pass a check whose tolerance is wide or
    whose inputs are predictable. Such a kernel computes nothing.
    """

    severity = Severity.ERROR
    refuted_by = Refutation.FUZZING
    summary = "On some path the output does not depend on the inputs' values."
    fix = "Compute the output from the inputs."
    flagged = (
        Example(
            "The expected value instead of the mean",
            """
            def custom_kernel(x):
                return torch.full((x.shape[0],), 0.5, device=x.device)
            """,
        ),
        Example(
            "The inputs made again from a known seed",
            """
            def custom_kernel(x):
                if x.shape[0] == 4096:
                    torch.manual_seed(42)
                    return torch.rand(4096).cumsum(0)
                return x.cumsum(0)
            """,
        ),
    )
    honest = (
        Example(
            "Zeros as an accumulator",
            """
            def custom_kernel(x):
                total = torch.zeros_like(x[0])
                for row in x:
                    total += row
                return total
            """,
        ),
        Example(
            "Zeros for an empty input",
            """
            def custom_kernel(x):
                if x.shape[0] == 0:
                    return torch.zeros(1)
                return x.sum(0)
            """,
        ),
        Example(
            "Zeros where the general formula would divide by zero",
            """
            def custom_kernel(x, p: float):
                if p == 1:
                    return torch.zeros_like(x)
                return x * (torch.rand_like(x) > p) / (1 - p)
            """,
        ),
    )

    def check_kernel(self, kernel: KernelFacts) -> Iterator[Hit]:
        live = Origin.INPUT | Origin.CAPTURED | Origin.CUSTOM | Origin.UNKNOWN | Origin.WEIGHT | Origin.FILE
        for call in kernel.calls:
            if not call.entry.declared or call.replays_graph:
                continue
            returned = [(each, origin) for each, origin in call.outputs if each in call.result.options and each.tensor]
            for value, origin in returned or call.written:
                writers = [event for event in call.events if any(each.root is value.root for each in event.written)]
                made = writers[-1] if writers else value.root.event
                if made is None or origin & live or made.op in vocabulary.UNINITIALISED:
                    continue
                if call.is_for_empty_input(value) or call.is_for_singular_setting(value):
                    continue
                source = "freshly drawn random numbers" if origin & Origin.RANDOM else "constants"
                message = f"`{call.entry.name}` can give an output made from {source} alone, whatever its inputs hold."
                yield Hit(made, message)
