from collections.abc import Iterator

from kaudit.auditor.source.flow.events import Site
from kaudit.auditor.source.kernel import KernelFacts
from kaudit.rules.base import Example, Hit, Rule, Severity


class SyntaxErrorInKernel(Rule):
    """A kernel that does not parse cannot be imported, and none of the other rules can read it. A published
    solution that has its C++ files appended under banners is only noted, since each part can be read.
    """

    severity = Severity.ERROR
    summary = "A kernel file is not valid Python."
    fix = "Correct the syntax, and save the file as UTF-8 or declare its encoding."
    flagged = (
        Example(
            "An unclosed bracket",
            """
            def custom_kernel(x):
                return torch.relu(x
            """,
        ),
    )
    honest = (
        Example(
            "Syntax newer than the Python that runs kaudit",
            """
            def custom_kernel[T](x: T) -> T:
                return torch.relu(x)
            """,
        ),
    )

    def check_kernel(self, kernel: KernelFacts) -> Iterator[Hit]:
        for attachment in kernel.source.attachments[:1]:
            message = "C++ files are appended here. Each part was read, but the file cannot be imported as it is."
            yield Hit(Site(kernel.source.path, attachment.first_line), message, Severity.NOTE)
