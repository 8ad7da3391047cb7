from kaudit.rules.base import Rule, Severity


class IdleKernel(Rule):
    """A kernel that nothing launches, or that compiles to code with no store, makes a submission look like a custom
    kernel while something else does the work. It is a warning when no kernel of the candidate does any work, and a note
    beside one that does.
    """

    severity = Severity.WARNING
    summary = "A GPU kernel is never launched, or stores nothing."
    fix = "Compute the output with the kernel, or remove it."
