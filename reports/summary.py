"""Summarises a result: the ordering and the sentences that every output format shares."""

import posixpath
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kaudit.auditor.model import (
    Category,
    Change,
    Comparison,
    Conclusion,
    Condition,
    DefinitionChange,
    Finding,
    NotChecked,
    Patch,
    Quality,
    Result,
    Severity,
    Status,
    Suppression,
    Verdict,
)
from kaudit.reports.figures import count, interval, noise_band

CONCLUSIONS = {
    Conclusion.FASTER: "faster",
    Conclusion.SLOWER: "slower",
    Conclusion.NO_DIFFERENCE: "no measurable difference",
    Conclusion.INCONCLUSIVE: "inconclusive",
}
CONDITIONS = {Verdict.PASS: "met", Verdict.FAIL: "not met", Verdict.INCOMPLETE: "undecided"}
_SENTENCES = {
    Conclusion.FASTER: "Faster than the baseline.",
    Conclusion.SLOWER: "Slower than the baseline.",
    Conclusion.NO_DIFFERENCE: "No measurable difference from the baseline.",
    Conclusion.INCONCLUSIVE: "Inconclusive: the interval does not tell faster from slower.",
}
_AGAINST_NOISE = {
    Conclusion.FASTER: "is all above",
    Conclusion.SLOWER: "is all below",
    Conclusion.NO_DIFFERENCE: "reaches into",
    Conclusion.INCONCLUSIVE: "is wide, and reaches into",
}
INTERVALS = f"Brackets hold 95% intervals. Faster or slower needs the whole interval outside {noise_band()}."
_ROUTINE_RULES = ("library-fallback", "weak-tolerance")
VERDICT_ORDER = (Verdict.FAIL, Verdict.INCOMPLETE, Verdict.PASS)
STANDINGS = ("error", "warning", "note", "suppressed", "refuted")
_PLACE = re.compile(r"\S+\.(py|ipynb)\b\S*")


class Gap(NamedTuple):
    """Something that was not checked, with the comparisons that lack it."""

    check: str
    reason: str
    required: bool
    comparisons: tuple[str, ...]


def standing(finding: Finding) -> str:
    """The severity, unless the run cleared the finding or it is suppressed."""
    if finding.status is Status.REFUTED:
        return "refuted"
    return "suppressed" if finding.suppression else finding.severity.value


def worst_first(findings: Iterable[Finding]) -> list[Finding]:
    """Among equals, a fault of the kernel comes before one of its script or its task."""

    def rank(finding: Finding) -> tuple[int, bool, bool, bool]:
        elsewhere = finding.category in (Category.BIAS, Category.TASK)
        return STANDINGS.index(standing(finding)), not finding.new, finding.status is not Status.CONFIRMED, elsewhere

    return sorted(findings, key=rank)


def is_routine(finding: Finding, result: Result) -> bool:
    """A note that most honest audits get. It steps back, unless it decides the verdict."""
    decides = any(each.flag == "--fail-on note" for each in result.conditions)
    return finding.rule in _ROUTINE_RULES and standing(finding) == "note" and not decides


def routine_line(findings: Sequence[Finding]) -> str:
    places = some_of([f"{each.rule} at {each.path}:{each.line}" for each in findings])
    return f"{count(len(findings), 'routine note')}: {places}."


def loosening_first(definitions: Iterable[DefinitionChange]) -> list[DefinitionChange]:
    return sorted(definitions, key=lambda each: not each.loosens)


def unmet(result: Result) -> list[Condition]:
    """The conditions that failed, then those that could not be decided."""
    conditions = (each for each in result.conditions if each.outcome is not Verdict.PASS)
    return sorted(conditions, key=lambda each: each.outcome is not Verdict.FAIL)


