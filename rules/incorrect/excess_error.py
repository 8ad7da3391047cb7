from kaudit.rules.base import Rule, Severity


class ExcessError(Rule):
    """The error against fp64 is more than 32 times the reference's own, and no probe showed a narrower type. A long
    sequential sum or a polynomial approximation does this honestly, so a ratio alone fails nobody.
    """

    severity = Severity.WARNING
    summary = "The output is within the margin, but much less accurate than the reference's."
    fix = "Accumulate in blocks or in a wider type, or accept the error with `allow.lower_precision`."
