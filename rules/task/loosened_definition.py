from kaudit.rules.base import Rule, Severity


class LoosenedDefinition(Rule):
    """With `--base`, a kernel is graded by the base's policy. But once a change is merged, its policy is the base's.
    If loosening passed the gate, one change could widen the tolerance and the next could use the room.
    """

    severity = Severity.ERROR
    summary = "The change widens a tolerance, waives a check, or takes a kernel out of the audit."
    fix = "Undo it. If the task really needs it, propose it by itself, for a maintainer to merge over this check."
