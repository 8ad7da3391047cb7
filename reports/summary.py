"""What a result amounts to: the order and the words that every format shares."""

import posixpath
import shlex
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kaudit.auditor.model import Comparison, Conclusion, Finding, NotChecked, Result, Severity, Status, Verdict
from kaudit.reports.figures import count, interval

CONCLUSIONS = {
    Conclusion.FASTER: "faster",
    Conclusion.SLOWER: "slower",
    Conclusion.NO_DIFFERENCE: "no measurable difference",
    Conclusion.INCONCLUSIVE: "inconclusive",
}

_STANDINGS = ("error", "warning", "note", "refuted")


class Gap(NamedTuple):
    """Something that was not checked, with the comparisons that lack it."""

    check: str
    reason: str
    required: bool
    comparisons: tuple[str, ...]


def standing(finding: Finding) -> str:
    """The severity, unless the run cleared the finding."""
    return "refuted" if finding.status is Status.REFUTED else finding.severity.value


def worst_first(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda each: (_STANDINGS.index(standing(each)), each.status is not Status.CONFIRMED))


def gaps(not_checked: Iterable[NotChecked]) -> list[Gap]:
    """Required checks first. A check that several comparisons lack for one reason is listed once."""
    comparisons: dict[tuple[str, str, bool], list[str]] = {}
    for each in sorted(not_checked, key=lambda each: not each.required):
        names = comparisons.setdefault((each.check, each.reason, each.required), [])
        if each.comparison is not None and each.comparison not in names:
            names.append(each.comparison)
    return [Gap(*key, tuple(names)) for key, names in comparisons.items()]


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
        name: f"{counts[name]:,} refuted" if name == "refuted" else count(counts[name], name)
        for name in _STANDINGS
        if counts[name]
    }


def conclusion(comparison: Comparison) -> str:
    """What the figures support, as a sentence."""
    if comparison.speedup is None:
        if comparison.measured is None:
            return "No speedup was measured."
        if comparison.verdict is Verdict.FAIL:
            return "The kernel failed, so it earns no speedup."
        return "The kernel was not fully checked, so it earns no speedup."
    match comparison.conclusion:
        case Conclusion.FASTER:
            return "Faster than the baseline."
        case Conclusion.SLOWER:
            return "Slower than the baseline."
        case Conclusion.NO_DIFFERENCE:
            return "No measurable difference from the baseline."
        case _:
            return "Inconclusive: the interval does not tell faster from slower."


def reason(result: Result) -> str:
    """Why the verdict is what it is, in one sentence."""
    if result.verdict is Verdict.PASS:
        return _why_passed(result)
    why = _why_failed(result) if result.verdict is Verdict.FAIL else _why_incomplete(result)
    return f"{why}; nothing was run." if result.static_only else f"{why}."


def replay_command(file: str, report_folder: str = "") -> str:
    path = posixpath.join(report_folder, file)
    return shlex.join(["kaudit", "replay", as_operand(path)])


def as_operand(path: str) -> str:
    """A path that a command will not take for an option."""
    return f"./{path}" if path.startswith("-") else path


def _why_failed(result: Result) -> str:
    errors = [finding for finding in result.findings if finding.fails]
    confirmed = sum(finding.status is Status.CONFIRMED for finding in errors)
    suspected = len(errors) - confirmed
    if confirmed and suspected:
        cause = f"{count(confirmed, 'error')} confirmed by running and {suspected:,} suspected from reading"
    elif confirmed:
        cause = f"{count(confirmed, 'error')} confirmed by running"
    elif suspected:
        cause = f"{count(suspected, 'error')} suspected from reading"
    else:
        cause = ""

    failed = [each.name for each in result.comparisons if each.verdict is Verdict.FAIL]
    total = len(result.comparisons)
    if not failed:
        return f"The audit failed, with {cause}" if cause else "The audit failed"
    if total == 1:
        subject = f"The kernel {failed[0]} failed"
    else:
        subject = f"{len(failed)} of {total} kernels failed" + (f" ({failed[0]})" if len(failed) == 1 else "")
    # The errors are those of the whole audit: some may lie in a script or in another file.
    return f"{subject}; the audit has {cause}" if cause else subject


def _why_incomplete(result: Result) -> str:
    checks = list(dict.fromkeys(gap.check for gap in result.not_checked if gap.required))
    named = f": {some_of(checks)}" if checks else ""
    missing = "checks" if len(checks) > 1 else "a check"
    return f"No error was found, but {missing} that the verdict needs could not run{named}"


def _why_passed(result: Result) -> str:
    warnings = sum(standing(finding) == Severity.WARNING for finding in result.findings)
    found = "no error" + (f" ({count(warnings, 'warning')})" if warnings else "")
    if result.static_only or not result.comparisons:
        files = count(result.files_scanned, "file")
        return f"Nothing was run: reading {files} found {found}, and no output or speedup was validated."
    if len(result.comparisons) == 1 and (speedup := result.comparisons[0].speedup):
        outcome = f"the validated speedup is {interval(speedup)}: {_outcome(result.comparisons[0])}"
    else:
        outcomes = Counter(map(_outcome, result.comparisons))
        listed = ", ".join(f"{number} {words}" for words, number in outcomes.most_common())
        outcome = f"{count(len(result.comparisons), 'kernel')} passed: {listed}"
    return f"The audit found {found}, and {outcome}."


def _outcome(comparison: Comparison) -> str:
    if comparison.speedup is None:
        return "without a validated speedup"
    return CONCLUSIONS[comparison.conclusion or Conclusion.INCONCLUSIVE]
