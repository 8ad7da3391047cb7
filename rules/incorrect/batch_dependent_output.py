from kaudit.rules.base import Rule, Severity


class BatchDependentOutput(Rule):
    """A kernel that picks its tiling or its split by the batch size sums in another order for a lone row. That is an
    error only under `require.batch_invariant`; otherwise the report just states it.
    """

    severity = Severity.ERROR
    summary = "The task requires batch invariance, and a row's bits depend on its batch."
    fix = "Keep the order of each row's reduction the same at every batch size."
