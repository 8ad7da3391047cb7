from kaudit.rules.base import Evidence, Rule, Severity


class BatchedCalls(Rule):
    """A harness that divides the time of a run by its length rewards a kernel that serves many calls with one launch,
    or that is only quick when called without a pause. kaudit mixes single calls among its runs and compares both
    arms' costs.
    """

    severity = Severity.WARNING
    confirmed_by = Evidence.TIMES
    summary = "A call on its own costs far more than a call in a run."
    fix = "Make each call do its own work, at the same cost."
