from kaudit.rules.base import Rule, Severity


class NewTask(Rule):
    """The base has no definition for a task that the change adds, so the change's own is used, under the base's
    policy. A reference that is wrong in the same way as the kernel, or slow on purpose, would pass.
    """

    severity = Severity.NOTE
    summary = "The change adds a task, and with it the reference."
    fix = "Read the reference and the inputs: do they state the real problem, and is the reference a fair baseline?"
