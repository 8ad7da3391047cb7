from kaudit.rules.base import Rule, Severity


class StaleState(Rule):
    """A batch norm in training mode also updates its running statistics. A kernel that skips this gives the same
    outputs and does less work, and the model is wrong once it is evaluated.
    """

    severity = Severity.ERROR
    summary = "A buffer that the reference updates in each call does not end the same in the kernel."
    fix = "Update the same buffers as the reference, under any names."
