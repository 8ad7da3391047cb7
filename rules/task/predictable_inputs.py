from kaudit.rules.base import Rule, Severity


class PredictableInputs(Rule):
    """kaudit reseeds every random call under the generator, so a fixed torch seed does no harm. Inputs that are
    constants, or that come from a file or a private generator, cannot be refreshed. A stored output would then pass,
    so the verdict is `incomplete`.
    """

    severity = Severity.WARNING
    summary = "The input generator gives the same values every time."
    fix = "Draw the inputs with torch's random functions, or take a `seed` argument and use it."
