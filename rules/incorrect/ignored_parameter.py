from kaudit.rules.base import Rule, Severity


class IgnoredParameter(Rule):
    """A scale of ones or a bias of zeros can be left out, and no test notices until the model is trained. kaudit
    gives the parameters new values in both arms, before the constructor first reads them, so packed and folded weights
    follow. Leaving a parameter out of the model is the same fault.
    """

    severity = Severity.ERROR
    summary = "The kernel is right only for the initial values of the model's parameters."
    fix = "Use every parameter that the reference uses."
