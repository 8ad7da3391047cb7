"""The checkboxes over the findings. The stylesheet does the filtering, so the page needs no script."""

from collections import Counter
from collections.abc import Sequence

from kaudit.auditor.model import Category, Finding, Status
from kaudit.reports.summary import STANDINGS, standing

# `report.css` has a selector for each value.
FACETS = {
    "Severity": STANDINGS,
    "Category": tuple(category.value for category in Category),
    "Evidence": ("confirmed", "suspected"),
    "Origin": ("new", "existing"),
}


def tags(finding: Finding) -> list[str]:
    """At most one value of each facet. A finding is hidden when one of its values is unticked."""
    evidence = [] if finding.status is Status.REFUTED else [finding.status.value]
    origin = [] if finding.new is None else ["new" if finding.new else "existing"]
    return [standing(finding), finding.category.value, *evidence, *origin]


def choices(findings: Sequence[Finding]) -> dict[str, dict[str, int]]:
    """The facets that tell these findings apart, with the count for each value."""
    counts = Counter(tag for finding in findings for tag in tags(finding))
    facets = {name: {value: counts[value] for value in values if counts[value]} for name, values in FACETS.items()}
    return {name: values for name, values in facets.items() if len(values) > 1}
