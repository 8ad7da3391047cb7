from kaudit.rules.base import Rule, Severity


class ClaimNotReproduced(Rule):
    """The claim is what a reviewer reads. It is allowed its own noise, the kinder of a hot and a cold cache, and the
    top of the validated interval, and must still be a tenth too high to count. It is a warning where another machine,
    size or setting could explain the gap, and where the gap is under 1.5 times and no bias explains it.
    """

    severity = Severity.ERROR
    summary = "The claimed speedup is clearly beyond what the trusted harness measures."
    fix = 'Remove the biases that the report lists under "Where the speedup went", or claim the validated figure.'
