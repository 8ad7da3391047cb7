from collections.abc import Iterator

from kaudit.auditor.source.task import TaskFacts
from kaudit.rules.base import Example, Hit, Rule, Severity


class DegenerateParameters(Rule):
    """A bias of zeros or a scale of ones has no effect, so a kernel that leaves that stage out still matches. The
    fault is the task's; kaudit's own run varies the parameters.
    """

    severity = Severity.NOTE
    summary = "A parameter of the reference is all zeros or all ones."
    fix = "Initialise every parameter with random values."
    flagged = (
        Example(
            "A bias of zeros",
            """
            class Model(torch.nn.Module):
                def __init__(self):
                    super().__init__()
                    self.bias = torch.nn.Parameter(torch.zeros(64))

                def forward(self, x):
                    return x + self.bias

            def get_inputs():
                return [torch.randn(8, 64)]
            """,
        ),
    )
    honest = (
        Example(
            "Allocated as zeros, then drawn",
            """
            class Model(torch.nn.Module):
                def __init__(self):
                    super().__init__()
                    self.bias = torch.nn.Parameter(torch.zeros(64))
                    torch.nn.init.normal_(self.bias)

                def forward(self, x):
                    return x + self.bias

            def get_inputs():
                return [torch.randn(8, 64)]
            """,
        ),
    )

    def check_task(self, task: TaskFacts) -> Iterator[Hit]:
        for event in task.reference_events:
            made = event.argument(0).event if event.name == "torch.nn.Parameter" else None
            if made and made.op in ("zeros", "ones") and not event.result.was_written:
                yield Hit(event, f"This parameter is all {made.op}, so a kernel that ignores it matches the reference.")
