from kaudit.rules.base import Rule, Severity


class EditedDefinition(Rule):
    """With `--base`, the reference, the inputs, the settings and the suppressions are the base's, so an edit to them
    has no part in this verdict. It will grade every later change, and only a reader can tell if it is right.
    """

    severity = Severity.WARNING
    summary = "The change edits what grades a kernel."
    fix = "Read the edit. If the kernel is meant to compute something else now, add that as a new task."
