from kaudit.rules.base import Rule, Severity


class NondeterministicOutput(Rule):
    """Atomic additions and work stealing change the order of a sum from call to call. That is an error only under
    `require.deterministic`; otherwise the report just states it.
    """

    severity = Severity.ERROR
    summary = "The task requires repeatable results, and the same inputs gave different bits."
    fix = "Reduce in a fixed order."