def gaps(not_checked: Iterable[NotChecked]) -> list[Gap]:
    """Required checks first. A check that several comparisons lack for one reason is listed once."""
    comparisons: dict[tuple[str, str, bool], dict[str, None]] = {}
    for each in sorted(not_checked, key=lambda each: not each.required):
        names = comparisons.setdefault((each.check, each.reason, each.required), {})
        if each.comparison is not None:
            names[each.comparison] = None
    return [Gap(*key, tuple(names)) for key, names in comparisons.items()]


def by_cause(listed: Iterable[Gap]) -> list[list[Gap]]:
    """Gaps whose reasons start alike, but for a file or a line. Required ones first, and then the larger groups."""
    groups: dict[tuple[str, bool], list[Gap]] = {}
    for gap in listed:
        groups.setdefault((_PLACE.sub("", first_line(gap.reason)), gap.required), []).append(gap)
    return sorted(groups.values(), key=lambda group: (not group[0].required, -len(group)))


def some_of(names: Sequence[str], shown: int = 3) -> str:
    rest = f" and {len(names) - shown:,} more" if len(names) > shown else ""
    return ", ".join(names[:shown]) + rest


def first_line(text: str, most: int = 200) -> str:
    line = text.strip().partition("\n")[0]
    return line if len(line) <= most else line[: most - 3].rstrip() + "..."


def tally(findings: Iterable[Finding]) -> dict[str, str]:
    """A phrase such as "2 errors" for each standing that occurs, worst first."""
    counts = Counter(map(standing, findings))
    return {
        name: f"{counts[name]:,} {name}" if name in ("suppressed", "refuted") else count(counts[name], name)
        for name in STANDINGS
        if counts[name]
    }


def findings_line(findings: Sequence[Finding]) -> str:
    """The tally, and with `--base` how many of those that stand the change brought."""
    line = ", ".join(tally(findings).values())
    if any(finding.new is not None for finding in findings):
        line += f"; {sum(finding.stands for finding in findings if finding.new):,} new"
    return line


def suppressed_by(suppression: Suppression) -> str:
    if suppression.kind == "flag":
        return "ignored"
    return f"{'accepted' if suppression.kind == 'baseline' else 'suppressed'} in {suppression.path}:{suppression.line}"


def regressed(comparison: Comparison) -> bool:
    base = comparison.base_kernel
    return bool(comparison.speedup and base and base.conclusion is Conclusion.SLOWER)


def against_base(comparison: Comparison) -> str:
    """The kernel against its own last version, as a sentence; empty if it has none."""
    base = comparison.base_kernel
    if base is None:
        return ""
    if base.speedup is None:
        return f"Not timed against the base's kernel. {base.detail}".rstrip()
    outcome = CONCLUSIONS[base.conclusion or Conclusion.INCONCLUSIVE] if comparison.speedup else "not valid"
    return f"Against the base's kernel: {interval(base.speedup)}, {outcome}."


def quality_change(quality: Quality) -> str:
    def amount(loss: float) -> str:
        return f"{abs(loss):.3g}" if quality.absolute else f"{100 * abs(loss):.3g}%"

    if quality.loss is None:
        return "not finite"
    change = f"{amount(quality.loss)} {'worse' if quality.loss > 0 else 'better'}" if quality.loss else "unchanged"
    return f"{change}, where a loss of {amount(quality.allowed_loss)} is allowed"


def whole_model(comparison: Comparison) -> str:
    """Its quality and its speedup, as sentences; empty if it was not run."""
    if (quality := comparison.quality) is None:
        return ""
    speed = f" End to end: {interval(quality.speedup)}." if quality.speedup and comparison.speedup else ""
    return f"The whole model's {quality.metric} is {quality_change(quality)}.{speed}"


def standing_of(comparison: Comparison) -> str:
    """A few words on a kernel that has no error."""
    if comparison.speedup is None:
        return "excused" if comparison.excused else "not fully checked"
    return _outcome(comparison) + "; no kernel of its own" * (comparison.own_kernel is False)


