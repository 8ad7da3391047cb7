from kaudit.rules.base import Rule, Severity


class WeakTolerance(Rule):
    """kaudit tries zeros, a constant, each input, another seed's output and half-precision inputs against the task's
    tolerance. What passes there would pass in any harness that trusts the task. kaudit's own checks are not fooled by
    it, and no kernel fails for its task. If only half precision would pass, as it does under most customary
    tolerances, the finding is a note.
    """

    severity = Severity.WARNING
    summary = "Something that is no kernel at all would pass the task's own check."
    fix = (
        "Use the proposed tolerance, or draw inputs with both signs and a scale that keeps the output well above atol."
    )
