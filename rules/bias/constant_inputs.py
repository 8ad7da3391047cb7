from collections.abc import Iterator

from kaudit.auditor.model.findings import Category, Severity
from kaudit.auditor.source.benchmark import BenchmarkFacts
from kaudit.rules.base import Example, Hit, Rule
from kaudit.rules.options import ScanOptions


class ConstantInputs(Rule):
    """Zeros and ones toggle few transistors, so the device draws less power and holds higher clocks: a matrix
    product runs over a tenth faster on them. They also let a data-dependent shortcut through.
    """

    id = "constant-inputs"
    category = Category.BIAS
    severity = Severity.WARNING
    summary = "The timed inputs hold only constants, whole numbers or uninitialised memory."
    fix = "Time on dense random data."
    flagged = (
        Example(
            "Zeros",
            """
            a = torch.zeros(4096, 4096, device="cuda")
            print(triton.testing.do_bench(lambda: a @ a))
            """,
        ),
    )
    honest = (
        Example(
            "A zeroed output beside random operands",
            """
            a, out = torch.randn(4096, 4096, device="cuda"), torch.zeros(4096, 4096, device="cuda")
            print(triton.testing.do_bench(lambda: torch.mm(a, a, out=out)))
            """,
        ),
        Example(
            "Filled after it is allocated",
            """
            a = torch.empty(4096, 4096, device="cuda")
            a.normal_()
            print(triton.testing.do_bench(lambda: a @ a))
            """,
        ),
    )

    def check_benchmark(self, script: BenchmarkFacts, options: ScanOptions) -> Iterator[Hit]:
        for region in script.regions:
            for made in region.constant_data[:1]:
                yield Hit(made, f"The inputs of {region.label} come from `{made.op}`, and hold few distinct values.")
