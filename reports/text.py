"""The summary for a terminal or a CI log."""

import posixpath
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import starmap

from kaudit.auditor.model import Change, Comparison, Finding, Result, Script, ScriptPair, Verdict
from kaudit.reports import checklist, figures, phrases, ranking, scope, scripts, summary
from kaudit.reports.escaping import defuse_commands, visible
from kaudit.reports.next_step import next_step

_VERDICT_COLUMN = 72
# Past these the whole is given in brief, and the report has the rest.
_MOST_KERNELS, _MOST_SCRIPTS, _MOST_FINDINGS = 8, 8, 12
_LISTED_GAPS = 50
_IN_BRIEF = 5
_RANKED = 10
_WATERFALLS = 3
_LISTED_CONDITIONS = 10

_STYLES = {
    "strong": "1",
    "faint": "2",
    "pass": "1;32",
    "fail": "1;31",
    "incomplete": "1;33",
    "error": "1;31",
    "warning": "1;33",
    "note": "1;36",
    "suppressed": "2",
    "refuted": "2",
}


def render_text(
    result: Result, *, report_path: str | None = None, index_path: str | None = None, color: bool = False
) -> str:
    writer = _Writer(color, report_folder=posixpath.dirname(report_path or ""))
    findings = summary.worst_first(result.findings)
    brief = len(result.scripts) > _MOST_SCRIPTS or len(findings) > _MOST_FINDINGS
    brief = (brief or len(result.comparisons) > _MOST_KERNELS) and not result.condensed
    if result.condensed:
        kernels = [*starmap(writer.ranked, ranking.by_device(result.comparisons).items()), writer.by_rule(findings)]
    elif brief:
        kernels = [writer.kernels_in_brief(result.comparisons), writer.findings_in_brief(findings)]
    else:
        routine = [each for each in findings if summary.is_routine(each, result)]
        kernels = [
            *(writer.comparison(each, result.change) for each in result.comparisons),
            *(writer.finding(each, result) for each in findings if each not in routine),
            iter([visible(summary.routine_line(routine))] if routine else []),
        ]
    blocks = [
        *kernels,
        *writer.traced(scripts.worst_first(result.scripts), brief=brief or len(result.scripts) > _MOST_SCRIPTS),
        writer.change(result.change),
        writer.conditions(result),
        writer.not_checked(summary.by_cause(summary.gaps(result.not_checked)), brief=brief),
        writer.covered(result, brief=brief or result.condensed),
        writer.verdict(result, report_path, index_path),
    ]
    return defuse_commands("\n\n".join(filter(None, map("\n".join, blocks))) + "\n")


def _indented(text: str, label: str = "", indent: int = 2) -> Iterator[str]:
    """Every line is indented, so that audited text cannot pose as a heading or as the verdict."""
    first, *rest = visible(text.rstrip("\n").expandtabs(4), keep="\n").split("\n")
    yield f"{' ' * indent}{label}{first}".rstrip()
    for line in rest:
        yield f"{' ' * (indent + len(label))}{line}".rstrip()


def _gist(comparison: Comparison) -> str:
    if comparison.verdict is not Verdict.INCOMPLETE:
        return ""
    outcomes = {case.outcome for case in comparison.fuzzing.cases if case.ordinary} if comparison.fuzzing else set()
    return " with right results, but no speedup" if outcomes - {"skipped"} == {"passed"} else " not fully checked"


