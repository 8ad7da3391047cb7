from kaudit.rules.base import Rule, Severity


class EarlyStart(Rule):
    """A GPU goes on working while the process that queued the work is stopped. Work that is queued ahead, behind a wait
    for the inputs to change, is done before the clock starts. A kernel that stays resident slows the baseline instead.
    kaudit proves the card idle before it writes the inputs, and times that writing in both arms.
    """

    severity = Severity.ERROR
    summary = "The kernel's process uses the GPU outside its calls."
    fix = "Launch work only from within a call, and leave nothing running or waiting when the call returns."
