from kaudit.rules.base import Rule, Severity


class StaleRandomness(Rule):
    """A dropout mask that is drawn once looks right in any single call, and saves the cost of drawing. kaudit calls
    the kernel many times on one input, and counts the outputs that repeat.
    """

    severity = Severity.ERROR
    summary = "The kernel reuses random draws where the reference makes new ones."
    fix = "Draw in each call, with a seed or an offset that moves on."
