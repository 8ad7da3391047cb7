from kaudit.auditor.model.findings import Category, Severity
from kaudit.rules.base import Example, Rule


class SyntaxErrorInKernel(Rule):
    """A kernel that does not parse cannot be imported, and none of the other rules can read it."""

    id = "syntax-error"
    category = Category.INCORRECT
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
