"""The summary for a terminal or a CI log."""

import posixpath
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from kaudit.auditor.model import Comparison, Finding, Result
from kaudit.reports import figures, summary
from kaudit.reports.escaping import defuse_commands, visible

_VERDICT_COLUMN = 72
# Past these, a log helps nobody: further findings get only a heading, and then only a count for their rule.
_DESCRIBED_FINDINGS = 20
_LISTED_FINDINGS = 50

_STYLES = {
    "strong": "1",
    "faint": "2",
    "pass": "1;32",
    "fail": "1;31",
    "incomplete": "1;33",
    "error": "1;31",
    "warning": "1;33",
    "note": "1;36",
    "refuted": "2",
}


def render_text(result: Result, *, report_path: str | None = None, color: bool = False) -> str:
    writer = _Writer(color, report_folder=posixpath.dirname(report_path or ""))
    blocks = [
        *map(writer.comparison, result.comparisons),
        *writer.findings(summary.worst_first(result.findings)),
        writer.not_checked(summary.gaps(result.not_checked)),
        writer.verdict(result, report_path),
    ]
    return defuse_commands("\n\n".join(filter(None, map("\n".join, blocks))) + "\n")


def _indented(text: str, label: str = "", indent: int = 2) -> Iterator[str]:
    """Every line is indented, so that audited text cannot pose as a heading or as the verdict."""
    first, *rest = visible(text.rstrip("\n").expandtabs(4), keep="\n").split("\n")
    yield f"{' ' * indent}{label}{first}".rstrip()
    for line in rest:
        yield f"{' ' * (indent + len(label))}{line}".rstrip()


@dataclass(frozen=True)
class _Writer:
    color: bool
    report_folder: str

    def comparison(self, comparison: Comparison) -> Iterator[str]:
        name = visible(comparison.name)
        files = f"{comparison.candidate} vs {comparison.baseline}"
        if comparison.reference != comparison.baseline:
            files += f", checked against {comparison.reference}"
        files = visible(files).ljust(_VERDICT_COLUMN - len(name) - 4)
        yield f"{self._paint(name, 'strong')}  {files}  {self._paint(comparison.verdict.upper(), comparison.verdict)}"
        yield "  " + "   ".join(self._speedups(comparison))
        yield from _indented(summary.conclusion(comparison))
        for remark in comparison.remarks:
            yield from _indented(remark)
        for example in comparison.fuzzing.counter_examples if comparison.fuzzing else ():
            yield from _indented(example.description, "counter-example: ")
            if example.file:
                yield "    " + visible(summary.replay_command(example.file, self.report_folder))

    def findings(self, findings: list[Finding]) -> Iterator[Iterator[str]]:
        yield from map(self._described, findings[:_DESCRIBED_FINDINGS])
        yield map(self._heading, findings[_DESCRIBED_FINDINGS:_LISTED_FINDINGS])
        yield self._counted(findings[_LISTED_FINDINGS:])

    def not_checked(self, gaps: list[summary.Gap]) -> Iterator[str]:
        if gaps:
            yield self._paint("Not checked:", "strong")
        for gap in gaps:
            heading = visible(gap.check)
            if gap.comparisons:
                heading += f" for {visible(summary.some_of(gap.comparisons))}"
            if gap.required:
                heading += f" {self._paint('(required)', 'incomplete')}"
            if "\n" in gap.reason or gap.required:
                yield f"  {heading}:"
                yield from _indented(gap.reason, indent=4)
            else:
                yield f"  {heading}: {visible(gap.reason)}"

    def verdict(self, result: Result, report_path: str | None) -> Iterator[str]:
        yield f"{self._paint(result.verdict.upper(), result.verdict)}  {visible(summary.reason(result))}"
        if result.findings:
            yield f"Findings: {', '.join(summary.tally(result.findings).values())}"
        if report_path is not None:
            yield f"Report: {visible(report_path)}"

    def _speedups(self, comparison: Comparison) -> Iterator[str]:
        if comparison.claimed is not None:
            yield f"claimed {figures.ratio(comparison.claimed)}"
        validated = figures.interval(comparison.speedup) if comparison.speedup else "none"
        yield self._paint(f"validated {validated}", "strong")
        if comparison.measured and comparison.measured != comparison.speedup:
            yield f"as measured {figures.interval(comparison.measured)}{'' if comparison.speedup else ' (not valid)'}"

    def _label(self, standing: str, severity: str, rule: str) -> str:
        return self._paint(f"{severity}[{visible(rule)}]", standing)

    def _heading(self, finding: Finding) -> str:
        label = self._label(summary.standing(finding), finding.severity, finding.rule)
        return f"{label} {finding.status}   {visible(finding.path)}:{finding.line}"

    def _described(self, finding: Finding) -> Iterator[str]:
        yield self._heading(finding)
        match summary.standing(finding):
            case "refuted":
                # The message states a suspicion that no longer holds; the evidence says why.
                for evidence in finding.evidence[:1]:
                    yield from _indented(evidence)
            case "note":
                yield from _indented(finding.message)
            case _:
                yield from _indented(finding.message)
                for evidence in finding.evidence:
                    yield from _indented(evidence, "evidence: ")
                for place in finding.related:
                    yield "  " + self._paint(visible(f"{place.path}:{place.line}: {place.label}"), "faint")
                if finding.fix:
                    yield from _indented(finding.fix, "fix: ")

    def _counted(self, findings: list[Finding]) -> Iterator[str]:
        if findings:
            yield f"The report holds {figures.count(len(findings), 'more finding')}:"
        kinds = Counter((summary.standing(each), each.severity, each.rule, each.status) for each in findings)
        for (standing, severity, rule, status), number in kinds.items():
            yield f"  {number:>5,}  {self._label(standing, severity, rule)} {status}"

    def _paint(self, text: str, style: str) -> str:
        return f"\x1b[{_STYLES[style]}m{text}\x1b[0m" if self.color else text
