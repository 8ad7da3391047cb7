from kaudit.rules.base import Rule, Severity


class RegisterSpill(Rule):
    """A thread has at most 255 registers, and fewer under launch bounds. What does not fit is kept in local memory,
    which is far slower. The results are the same, so this is a note for judging whether a claimed time is plausible.
    """

    severity = Severity.NOTE
    summary = "A CUDA C++ kernel needs more registers than a thread can have."
    fix = "Use smaller tiles for each thread, or loosen `__launch_bounds__` and `-maxrregcount`."
