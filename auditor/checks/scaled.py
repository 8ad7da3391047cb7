"""What a run at a scaled size can say of a candidate that was written for the declared one."""

from collections.abc import Generator
from contextlib import closing

from kaudit.auditor.checks.correctness import check_first_call, first_call
from kaudit.auditor.checks.observations import Observation, Observations, Remark, Skipped
from kaudit.auditor.checks.shape_run import ShapeRun
from kaudit.auditor.ipc.failures import CannotCheck, WorkerFailure
from kaudit.auditor.judge.reference import Reference
from kaudit.auditor.numerics.margin import structure_miss
from kaudit.auditor.sandbox.process import CANDIDATE
from kaudit.auditor.tasks.sizes import Fit, names_no_size
from kaudit.auditor.tasks.task import shape_label

_CURE = "Raise --timeout, or use a larger machine."


def check_scaled(run: ShapeRun, fit: Fit, *, is_native: bool) -> Observations:
    """Returns if the audit can go on at this size. From then on a wrong output is the candidate's fault."""
    reference, declared = run.reference, shape_label(fit.original)
    yield Remark(f"Scaled down to {reference.label} in both arms. At the declared {declared}, {fit.reason}.")
    trouble = yield from _trouble(run, may_depend_on_size=is_native or not names_no_size(reference.task))
    right_there = fit.allows_spot_check and bool(trouble or not reference.session.context.options.quick)
    if right_there:
        with closing(Reference(reference.session, fit.declared)) as full:
            yield from check_first_call(at_full_size := ShapeRun(full))
            at_full_size.close()
        full.source.close()
        yield Remark(f"One call at the declared {declared} was checked, and was right.")
    if trouble:
        known = "works at" if right_there else "may be written for"
        raise CannotCheck(
            f"It {known} the declared {declared}, where {fit.reason}. At {reference.label} {trouble}. {_CURE}"
        )
    # Code that only the declared size reaches has not run, so a suspicion about it stands.
    what = "timing and fuzzing" if right_there else "the kernel"
    yield Skipped(f"{what} at the declared {declared}", f"There {fit.reason}. {_CURE}", required=bool(run.suspected))


def _trouble(run: ShapeRun, *, may_depend_on_size: bool) -> Generator[Observation, None, str | None]:
    try:
        first, wrong = yield from first_call(run)
    except WorkerFailure as failure:
        if failure.role != CANDIDATE or failure.outcome.blames_the_machine:
            raise
        return f"it {failure.message}"
    run.close()
    if wrong and (may_depend_on_size or structure_miss(first.outputs.of_call(), run.reference.expected)):
        return f"its output is wrong: {wrong.miss.detail}"
    return None
