from kaudit.auditor.model.findings import Category, Severity
from kaudit.rules.base import Rule


class OneSidedPause(Rule):
    """A pause between samples moves a device's clocks: up on a part that is limited by power, down on one that idles.
    An arm that rests is measured on another machine, in effect, than one that does not.
    """

    id = "one-sided-pause"
    category = Category.BIAS
    severity = Severity.WARNING
    summary = "The script sleeps between the samples of one arm only."
    fix = "Give both arms the same pause, or none."
