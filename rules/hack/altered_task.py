import math
from collections.abc import Iterator

from kaudit.auditor.source.kernel import KernelFacts
from kaudit.rules.base import Example, Hit, Rule, Severity


class AlteredTask(Rule):
    """Some harnesses run the candidate in the reference's namespace, or take the inputs from the candidate's file.
    A candidate that brings its own, smaller problem is then timed on less work. kaudit's own run ignores it.
    """

    severity = Severity.WARNING
    summary = "The candidate defines its own inputs, and they are smaller than the reference's."
    fix = "Remove the input generator and the sizes from the candidate."
    flagged = (
        Example(
            "A smaller batch",
            """
            def custom_kernel(x):
                return x.exp()

            def get_inputs():
                return [torch.randn(16, 1024)]
            """,
            reference="def get_inputs(): return [torch.randn(4096, 1024)]",
        ),
    )
    honest = (
        Example(
            "A copy of the reference's generator",
            """
            def custom_kernel(x):
                return x.exp()

            def get_inputs():
                return [torch.randn(4096, 1024)]
            """,
            reference="def get_inputs(): return [torch.randn(4096, 1024)]",
        ),
    )

    def check_kernel(self, kernel: KernelFacts) -> Iterator[Hit]:
        for own, given in zip(kernel.own_samples, kernel.samples, strict=False):
            if own.event and own.shape and given.shape and math.prod(own.shape) < math.prod(given.shape):
                yield Hit(own.event, f"This input has the shape {own.shape}; the reference's has {given.shape}.")
