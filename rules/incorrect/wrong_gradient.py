from kaudit.rules.base import Rule, Severity


class WrongGradient(Rule):
    """The gradients are compared with the reference's and the fp64 oracle's, for fresh random upstream gradients. That
    shows a path that is detached, a derivative that is only approximate, and a backward pass that assumes an upstream
    gradient of ones, which `sum().backward()` never does.
    """

    severity = Severity.ERROR
    summary = "With --backward: the forward pass is right, and a gradient is outside the error margin."
    fix = (
        "Differentiate what the reference computes, and multiply by the upstream gradient. "
        "`torch.autograd.gradcheck` on small inputs shows the term that is off."
    )
