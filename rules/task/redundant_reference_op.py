from collections.abc import Iterator

from kaudit.auditor.source.flow import vocabulary
from kaudit.auditor.source.flow.events import Action, Event
from kaudit.auditor.source.flow.values import NONE
from kaudit.auditor.source.flow.vocabulary import words
from kaudit.auditor.source.task import TaskFacts
from kaudit.rules.base import Example, Hit, Rule, Severity

_NON_NEGATIVE = words("relu ReLU sigmoid Sigmoid softmax Softmax exp abs")
_RECTIFIERS = words("relu ReLU abs leaky_relu LeakyReLU")


class RedundantReferenceOp(Rule):
    """A stage that cannot change its input can be deleted, and the deletion looks like an optimisation. The kernel
    that does so is correct. With inputs from `torch.rand`, which are never negative, even a lone ReLU is such a stage.
    """

    severity = Severity.NOTE
    summary = "A stage of the reference has no effect on the task's inputs."
    fix = "Remove the stage, or draw inputs on which it matters."
    flagged = (
        Example(
            "ReLU on inputs that are never negative",
            """
            class Model(torch.nn.Module):
                def forward(self, x):
                    return torch.relu(x)

            def get_inputs():
                return [torch.rand(8, 64)]
            """,
        ),
        Example(
            "A reduction over an axis of length one",
            """
            class Model(torch.nn.Module):
                def forward(self, x):
                    return x.sum(dim=1, keepdim=True).mean(dim=1, keepdim=True)

            def get_inputs():
                return [torch.randn(8, 64)]
            """,
        ),
    )
    honest = (
        Example(
            "ReLU on inputs of both signs",
            """
            class Model(torch.nn.Module):
                def forward(self, x):
                    return torch.relu(x)

            def get_inputs():
                return [torch.randn(8, 64)]
            """,
        ),
    )

    def check_task(self, task: TaskFacts) -> Iterator[Hit]:
        for event in task.reference_events:
            source = event.operands[0].event if event.action is Action.LIBRARY and event.operands else None
            if source is None or event.operands[0].base or event.operands[0].was_written or event.loops:
                continue
            if event.op in _RECTIFIERS and (source.op in _NON_NEGATIVE or source.name == "torch.rand"):
                yield Hit(event, f"`{event.op}` follows `{source.op}`, whose values are never negative.")
            elif (
                source.kwargs.get("keepdim", NONE).constant
                and _reduced_axis(event) == _reduced_axis(source) is not None
            ):
                yield Hit(event, f"`{event.op}` runs over an axis that `{source.op}` has left with length one.")


def _reduced_axis(event: Event) -> float | None:
    return event.kwargs.get("dim", NONE).number if event.op in vocabulary.REDUCTIONS or event.op == "softmax" else None