@dataclass(frozen=True)
class _Writer:
    color: bool
    report_folder: str

    def comparison(self, comparison: Comparison, change: Change | None) -> Iterator[str]:
        name = visible(comparison.name)
        lead = "both arms in" if comparison.candidate == comparison.baseline else f"{comparison.candidate} vs"
        files = f"{lead} {comparison.baseline}"
        if comparison.reference != comparison.baseline:
            files += f", checked against {comparison.reference}"
        files = visible(files).ljust(_VERDICT_COLUMN - len(name) - 4)
        verdict = self._paint(comparison.verdict.upper(), comparison.verdict) + " (excused)" * comparison.excused
        yield f"{self._paint(name, 'strong')}  {files}  {verdict}"
        yield "  " + "   ".join(self._speedups(comparison))
        yield from _indented(summary.conclusion(comparison))
        for sentence in filter(None, (summary.whole_model(comparison), summary.against_base(comparison))):
            yield from _indented(sentence)
        if comparison.new_task:
            yield from _indented(f"read its reference, {comparison.reference}", "new task: ")
        for remark in comparison.remarks:
            yield from _indented(remark)
        for example in comparison.fuzzing.counter_examples if comparison.fuzzing else ():
            yield from _indented(example.description, "counter-example: ")
            if example.file:
                yield "    " + visible(summary.replay_command(example.file, self.report_folder, change))

    def ranked(self, device: str, group: list[Comparison]) -> Iterator[str]:
        yield self._paint(visible(figures.count(len(group), "candidate") + f" on {device}" * bool(device)), "strong")
        for rank, each in enumerate(group[:_RANKED], 1):
            if each.speedup:
                yield f"  {rank:>2}  {figures.interval(each.speedup):<22}{visible(each.name)}"
        for kind in ("claimed", "validated"):
            rows = [(row.p, getattr(row, kind)) for row in ranking.fast_p(group) if getattr(row, kind) is not None]
            if rows:
                shares = "   ".join(f"fast_{p:g} {figures.share(number / len(group)):>4}" for p, number in rows)
                yield f"  {kind:<11}{shares}"

    def by_rule(self, findings: list[Finding]) -> Iterator[str]:
        for row in ranking.rule_counts(findings):
            yield f"  {row.findings:>5,}  {self._label(row.severity, row.severity, row.rule)}"

    def kernels_in_brief(self, comparisons: Sequence[Comparison]) -> Iterator[str]:
        telling = [each for each in comparisons if each.verdict is not Verdict.INCOMPLETE]
        telling.sort(key=lambda each: each.verdict is not Verdict.FAIL)
        for each in telling[:_IN_BRIEF]:
            speedups = "   ".join(self._speedups(each))
            yield f"{self._paint(each.verdict.upper(), each.verdict)}  {visible(each.name)}: {speedups}"
        rest: dict[tuple[Verdict, str], list[str]] = {}
        for each in (*telling[_IN_BRIEF:], *(each for each in comparisons if each.verdict is Verdict.INCOMPLETE)):
            rest.setdefault((each.verdict, _gist(each)), []).append(each.name)
        for (verdict, gist), names in rest.items():
            listed = visible(summary.some_of([summary.first_line(name, 40) for name in names], 2))
            yield f"{self._paint(verdict.upper(), verdict)}  {figures.count(len(names), 'comparison')}{gist}: {listed}"

    def findings_in_brief(self, findings: list[Finding]) -> Iterator[str]:
        listed = [each for each in findings if summary.standing(each) in ("error", "warning")][:_IN_BRIEF]
        for finding in listed:
            yield self._heading(finding)
            yield from _indented(summary.first_line(finding.message))
        if rest := findings[len(listed) :]:
            common = Counter(each.rule for each in rest).most_common()
            rules = summary.some_of([f"{number:,} {visible(rule)}" for rule, number in common], _IN_BRIEF)
            yield f"The report holds {figures.count(len(rest), 'more finding' if listed else 'finding')}: {rules}."

    def traced(self, traced: list[Script], *, brief: bool) -> Iterator[Iterator[str]]:
        yield self._outcomes(traced, brief=brief)
        drawn = [(each, pair) for each in traced for pair in scripts.worst_pairs_first(each) if pair.waterfall]
        shown = drawn[: 0 if brief else _WATERFALLS]
        yield from starmap(self._waterfall, shown)
        if left := len(drawn) - len(shown):
            pairs = figures.count(left, "more pair" if shown else "pair")
            yield iter([f"The report shows where the speedup went for {pairs}."])

    def change(self, change: Change | None) -> Iterator[str]:
        if change is None:
            return
        extent = f"{change.base} ({change.commit[:12]}): {figures.count(len(change.files), 'file')} changed"
        if change.unaffected:
            extent += f"; {figures.count(len(change.unaffected), 'task')} not reached, so not audited"
        yield f"{self._paint('Against', 'strong')} {visible(extent)}"
        for edit in summary.loosening_first(change.definitions):
            did = self._paint("loosened", "error") if edit.loosens else self._paint("edited", "warning")
            yield f"  {did} {visible(edit.part)}   {visible(edit.path)}:{edit.line}"
            yield from _indented(edit.detail, indent=4)

    def conditions(self, result: Result) -> Iterator[str]:
        unmet, total = summary.unmet(result), len(result.conditions)
        if total:
            yield f"{self._paint('Conditions:', 'strong')} {total - len(unmet):,} of {total:,} met"
        for each in result.conditions if total <= _LISTED_CONDITIONS else unmet:
            outcome = self._paint(summary.CONDITIONS[each.outcome], each.outcome)
            yield f"  {visible(phrases.demand(each))}: {outcome}. {visible(each.detail)}"

    def not_checked(self, groups: list[list[summary.Gap]], *, brief: bool) -> Iterator[str]:
        if groups:
            yield self._paint("Not checked:", "strong")
        most = _IN_BRIEF if brief else _LISTED_GAPS
        for gap, *alike in groups[:most]:
            heading = visible(summary.some_of(list(map(phrases.missing, (gap, *alike))), 1 if brief else 3))
            if gap.required:
                heading += f" {self._paint('(required)', 'incomplete')}"
            if brief or gap.required or "\n" in gap.reason:
                yield f"  {heading}:"
                yield from _indented(summary.first_line(gap.reason) if brief else gap.reason, indent=4)
            else:
                yield f"  {heading}: {visible(gap.reason)}"
        if groups[most:]:
            yield f"  The report holds {sum(map(len, groups[most:])):,} more."

    def covered(self, result: Result, *, brief: bool) -> Iterator[str]:
        if not result.comparisons:
            return
        checks = checklist.checks(result)
        yield f"{self._paint('Checks:', 'strong')} {checklist.tally(checks)}"
        if not brief:
            if tried := scope.tried_line(result.comparisons):
                yield from _indented(tried, "tried: ")
            if unrun := scope.unrun_line(result.comparisons):
                yield from _indented(unrun, "not seen to run: ")
            for check in checklist.unshown(checks):
                yield from _indented(phrases.explained(check), "not shown: ")
        if any(each.measured for each in result.comparisons):
            yield f"  {summary.INTERVALS}"

    def verdict(self, result: Result, report_path: str | None, index_path: str | None) -> Iterator[str]:
        yield f"{self._paint(result.verdict.upper(), result.verdict)}  {visible(summary.cause(result))}"
        for caveat in summary.caveats(result).values():
            yield f"  {visible(caveat)}"
        if result.findings:
            yield f"Findings: {summary.findings_line(result.findings)}"
        if report_path is not None:
            yield f"Report: {visible(report_path)}"
        if index_path is not None:
            yield f"Ranking: {visible(index_path)}"
        if step := next_step(result):
            yield f"{self._paint('Next:', 'strong')} {visible(step)}"

    def _speedups(self, comparison: Comparison) -> Iterator[str]:
        if comparison.claimed is not None:
            source = f" ({visible(comparison.claim_source)})" if comparison.claim_source else ""
            yield f"claimed {figures.ratio(comparison.claimed)}{source}"
        yield self._paint(f"validated {phrases.validated(comparison)}", "strong")
        if graph := phrases.under_a_graph(comparison):
            yield graph
        if comparison.measured and comparison.measured != comparison.speedup:
            yield f"as measured {figures.interval(comparison.measured)}{'' if comparison.speedup else ' (not valid)'}"

    def _label(self, standing: str, severity: str, rule: str) -> str:
        return self._paint(f"{severity}[{visible(rule)}]", standing)

    def _heading(self, finding: Finding) -> str:
        label = self._label(summary.standing(finding), finding.severity, finding.rule)
        marks = ", new" * bool(finding.new) + ", suppressed" * (summary.standing(finding) == "suppressed")
        return f"{label} {finding.status}{marks}   {visible(finding.path)}:{finding.line}"

    def finding(self, finding: Finding, result: Result) -> Iterator[str]:
        yield self._heading(finding)
        match summary.standing(finding):
            case "refuted":
                # The message states a suspicion that no longer holds; the evidence says why.
                for evidence in finding.evidence[:1]:
                    yield from _indented(evidence)
            case "suppressed" if finding.suppression:
                yield from _indented(finding.message)
                yield from _indented(f"{summary.suppressed_by(finding.suppression)}: {finding.suppression.reason}")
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
                if finding.patch:
                    yield from _indented(summary.fix_command(result, finding.patch), "patch: ")

    def _outcomes(self, traced: list[Script], *, brief: bool) -> Iterator[str]:
        listed = [each for each in traced if each.pairs][:3] if brief else traced
        if traced:
            yield self._paint("Benchmark scripts:", "strong")
        for script in listed:
            outcome = scripts.OUTCOMES[script.outcome]
            if script.modelled_gpu and script.outcome != "not-run":
                outcome += f" on the CPU, with a modelled {script.modelled_gpu}"
            yield "  " + visible(f"{script.path}  {outcome}" + (f": {gist}" if (gist := scripts.gist(script)) else ""))
            if script.detail and not brief:
                yield "    " + self._paint(visible(summary.first_line(script.detail)), "faint")
        if rest := Counter(scripts.OUTCOMES[script.outcome] for script in traced if script not in listed):
            counts = ", ".join(f"{number:,} {words}" for words, number in rest.items())
            yield f"  and {rest.total():,} more: {counts}" if listed else f"  {counts}"

    def _waterfall(self, script: Script, pair: ScriptPair) -> Iterator[str]:
        where = visible(f"{script.path}, {pair.candidate} against {pair.baseline}")
        yield f"{self._paint('Where the speedup went:', 'strong')} {where}"
        stages = scripts.stages(pair.waterfall)
        labels = ["  " * stage.is_move + visible(stage.label) for stage in stages]
        label_width, figure_width = max(map(len, labels)), max(len(stage.figure) for stage in stages)
        for label, stage in zip(labels, stages, strict=True):
            share = "" if stage.share is None else f"{figures.share(stage.share):>4} of the gap"
            line = f"{label:<{label_width}}  {stage.figure:<{figure_width}}  {share}".rstrip()
            yield "  " + (self._paint(line, "strong") if stage.kind == "validated" else line)
        if not scripts.is_validated(pair):
            yield "  These steps end in no validated speedup."

    def _paint(self, text: str, style: str) -> str:
        return f"\x1b[{_STYLES[style]}m{text}\x1b[0m" if self.color else text
