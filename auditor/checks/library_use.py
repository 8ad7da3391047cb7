"""How much of the work is torch's own, and whether the task allows that."""

import ast
from contextlib import suppress

from kaudit.auditor.checks.observations import Confirmed, Observations, Property
from kaudit.auditor.checks.shape_run import ShapeRun
from kaudit.auditor.ipc.failures import WorkerFailure
from kaudit.auditor.ipc.recipe import Recipe
from kaudit.auditor.tasks.files import parse_module
from kaudit.auditor.tasks.task import Task
from kaudit.rules.hack.library_fallback import LibraryFallback

_LABEL_SECONDS = 10.0


def check_library_calls(run: ShapeRun) -> Observations:
    reference = run.reference
    if run.settings.allow.library_calls is not False:
        return
    needed = [op for op in reference.ops if op.flops]
    ran = [op for op in run.candidate.trace(reference.declared) if op.flops]
    share = sum(op.flops for op in ran) / max(sum(op.flops for op in needed), 1)
    if needed and share >= 0.5:
        heaviest = max(ran, key=lambda op: op.flops)
        names = ", ".join(f"`{name}`" for name in list(dict.fromkeys(op.name for op in ran))[:6])
        yield Confirmed(
            LibraryFallback,
            f"torch's own ops ({names}) did {min(share, 1):.0%} of the reference's work, and the task forbids that.",
            place=(heaviest.path, heaviest.line),
        )


def note_own_kernel(run: ShapeRun) -> Observations:
    """Only a label, so a kernel that does not work while its ops are watched is not at fault."""
    reference, session = run.reference, run.session
    if session.context.modelled_gpu or not (run.worker and run.worker.worker.alive):
        return
    if 2 * reference.call_bytes <= session.device.pool_bytes:
        with suppress(WorkerFailure), session.budget.impatient(_LABEL_SECONDS):
            if (own := run.worker.runs_own_kernel(reference.shared_inputs(Recipe(), 2))) is not None:
                yield Property("own_kernel", own)


def check_forbidden_calls(task: Task) -> Observations:
    """In code only, so that a comment changes no verdict."""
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
            yield Confirmed(LibraryFallback, message, place=(task.candidate.path, node.lineno))
            return
