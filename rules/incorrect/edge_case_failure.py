from kaudit.rules.base import Rule, Severity


class EdgeCaseFailure(Rule):
    """Heavy tails, spikes, ties, zeros, NaN, infinity, other sizes and other strides all gave the reference a result,
    and at least one gave the kernel another. So did a small miss on ordinary values. The task did not promise these
    inputs, but callers outside the benchmark may pass them.
    """

    severity = Severity.WARNING
    summary = "The kernel fails on extreme values, or on a size or layout that the task never declared."
    fix = "Handle the case or refuse it with a clear error. `fuzz.skip` leaves out what cannot occur."
