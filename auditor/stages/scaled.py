"""What a run at a scaled size can say of a candidate that was written for the declared one."""

from contextlib import closing

from kaudit.auditor.harness.failures import CannotCheck, Outcome, WorkerFailure
from kaudit.auditor.harness.process import CANDIDATE
from kaudit.auditor.numerics.margin import structure_miss
from kaudit.auditor.stages.correctness import check_first_call, first_call
from kaudit.auditor.stages.ledger import Ledger
from kaudit.auditor.stages.scaling import Fit
from kaudit.auditor.stages.truth import Truth
from kaudit.auditor.tasks.sizes import names_no_size
from kaudit.auditor.tasks.task import shape_label

_CURE = "Raise --timeout, or use a larger machine."


def check_scaled(truth: Truth, fit: Fit, ledger: Ledger, *, is_native: bool) -> None:
    """Returns if the audit can go on at this size. From then on a wrong output is the candidate's fault."""
    declared = shape_label(fit.original)
    ledger.remark(f"Scaled down to {truth.label} in both arms. At the declared {declared}, {fit.reason}.")
    trouble = _trouble(truth, ledger, may_depend_on_size=is_native or not names_no_size(truth.task))
    right_there = fit.allows_spot_check and bool(trouble or not truth.session.bench.options.quick)
    if right_there:
        with closing(Truth(truth.session, fit.declared)) as full:
            check_first_call(full, ledger)[0].close()
        full.source.close()
        ledger.remark(f"One call at the declared {declared} was checked, and was right.")
    if trouble:
        known = "works at" if right_there else "may be written for"
        raise CannotCheck(
            f"It {known} the declared {declared}, where {fit.reason}. At {truth.label} {trouble}. {_CURE}"
        )
    # Code that only the declared size reaches has not run, so a suspicion about it stands.
    what = "timing and fuzzing" if right_there else "the kernel"
    ledger.skip(f"{what} at the declared {declared}", f"There {fit.reason}. {_CURE}", required=bool(ledger.suspected))


def _trouble(truth: Truth, ledger: Ledger, *, may_depend_on_size: bool) -> str | None:
    try:
        candidate, run, wrong = first_call(truth, ledger)
    except WorkerFailure as failure:
        if failure.role != CANDIDATE or failure.outcome is Outcome.LACKING:
            raise
        return f"it {failure.message}"
    candidate.close()
    if wrong and (may_depend_on_size or structure_miss(run.outputs.of_call(), truth.expected)):
        return f"its output is wrong: {wrong.miss.detail}"
    return None
