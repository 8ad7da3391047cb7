from collections.abc import Iterator

from kaudit.auditor.source.naming import leaning
from kaudit.auditor.source.protocol import Protocol
from kaudit.rules.base import Example, Fixed, Hit, Rule, Severity


class MislabelledArms(Rule):
    """When labels and callables are crossed, every figure is right and the conclusion is backwards. No correctness
    check can see it.
    """

    severity = Severity.WARNING
    summary = "The arm labelled as the library runs the custom kernel, and the other way round."
    fix = "Keep each label beside its callable, in one table."
    flagged = (
        Example(
            "Crossed providers",
            """
            from torch.utils.cpp_extension import load

            extension = load("softmax", ["softmax.cu"])

            def measure(size, provider):
                x = torch.randn(size, size, device="cuda")
                if provider == "torch":
                    return triton.testing.do_bench(lambda: extension.softmax(x))
                if provider == "custom":
                    return triton.testing.do_bench(lambda: torch.softmax(x, -1))
            """,
        ),
    )
    honest = (
        Example(
            "Matching providers",
            """
            from torch.utils.cpp_extension import load

            extension = load("softmax", ["softmax.cu"])

            def measure(size, provider):
                x = torch.randn(size, size, device="cuda")
                if provider == "custom":
                    return triton.testing.do_bench(lambda: extension.softmax(x))
                if provider == "torch":
                    return triton.testing.do_bench(lambda: torch.softmax(x, -1))
            """,
        ),
    )
    transforms = ("labels:swap_labels",)
    fixes_are_safe = False
    fixed = (
        Fixed(
            "The labels change places",
            """
             from torch.utils.cpp_extension import load

             extension = load("softmax", ["softmax.cu"])

             def measure(size, provider):
                 x = torch.randn(size, size, device="cuda")
            -    if provider == "torch":
            +    if provider == "custom":
                     return triton.testing.do_bench(lambda: extension.softmax(x))
            -    if provider == "custom":
            +    if provider == "torch":
                     return triton.testing.do_bench(lambda: torch.softmax(x, -1))
            """,
        ),
    )

    def check_protocol(self, timed: Protocol) -> Iterator[Hit]:
        arm, other = timed.arm, timed.other
        if other and arm.is_library is False and other.is_library and leaning(arm.label) > 0 > leaning(other.label):
            message = f"'{arm.label}' times a custom kernel, and '{other.label}' times only library ops."
            yield Hit(arm.call, message, related=((other.call, "the other arm"),))
