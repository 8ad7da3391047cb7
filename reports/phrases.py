"""The words and paths that the formats for CI share. They are plain text: each format escapes them in its own way."""

import posixpath

from kaudit.auditor.model import Comparison, Condition, Finding, Result
from kaudit.reports import checklist, figures, summary


def repo_path(result: Result, path: str) -> str:
    """From the top of the git repo, which is where a CI service looks."""
    return posixpath.normpath(posixpath.join(result.folder_in_repo, path))


def on_disk(result: Result, path: str, line: int) -> tuple[str, int]:
    """A place that a CI service can open. For source inside a JSON document, that is the document."""
    document, mark, _ = path.partition(".json!/")
    return (repo_path(result, f"{document}.json"), 1) if mark else (repo_path(result, path), max(line, 1))


def described(finding: Finding) -> list[str]:
    lines = [finding.message, *(f"Evidence: {each}" for each in finding.evidence)]
    if finding.suppression:
        lines.append(f"It is {summary.suppressed_by(finding.suppression)}: {finding.suppression.reason}")
    elif finding.fix:
        lines.append(f"Fix: {finding.fix}")
    return lines


def label(finding: Finding) -> str:
    novelty = {True: ", new", False: ", also at the base", None: ""}[finding.new]
    return f"{finding.rule} ({finding.status}{novelty})"


def unrefuted(result: Result) -> list[Finding]:
    return [each for each in summary.worst_first(result.findings) if summary.standing(each) != "refuted"]


def validated(comparison: Comparison) -> str:
    return figures.interval(comparison.speedup) if comparison.speedup else "none"


def under_a_graph(comparison: Comparison) -> str:
    """It stands beside the validated figure, which for a kernel of a few microseconds mostly compares launches."""
    graph = comparison.speedup and comparison.measured_graph
    return f"under a CUDA graph {figures.interval(graph)}" if graph else ""


def qualifiers(comparison: Comparison) -> list[str]:
    sentences = (say(comparison) for say in (summary.conclusion, summary.whole_model, summary.against_base))
    return list(filter(None, (*sentences, *comparison.remarks)))


def demand(condition: Condition) -> str:
    return condition.flag + (f" for {condition.comparison}" if condition.comparison else "")


def explained(check: checklist.Check) -> str:
    details = (detail + f" ({summary.some_of(names)})" * bool(names) for detail, names in check.details[:3])
    return f"{check.name}. {' '.join(details)}"


def missing(gap: summary.Gap) -> str:
    return gap.check + (f" for {summary.some_of(gap.comparisons)}" if gap.comparisons else "")
