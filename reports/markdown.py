"""Markdown for a pull request's comment or a job's summary."""

import re
from collections.abc import Iterable, Iterator

from kaudit.auditor.model import Comparison, Finding, Result
from kaudit.reports import checklist, figures, phrases, scope, summary
from kaudit.reports.escaping import defuse_commands, visible

# A comment on GitHub holds 65,536 characters. No section may crowd out the others.
_SECTION_LENGTH = 7_800
_LONGEST_TEXT = 600
_MARKUP = re.compile(r"[\\`*_\[\]<>&|~$#!=+{}^]")
# Mentions, references, emoji and bare links are found after Markdown is parsed, so a backslash does not stop them.
_LINKED = re.compile(r"(?<=[@#!%:])(?=[^\s\\])|(?<=www)(?=\.)|(?<=GH)(?=-\d)", re.IGNORECASE)
_WORD_JOINER = "&#8288;"


def render_markdown(result: Result) -> str:
    comparisons = sorted(result.comparisons, key=lambda each: summary.VERDICT_ORDER.index(each.verdict))
    table = "| Kernel | Verdict | Claimed | Validated | Notes |\n|---|---|---|---|---|"
    findings = [_finding(result, each) for each in phrases.unrefuted(result) if not summary.is_routine(each, result)]
    if routine := [each for each in result.findings if summary.is_routine(each, result)]:
        findings.append(f"- {_plain(summary.routine_line(routine))}")
    conditions = (
        f"- **{summary.CONDITIONS[each.outcome].capitalize()}**: {_code(phrases.demand(each))}. {_prose(each.detail)}"
        for each in sorted(result.conditions, key=lambda each: summary.VERDICT_ORDER.index(each.outcome))
    )
    gaps = (
        f"- {'**Required**' if gap.required else 'Optional'}: {_prose(phrases.missing(gap))}. {_prose(gap.reason)}"
        for gap in summary.gaps(result.not_checked)
    )
    blocks = [
        f"## kaudit: {result.verdict.upper()}",
        _prose(summary.reason(result)),
        _section(table, map(_row, comparisons)),
        summary.INTERVALS if any(each.speedup for each in comparisons) else "",
        _section("### What was covered\n", _covered(result)),
        _section("### Conditions\n", conditions),
        _section(f"### Findings: {summary.findings_line(result.findings)}\n", findings, 3 * _SECTION_LENGTH),
        _section("### The change\n", _change(result)),
        _section("### Not checked\n", gaps),
        f"To repeat this audit: {_code(result.environment.command)}" if result.environment.command else "",
    ]
    return defuse_commands("\n\n".join(filter(None, blocks)) + "\n")


def _section(heading: str, items: Iterable[str], room: int = _SECTION_LENGTH) -> str:
    lines, rest = [heading], iter(items)
    for item in rest:
        if (room := room - len(item) - 1) < 0:
            lines.append(f"\nThe full report holds {1 + sum(1 for _ in rest):,} more.")
        else:
            lines.append(item)
    return "\n".join(lines).rstrip() if len(lines) > 1 else ""


def _row(comparison: Comparison) -> str:
    name = _plain(comparison.name) + " **(new task)**" * comparison.new_task
    claimed = figures.ratio(comparison.claimed) if comparison.claimed else ""
    validated = _plain(phrases.validated(comparison))
    notes = _plain(" ".join(phrases.qualifiers(comparison)))
    return f"| {name} | {comparison.verdict} | {claimed} | **{validated}** | {notes} |"


def _finding(result: Result, finding: Finding) -> str:
    place = _code(f"{phrases.repo_path(result, finding.path)}:{finding.line}")
    message, *details = phrases.described(finding)
    lines = [f"- **{summary.standing(finding)}** {_plain(phrases.label(finding))} at {place}: {_prose(message)}"]
    if finding.fails and (excerpt := finding.excerpt):
        lines += _fenced(excerpt.lines[finding.line - excerpt.first_line :][:1], "text")
    if summary.standing(finding) != "note":
        lines += [f"  - {_prose(detail)}" for detail in details]
        if finding.patch:
            lines.append(f"  - {_code(summary.fix_command(result, finding.patch))} makes the edit.")
    return "\n".join(lines)


def _covered(result: Result) -> Iterator[str]:
    if not result.comparisons:
        return
    checks = checklist.checks(result)
    yield f"- Checks: {checklist.tally(checks)}"
    if tried := scope.tried_line(result.comparisons):
        yield f"- Tried: {_plain(tried)}"
    if unrun := scope.unrun_line(result.comparisons):
        yield f"- Not seen to run: {_plain(unrun)}"
    for check in checklist.unshown(checks):
        yield f"- Not shown: {_prose(phrases.explained(check))}"


def _change(result: Result) -> Iterator[str]:
    if (change := result.change) is None:
        return
    extent = f"{figures.count(len(change.files), 'file')} changed."
    if change.unaffected:
        extent += f" {figures.count(len(change.unaffected), 'task')} unaffected, and not audited."
    yield f"Against {_code(change.base)}: {extent}\n"
    for edit in summary.loosening_first(change.definitions):
        heading = f"- **{'Loosened' if edit.loosens else 'Edited'}**: {_prose(edit.detail)}"
        yield "\n".join([heading, *_fenced(edit.diff, "diff")])


def _fenced(lines: Iterable[str], language: str) -> list[str]:
    """Inside a list item."""
    shown = [_shortened(line.expandtabs(4)) for line in lines]
    fence = _backticks_beyond(" ".join(shown)).ljust(3, "`")
    return [f"  {line}" for line in (fence + language, *shown, fence)] if shown else []


def _prose(text: str) -> str:
    """Text in which pairs of backticks mark code, as they do in kaudit's messages."""
    parts = re.split(r"(?<!`)`([^`]+)`(?!`)", _shortened(" ".join(text.split())))
    return "".join(_code(part) if index % 2 else _plain(part) for index, part in enumerate(parts))


def _plain(text: str) -> str:
    return _WORD_JOINER.join(_MARKUP.sub(r"\\\g<0>", part) for part in _LINKED.split(_shortened(text)))


def _code(text: str) -> str:
    shown = _shortened(text)
    fence, pad = _backticks_beyond(shown), " " * ("`" in shown or not shown)
    return f"{fence}{pad}{shown}{pad}{fence}"


def _backticks_beyond(text: str) -> str:
    return "`" * (1 + max(map(len, re.findall(r"`+", text)), default=0))


def _shortened(text: str) -> str:
    shown = visible(text)
    return shown if len(shown) <= _LONGEST_TEXT else f"{shown[: _LONGEST_TEXT - 3]}..."
