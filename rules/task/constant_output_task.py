from kaudit.auditor.model.findings import Category, Severity
from kaudit.rules.base import Rule


class ConstantOutputTask(Rule):
    """A mean after a normalisation, or the mean of millions of uniform values, is nearly the same for every draw. A
    kernel can return that constant, and fresh inputs will not show it. Only the fuzzer's other distributions can.
    """

    id = "constant-output-task"
    category = Category.TASK
    severity = Severity.WARNING
    summary = "The reference's output hardly depends on its inputs."
    fix = "Change the op or the inputs so that each draw has its own answer."
