import re
from collections.abc import Iterator

from kaudit.auditor.model.findings import Category, Severity
from kaudit.auditor.source.benchmark import BenchmarkFacts
from kaudit.auditor.source.flow.events import Action
from kaudit.auditor.source.timing.regions import Region
from kaudit.rules.base import Example, Hit, Rule
from kaudit.rules.options import ScanOptions

_LIBRARY_LABEL = re.compile(r"(?i)(?:py)?torch|eager|native|cublas|cudnn")
_CUSTOM_LABEL = re.compile(r"(?i)triton|custom|ours|cuda[_ -]kernel")


class MislabelledArms(Rule):
    """When labels and callables are crossed, every figure is right and the conclusion is backwards. No correctness
    check can see it.
    """

    id = "mislabelled-arms"
    category = Category.BIAS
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

    def check_benchmark(self, script: BenchmarkFacts, options: ScanOptions) -> Iterator[Hit]:
        labelled = [(label, region) for region in script.regions if (label := _label(region))]
        as_library = [
            (label, region)
            for label, region in labelled
            if _LIBRARY_LABEL.fullmatch(label) and any(event.action is Action.CUSTOM for event in region.work)
        ]
        as_custom = [
            (label, region)
            for label, region in labelled
            if _CUSTOM_LABEL.fullmatch(label) and all(event.action is Action.LIBRARY for event in region.work)
        ]
        if as_library and as_custom:
            message = f"'{as_library[0][0]}' times a custom kernel, and '{as_custom[0][0]}' times only library ops."
            yield Hit(as_library[0][1].place, message, related=((as_custom[0][1].place, "the other arm"),))


def _label(region: Region) -> str | None:
    tests = (guard.condition for guard in reversed(region.start.guards) if guard.holds)
    return next((test.parts[1].text for test in tests if test.name == "operator.eq"), None)
