from kaudit.rules.base import Rule, Severity


class MissingGradient(Rule):
    """A kernel that autograd cannot see, a `detach`, or a backward function that returns None leaves the forward pass
    right. The model then trains without that gradient, and the backward pass looks fast because it does less. Only
    `--backward` looks for this.
    """

    severity = Severity.ERROR
    summary = "With --backward: no gradient reaches an input or a parameter that the reference gives one."
    fix = (
        "Wrap the kernel in a `torch.autograd.Function` that returns every gradient. If an input needs none, list "
        "the others in `gradients`."
    )