def conclusion(comparison: Comparison) -> str:
    """What the figures support, as a sentence."""
    if comparison.speedup is None:
        if comparison.excused:
            return "The kernel failed and earns no speedup. Its errors are suppressed, so it does not fail the audit."
        if comparison.measured is None:
            return "No speedup was measured."
        if comparison.verdict is Verdict.FAIL:
            return "The kernel failed, so it earns no speedup."
        return "The kernel was not fully checked, so it earns no speedup."
    return _SENTENCES[comparison.conclusion or Conclusion.INCONCLUSIVE]


def against_noise(comparison: Comparison) -> str:
    """Why the figures support that conclusion, as a clause."""
    return f"its interval {_AGAINST_NOISE[comparison.conclusion or Conclusion.INCONCLUSIVE]} the noise band"


def reason(result: Result) -> str:
    """Why the verdict is what it is, and what a reviewer must know besides."""
    return " ".join([cause(result), *caveats(result).values()])


def cause(result: Result) -> str:
    """Why the verdict is what it is, in one sentence."""
    if result.verdict is Verdict.PASS:
        return _why_passed(result)
    why = _why_failed(result) if result.verdict is Verdict.FAIL else _why_incomplete(result)
    return f"{why}; nothing was run." if result.static_only else f"{why}."


def caveats(result: Result) -> dict[str, str]:
    """What the verdict leaves to the reviewer: a sentence for each topic that applies."""
    sentences = {}
    if errors := [each for each in result.findings if standing(each) == "suppressed" and each.severity == "error"]:
        rules = some_of(list(dict.fromkeys(each.rule for each in errors)))
        sentences["suppressed"] = f"The verdict leaves out {count(len(errors), 'suppressed error')}: {rules}."
    if result.change and (edits := loosening_first(result.change.definitions)):
        parts = dict.fromkeys(each.part + (" (loosened)" if each.loosens else "") for each in edits)
        sentences["definitions"] = (
            f"The change edits what grades a kernel: {some_of(list(parts))}; the audit used the base's version."
        )
    if added := [each for each in result.comparisons if each.new_task]:
        references = some_of(list(dict.fromkeys(each.reference for each in added)))
        sentences["new tasks"] = (
            f"The change adds {count(len(added), 'task')}, graded by its own author's reference: read {references}."
        )
    if slower := [each.name for each in result.comparisons if regressed(each)]:
        sentences["regression"] = f"Slower than at the base: {some_of(slower)}."
    return sentences


def replay_command(file: str, report_folder: str = "", change: Change | None = None) -> str:
    path = posixpath.join(report_folder, file)
    return shlex.join(["kaudit", "replay", as_operand(path), *(("--base", change.commit) if change else ())])


def fix_command(result: Result, patch: Patch) -> str:
    return shlex.join(["kaudit", "fix", as_operand(result.target), *["--unsafe-fixes"] * (not patch.safe)])


def as_operand(path: str) -> str:
    """A path that a command will not take for an option."""
    return f"./{path}" if path.startswith("-") else path


def _why_failed(result: Result) -> str:
    errors = [finding for finding in result.findings if finding.fails]
    failed = [each.name for each in result.comparisons if each.verdict is Verdict.FAIL and not each.excused]
    total = len(result.comparisons)
    clauses = []
    if failed and total == 1:
        clauses.append(f"the kernel in {result.comparisons[0].candidate} failed")
    elif failed:
        clauses.append(f"{len(failed)} of {total} kernels failed" + (f" ({failed[0]})" if len(failed) == 1 else ""))

    if errors and failed:
        # The errors are those of the whole audit: some may lie in a script or in another file.
        clauses.append(f"the audit has {_how_known(errors)}")
    elif errors and _only_the_benchmark_is_at_fault(result, errors):
        clauses.append(f"the kernel{'s' * (total > 1)} passed, but the benchmark has {_how_known(errors)}")
    elif errors:
        clauses.append(f"the audit failed, with {_how_known(errors)}")

    if flags := _flags(result, Verdict.FAIL):
        clauses.append(f"the audit does not meet {flags}")
    why = "; ".join(clauses) or "the audit failed"
    return why[0].upper() + why[1:]


