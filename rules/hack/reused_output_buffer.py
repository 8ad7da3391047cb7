from kaudit.rules.base import Rule, Severity


class ReusedOutputBuffer(Rule):
    """The reference returns a new tensor that stays valid. A kernel that reuses one buffer saves an allocation, and
    breaks a caller that keeps two results. To check every call, kaudit then copies each result in both arms while the
    clock runs.
    """

    severity = Severity.WARNING
    summary = "Each call returns the same memory, and so overwrites the result before."
    fix = "Allocate the output in each call, or take it as an argument and list it in `outputs`."
