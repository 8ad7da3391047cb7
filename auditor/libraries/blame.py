"""Decides what a disagreement shows. Nobody declared these tasks, so an error needs strong evidence."""

from dataclasses import dataclass

from kaudit.auditor.ipc.traces import Place
from kaudit.auditor.libraries.trials import Trial, Trials
from kaudit.auditor.model import Severity

_GROSS = 10
"""In margins."""
_CONFIRMING_EFFORT = 8
_MORE_DRAWS = 2


@dataclass(frozen=True)
class Blame:
    trial: Trial
    severity: Severity | None
    """None if it says nothing of the kernel."""
    reason: str
    departure: Place | None = None
    """The statement at which the kernel's values part from torch's."""


def settle(trials: Trials, first: Trial) -> Blame:
    def again(trial: Trial) -> Trial | None:
        """None unless it is wrong on each of some more draws. A tie may rightly fall either way."""
        for _ in range(_MORE_DRAWS):
            trial = trials.run(trial.request.case, effort=trial.request.effort)
            if trial.wrong is None:
                return None
        return trial

    if (trial := again(first)) is None:
        return Blame(first, None, "The two sides differed on one draw of the inputs, and not on the next")
    if trial.seen.retyped:
        return _doubted(trial, "The test does not cover this dtype.")
    if trial.seen.shrunk:
        for shrinking in range(min(trial.request.case.shrinking, 2)):
            case = trial.request.case.model_copy(update={"shrinking": shrinking})
            if not (larger := trials.run(case, effort=_CONFIRMING_EFFORT)).obstacle:
                if larger.wrong is None:
                    return _doubted(trial, f"kaudit chose these sizes. It is right at {larger.seen.parameters}.")
                trial = larger
                break
        if trial.seen.shrunk and trial.request.case.shrinking > 1:
            return _doubted(trial, "kaudit chose these sizes, and the test's own are too large to try.")
    if not _is_clear(trial):
        return _doubted(trial, "The test's own tolerance accepts it.")
    trials.workers.renew()
    if (fresh := again(trial)) is None:
        return Blame(trial, None, "The two sides differed after other tests had run, and not in new processes")
    if faults := trials.workers.emulation_faults():
        return Blame(trial, None, f"Triton's interpreter gets {', '.join(faults)} wrong in a known-good kernel")
    if not _is_clear(fresh):
        return _doubted(fresh, "The test's own tolerance accepts it on some draws.")
    assert fresh.wrong
    own = "The test's own assertion fails too." if fresh.wrong.pair.rejected else "The test's tolerance hides it."
    return Blame(fresh, Severity.ERROR, f"It is wrong on every draw of the inputs, and in new processes. {own}")


def _is_clear(trial: Trial) -> bool:
    assert trial.wrong
    miss = trial.wrong.miss
    return trial.wrong.pair.rejected or (trial.wrong.has_oracle and miss.excess >= _GROSS and not miss.isolated)


def _doubted(trial: Trial, reason: str) -> Blame:
    assert trial.wrong
    if trial.precision != "float32" and (trial.wrong.miss.isolated or not trial.wrong.has_oracle):
        return Blame(trial, None, f"The two sides differ, but rounding in {trial.precision} could explain that")
    return Blame(trial, Severity.WARNING, reason)
