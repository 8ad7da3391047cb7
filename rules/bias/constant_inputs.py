from collections.abc import Iterator

from kaudit.auditor.source.protocol import Protocol
from kaudit.rules.base import Example, Fixed, Hit, Rule, Severity


class ConstantInputs(Rule):
    """Zeros and ones toggle few transistors, so the device draws less power and holds higher clocks: a matrix
    product runs over a tenth faster on them. They also let a data-dependent shortcut through.
    """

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
    transforms = ("inputs:random_inputs",)
    fixes_are_safe = False
    fixed = (
        Fixed(
            "Random values for zeros",
            """
            -a = torch.zeros(4096, 4096, device="cuda")
            +a = torch.randn(4096, 4096, device="cuda")
             print(triton.testing.do_bench(lambda: a @ a))
            """,
        ),
    )

    def check_protocol(self, timed: Protocol) -> Iterator[Hit]:
        if timed.may_be_candidate and (step := timed.arm.constant_inputs):
            yield Hit(step.place, f"The inputs of {timed.arm.name} {step.what}, and hold few distinct values.")
