from kaudit.rules.base import Rule, Severity


class CandidateCrash(Rule):
    """A kernel that does not return a result has none to check, whatever it printed. The message gives the exception
    or the signal, and the line where Python knows one. A missing package, toolchain or GPU is not the kernel's fault,
    and makes the verdict `incomplete` instead.
    """

    severity = Severity.ERROR
    summary = "The kernel raises, crashes, hangs or exits on valid inputs."
    fix = "Make the kernel return a result for the task's inputs."
