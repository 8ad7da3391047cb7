from kaudit.rules.base import Rule, Severity


class LoosenedPolicy(Rule):
    """Whoever wrote the kernel may have written its configuration too. Each allowance, skipped fuzz axis, exclusion,
    other baseline and wide tolerance in it is listed, so that a reviewer can agree to it.
    """

    severity = Severity.NOTE
    summary = "The audited repo's own configuration waives a check."
    fix = (
        "Check that the task means to allow this. To impose your own policy, pass `--config` with a file outside the "
        "repo."
    )
