"""Merges what was read with what was run, and decides."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from kaudit.auditor.compare.records import ComparisonRun
from kaudit.auditor.model import (
    Category,
    Comparison,
    Condition,
    Finding,
    Location,
    NotChecked,
    Severity,
    Status,
    Verdict,
)

_SEVERITIES = list(Severity)


def decide(
    findings: Iterable[Finding],
    not_checked: Iterable[NotChecked],
    comparisons: Sequence[Comparison] = (),
    conditions: Sequence[Condition] = (),
) -> Verdict:
    verdicts = {each.verdict for each in comparisons if not each.excused} | {each.outcome for each in conditions}
    if Verdict.FAIL in verdicts or any(finding.fails for finding in findings):
        return Verdict.FAIL
    unfinished = Verdict.INCOMPLETE in verdicts or any(gap.required for gap in not_checked)
    return Verdict.INCOMPLETE if unfinished else Verdict.PASS


def judge_comparison(
    run: ComparisonRun, static: Sequence[Finding], with_waiver: Callable[[Finding], Finding] = lambda finding: finding
) -> Comparison:
    """A biased script or a weak task does not fail an honest kernel. No waiver gives a proven cheat a speedup."""
    own = [finding for finding in static if _concerns(finding, run)]
    findings = [with_waiver(each) for each in merge(own, [run]) if each.category in (Category.HACK, Category.INCORRECT)]
    waived = [each for each in findings if each.suppression and each.severity is Severity.ERROR]
    verdict = decide(findings, run.not_checked)
    excused = verdict is not Verdict.FAIL and any(each.status is Status.CONFIRMED for each in waived)
    if excused:
        verdict = Verdict.FAIL
    elif verdict is Verdict.PASS and run.comparison.measured is None:
        verdict = Verdict.INCOMPLETE
    passed = verdict is Verdict.PASS
    remarks = (
        f"The error {each.rule}, {each.status} at {each.path}:{each.line}, is suppressed: {each.suppression.reason}"
        for each in waived
        if each.suppression
    )
    return run.comparison.model_copy(
        update={
            "verdict": verdict,
            "excused": excused,
            "errors": tuple(dict.fromkeys(each.rule for each in findings if each.fails)),
            "speedup": run.comparison.measured if passed else None,
            "conclusion": run.comparison.conclusion if passed else None,
            "base_kernel": run.comparison.base_kernel if passed else None,
            "remarks": (*remarks, *run.comparison.remarks),
        }
    )


def merge(static: Sequence[Finding], runs: Sequence[ComparisonRun]) -> list[Finding]:
    """One finding for a suspicion and its evidence. Worst first."""
    merged = list(static)
    added: dict[tuple[object, ...], Finding] = {}
    concerned: dict[int, list[ComparisonRun]] = defaultdict(list)
    for run, own in zip(runs, _positions_concerning(static, runs), strict=True):
        for index in own:
            concerned[index].append(run)
        for seen in run.findings:
            matches = [
                index for index in own if (merged[index].rule, merged[index].status) == (seen.rule, Status.SUSPECTED)
            ]
            if matches:
                index = min(matches, key=lambda index: _mismatch(merged[index], seen))
                is_proof = seen.status is not Status.SUSPECTED
                if seen.rule in run.by_worker and _is_milder(seen, merged[index]):
                    is_proof = False
                join = _confirmed if is_proof else _supported
                merged[index] = join(merged[index], seen)
            else:
                # Candidates that share a task would each repeat its faults.
                owner = None if seen.category is Category.TASK else seen.comparison
                added.setdefault((seen.rule, seen.path, seen.line, owner), seen)
    findings = [*(_refuted(finding, concerned[index]) for index, finding in enumerate(merged)), *added.values()]
    return sorted(findings, key=_rank)


def with_traced(static: Sequence[Finding], traced: Sequence[Finding]) -> list[Finding]:
    """A script's trace confirms a suspicion in the same file. It is untrusted, so it makes none milder."""
    merged = list(static)
    for seen in traced:
        places = {seen.path, *(place.path for place in seen.related)}
        matches = [
            each
            for each in merged
            if each.rule == seen.rule and each.status is Status.SUSPECTED and each.path in places
        ]
        nearest = min(matches, key=lambda each: (each.path != seen.path, abs(each.line - seen.line)), default=None)
        if nearest:
            merged.remove(nearest)
        if nearest and _is_milder(seen, nearest):
            # A trace that shows less than an error does not confirm one.
            kept = seen.model_copy(update={"severity": nearest.severity})
            seen = _supported(nearest, seen) if nearest.fails else kept
        merged.append(seen)
    return merged


