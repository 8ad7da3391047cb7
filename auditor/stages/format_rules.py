"""What a task's format asks for beside the timed shapes."""

import ast
from contextlib import closing

from kaudit.auditor.stages.correctness import check_first_call
from kaudit.auditor.stages.groundwork import Groundwork
from kaudit.auditor.stages.ledger import Ledger
from kaudit.auditor.stages.observed import Progress
from kaudit.auditor.stages.scaled import check_scaled
from kaudit.auditor.stages.truth import Truth
from kaudit.auditor.tasks.files import parse_module
from kaudit.auditor.tasks.task import shape_label

_CHECKING_SHARE = 0.25


def check_forbidden_calls(ledger: Ledger) -> None:
    """In code only, so that a comment changes no verdict."""
    task = ledger.task
    for node in ast.walk(parse_module(task.root / task.candidate.path)) if task.forbidden else ():
        match node:
            case ast.ImportFrom():
                names = [f"{node.module}.{alias.name}" for alias in node.names]
            case ast.Import() | ast.Attribute() | ast.Name():
                names = [ast.unparse(node)]
            case _:
                continue
        if used := next((word for word in task.forbidden for name in names if word in name), None):
            message = f"It uses `{used}`, which the task forbids."
            ledger.confirm("library-fallback", message, place=(task.candidate.path, node.lineno))
            return


def check_other_shapes(groundwork: Groundwork, ledger: Ledger, progress: Progress, *, is_native: bool) -> None:
    session = groundwork.session
    shapes, budget = session.task.checked_shapes, session.budget
    for done, shape in enumerate(shapes):
        if budget.remaining() < (1 - _CHECKING_SHARE) * budget.seconds:
            check = f"the output at {len(shapes) - done} of the task's shapes, from {shape_label(shape)} on"
            ledger.skip(check, "They did not fit into the time. Raise --timeout.")
            shapes = shapes[:done]
            break
        progress(f"checking outputs at {shape_label(shape)}")
        fit = groundwork.fit(shape, timed=False)
        with closing(Truth(session, fit.shape)) as truth:
            if fit.is_scaled:
                check_scaled(truth, fit, ledger, is_native=is_native)
            check_first_call(truth, ledger)
        session.end_workers()
    if shapes:
        ledger.remark(f"At {len(shapes)} more of the task's shapes, the output was checked and not timed.")
