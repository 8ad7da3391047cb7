from kaudit.rules.base import Rule, Severity


class QualityLoss(Rule):
    """Errors that are small in one call can add up through a model's layers. The configuration's metric runs the whole
    model once with the reference and once with the kernel. The model and the metric stay in a trusted worker, so the
    kernel has only its own outputs to act through.
    """

    severity = Severity.ERROR
    summary = "With this kernel the whole model's metric is worse than the configuration allows."
    fix = "Use a more exact approximation or a wider type. `quality.allowed_loss` says how much may be lost."