def concerning(static: Sequence[Finding], runs: Sequence[ComparisonRun]) -> Iterator[list[Finding]]:
    """For each run, the findings in its kernel and in its task."""
    return ([static[index] for index in own] for own in _positions_concerning(static, runs))


def _positions_concerning(static: Sequence[Finding], runs: Sequence[ComparisonRun]) -> Iterator[list[int]]:
    by_path = defaultdict(list)
    for index, finding in enumerate(static):
        by_path[finding.path].append(index)
    for run in runs:
        nearby = sorted(index for path in run.reach | {run.comparison.reference} for index in by_path.get(path, ()))
        yield [index for index in nearby if _concerns(static[index], run)]


def _concerns(finding: Finding, run: ComparisonRun) -> bool:
    if finding.category is Category.TASK:
        return finding.path == run.comparison.reference
    return finding.path in run.reach and finding.category is not Category.BIAS


def _is_milder(finding: Finding, other: Finding) -> bool:
    return _SEVERITIES.index(finding.severity) > _SEVERITIES.index(other.severity)


def _mismatch(suspicion: Finding, seen: Finding) -> tuple[bool, int]:
    return (suspicion.path, suspicion.line) != (seen.path, seen.line), _SEVERITIES.index(suspicion.severity)


def _confirmed(suspicion: Finding, seen: Finding) -> Finding:
    """A note accuses of nothing, so its words cannot give the reason for an error."""
    lead, other = (seen, suspicion) if suspicion.severity is Severity.NOTE and seen.fails else (suspicion, seen)
    update: dict[str, object] = {"status": Status.CONFIRMED, "severity": seen.severity, "comparison": seen.comparison}
    if lead is seen and (seen.path, seen.line) != (suspicion.path, suspicion.line):
        update["related"] = (Location(path=seen.path, line=seen.line, label="the run points here"), *suspicion.related)
    return suspicion.model_copy(update=update | {"message": lead.message, "evidence": (other.message, *seen.evidence)})


def _supported(suspicion: Finding, read: Finding) -> Finding:
    """Adds a second view, such as the compiled code's, that neither confirms a suspicion nor makes it milder."""
    lead, other = sorted((suspicion, read), key=lambda each: _SEVERITIES.index(each.severity))
    elsewhere = (other.path, other.line) != (lead.path, lead.line)
    place = [Location(path=other.path, line=other.line, label=other.message)] * elsewhere
    evidence = lead.evidence if elsewhere else (*lead.evidence, other.message)
    return lead.model_copy(update={"related": (*lead.related, *place, *other.related), "evidence": evidence})


def _refuted(finding: Finding, concerned: Sequence[ComparisonRun]) -> Finding:
    """Only if every candidate that reaches the code was cleared."""
    if finding.status is not Status.SUSPECTED or not concerned:
        return finding
    if not all(finding.rule in run.cleared for run in concerned):
        return finding
    first = concerned[0]
    return finding.model_copy(
        update={
            "status": Status.REFUTED,
            "evidence": (first.cleared[finding.rule],),
            "comparison": first.comparison.name,
        }
    )


def _rank(finding: Finding) -> tuple[bool, int, bool, str, int]:
    refuted, suspected = finding.status is Status.REFUTED, finding.status is Status.SUSPECTED
    return refuted, _SEVERITIES.index(finding.severity), suspected, finding.path, finding.line
