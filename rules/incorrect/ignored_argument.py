from kaudit.rules.base import Rule, Severity


class IgnoredArgument(Rule):
    """A mask that is all true, lengths that are all full, or a scale of 1 can be left out, and no test on the declared
    inputs notices. kaudit gives each such argument other values, until the reference's output depends on it.
    """

    severity = Severity.ERROR
    summary = "The kernel is right only for the one value that the task gives an argument."
    fix = "Use every argument that the reference uses. If one is fixed for good, list it in `constants`."