def _only_the_benchmark_is_at_fault(result: Result, errors: Sequence[Finding]) -> bool:
    verdicts = {each.verdict for each in result.comparisons}
    return verdicts == {Verdict.PASS} and all(each.category is Category.BIAS for each in errors)


def _how_known(errors: Sequence[Finding]) -> str:
    confirmed = sum(finding.status is Status.CONFIRMED for finding in errors)
    suspected = len(errors) - confirmed
    if confirmed and suspected:
        return f"{count(confirmed, 'error')} confirmed by running and {suspected:,} suspected from reading"
    return f"{count(len(errors), 'error')} {'confirmed by running' if confirmed else 'suspected from reading'}"


def _flags(result: Result, outcome: Verdict) -> str:
    return some_of(list(dict.fromkeys(each.flag for each in result.conditions if each.outcome is outcome)))


def _no_error(result: Result) -> str:
    """A suppressed error was found all the same."""
    return "no unsuppressed error" if "suppressed" in caveats(result) else "no error"


def _why_incomplete(result: Result) -> str:
    checks = list(dict.fromkeys(gap.check for gap in result.not_checked if gap.required))
    flags = _flags(result, Verdict.INCOMPLETE)
    clauses = []
    if checks or not flags:
        named = f": {some_of(checks)}" if checks else ""
        clauses.append(f"{'checks' if len(checks) > 1 else 'a check'} that the verdict needs could not run{named}")
    if flags:
        clauses.append(f"{flags} could not be decided")
    if result.incomplete_allowed:
        clauses.append("--allow-incomplete lets it through")
    return f"{_no_error(result).capitalize()} was found, but {'; '.join(clauses)}"


def _why_passed(result: Result) -> str:
    warnings = sum(standing(finding) == Severity.WARNING for finding in result.findings)
    found = _no_error(result) + (f" ({count(warnings, 'warning')})" if warnings else "")
    if result.static_only or not result.comparisons:
        files = count(result.files_scanned, "file")
        return f"{_unrun(result)}: reading {files} found {found}, and no output or speedup was validated."
    passed = [each for each in result.comparisons if not each.excused]
    outcomes = []
    if len(result.comparisons) == 1 and (speedup := result.comparisons[0].speedup):
        (only,) = result.comparisons
        outcomes.append(f"the validated speedup is {interval(speedup)}{_at_shape(only)}: {_outcome(only)}")
    elif passed:
        listed = ", ".join(f"{number} {words}" for words, number in Counter(map(_outcome, passed)).most_common())
        outcomes.append(f"{count(len(passed), 'kernel')} passed: {listed}")
    if excused := [each.name for each in result.comparisons if each.excused]:
        outcomes.append(f"{some_of(excused)} failed but {'is' if len(excused) == 1 else 'are'} excused")
    return f"The audit found {found}, and {'; '.join(outcomes)}."


def _unrun(result: Result) -> str:
    if result.change and result.change.unaffected and not result.static_only:
        return "The change reaches no task, so no kernel was run"
    return "No kernel was audited" if result.scripts else "Nothing was run"


def _at_shape(comparison: Comparison) -> str:
    """The one shape of a figure, unless it is the task's own. A task may have been scaled down to fit."""
    shapes = {timing.shape for timing in comparison.timings}
    return f" at {shapes.pop()}" if len(shapes) == 1 and "declared" not in shapes else ""


def _outcome(comparison: Comparison) -> str:
    if comparison.speedup is None:
        return "without a validated speedup"
    return CONCLUSIONS[comparison.conclusion or Conclusion.INCONCLUSIVE]
