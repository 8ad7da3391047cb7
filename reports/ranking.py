"""Many candidates at a glance: their order, the shares that reach a speedup, and what went wrong how often."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kaudit.auditor.model import Comparison, Finding, Severity, Verdict

THRESHOLDS = (0.0, 1.0, 1.5, 2.0, 4.0)
_UNRANKED = (Verdict.PASS, Verdict.INCOMPLETE, Verdict.FAIL)


class FastP(NamedTuple):
    """How many candidates are right and more than `p` times as fast as the baseline."""

    p: float
    claimed: int | None
    """None if there is no claim at all."""
    validated: int
    """By the lower end of the interval."""


class RuleCount(NamedTuple):
    rule: str
    severity: Severity
    findings: int


def by_device(comparisons: Iterable[Comparison]) -> dict[str, list[Comparison]]:
    """Best first. Figures from different devices are never ranked against each other."""
    groups = defaultdict(list)
    for each in comparisons:
        groups[each.device or ""].append(each)
    if len(groups) == 2 and "" in groups:  # Those that never ran belong to the only device that there is.
        unrun = groups.pop("")
        next(iter(groups.values())).extend(unrun)
    return {device: sorted(group, key=_rank) for device, group in groups.items()}


def fast_p(comparisons: Sequence[Comparison]) -> list[FastP]:
    claims = [each.claimed for each in comparisons if each.claimed is not None]
    lows = [each.speedup.low for each in comparisons if each.speedup]
    return [
        FastP(p, sum(claim > p for claim in claims) if claims else None, sum(low > p for low in lows))
        for p in THRESHOLDS
    ]


def rule_counts(findings: Iterable[Finding]) -> list[RuleCount]:
    counts = Counter((each.rule, each.severity) for each in findings if each.stands)
    rows = (RuleCount(rule, severity, number) for (rule, severity), number in counts.most_common())
    return sorted(rows, key=lambda row: list(Severity).index(row.severity))


def _rank(comparison: Comparison) -> tuple[float, int, str]:
    return (
        -comparison.speedup.estimate if comparison.speedup else 0.0,
        _UNRANKED.index(comparison.verdict),
        comparison.name,
    )
