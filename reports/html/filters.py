"""The filters over the findings. The stylesheet does the filtering, so the page needs no script."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from kaudit.auditor.model import Category, Finding, Status
from kaudit.reports.summary import STANDINGS, standing

# `report.css` has a selector for each value.
FACETS = {
    "Severity": STANDINGS,
    "About": tuple(category.value for category in Category),
    "Evidence": ("confirmed", "suspected"),
    "Origin": ("new", "existing"),
}
SUBJECTS = {"hack": "kernel's conduct", "incorrect": "kernel's results", "bias": "benchmark script", "task": "task"}
"""For the categories, whose names would read as an accusation beside a note."""
_FEW = 6


class Choice(NamedTuple):
    """One rule or one file, to which the findings can be narrowed."""

    tag: str
    findings: int
    errors: int


def tags(finding: Finding) -> list[str]:
    """At most one value of each facet. A finding is hidden when one of its values is unticked."""
    evidence = [] if finding.status is Status.REFUTED else [finding.status.value]
    origin = [] if finding.new is None else ["new" if finding.new else "existing"]
    return [standing(finding), finding.category.value, *evidence, *origin]


def choices(findings: Sequence[Finding]) -> dict[str, dict[str, int]]:
    """The facets that tell these findings apart, with the count for each value. A few mild findings need none."""
    if len(findings) <= _FEW and not any(finding.fails for finding in findings):
        return {}
    counts = Counter(tag for finding in findings for tag in tags(finding))
    facets = {name: {value: counts[value] for value in values if counts[value]} for name, values in FACETS.items()}
    return {name: values for name, values in facets.items() if len(values) > 1}


def groups(findings: Sequence[Finding]) -> dict[str, dict[str, Choice]]:
    """For `rule` and for `path`, each value that occurs. Those with the most errors come first."""
    return {field: _counted(findings, field) for field in ("rule", "path")} if len(findings) > _FEW else {}


def stylesheet(findings: Sequence[Finding]) -> str:
    """While a rule or a file is chosen, `report.css` hides every finding. These selectors let its own through."""
    return "".join(
        f".filters:has(#only-{choice.tag}:checked) ~ * .finding.of-{choice.tag} {{ --other-{field}: initial; }}\n"
        for field, values in groups(findings).items()
        for choice in values.values()
    )


def _counted(findings: Sequence[Finding], field: str) -> dict[str, Choice]:
    counts = Counter(getattr(each, field) for each in findings)
    errors = Counter(getattr(each, field) for each in findings if each.fails)
    ordered = sorted(counts, key=lambda value: (-errors[value], -counts[value]))
    return {value: Choice(f"{field}-{index}", counts[value], errors[value]) for index, value in enumerate(ordered)}
