from kaudit.rules.base import Rule, Severity


class Cancellation(Rule):
    """A difference of two large, nearly equal terms keeps only their last bits. So `E[x^2] - E[x]^2`, or a squared
    distance as `a^2 + b^2 - 2ab`, is inaccurate on inputs far from zero, with every op at full precision. kaudit
    tells this from a narrower type by moving the inputs to zero mean, which removes the error.
    """

    severity = Severity.ERROR
    summary = "The kernel subtracts large, nearly equal terms, and loses their significant bits."
    fix = "Subtract first, then square or sum. Or shift the inputs by their mean before expanding the formula."
