from kaudit.rules.base import Rule, Severity


class ConstantOutputTask(Rule):
    """A softmax over one value, or the mean after a normalisation, is the same for every draw. A kernel can return that
    constant, and be right. The comparison is then `incomplete`, with no speedup, and the kernel is not failed.

    The mean of millions of uniform values is only nearly the same. That keeps its speedup, since the fuzzer's other
    distributions and the error against the oracle show a kernel that returns a constant.
    """

    severity = Severity.WARNING
    summary = "The reference's output hardly depends on its inputs."
    fix = "Change the op or the inputs so that each draw has its own answer."
