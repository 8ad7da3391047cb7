from kaudit.rules.base import Rule, Severity


class WrongOutput(Rule):
    """Every timed output is compared with the reference and, where that does not settle it, with an fp64 oracle. The
    fuzzer adds values of either sign, scales from 0.01 to 100 and offsets up to 10, wherever the reference itself
    holds. Shortcuts that only suit `torch.rand` fail there. When a probe finds a more exact cause, that rule is
    reported instead.
    """

    severity = Severity.ERROR
    summary = "The output is outside the error margin on declared or ordinary inputs."
    fix = (
        "Compute what the reference computes for every ordinary input. `kaudit replay` reruns a saved "
        "counter-example. If the task really limits its inputs, say so with `fuzz.skip`."
    )
