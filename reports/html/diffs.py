"""The lines of a change, as the page shows them beside a finding."""

from typing import NamedTuple

from kaudit.auditor.model import Change, Finding, Hunk

_AROUND_A_FINDING = 12
_KINDS = {"+": "added", "-": "removed"}


class Line(NamedTuple):
    kind: str
    number: int
    """In the file as the change has it. A removed line has that of the line after it."""
    text: str


def numbered(hunk: Hunk) -> list[Line]:
    lines, number = [], hunk.first_line
    for text in hunk.lines:
        lines.append(Line(_KINDS.get(text[:1], "kept"), number, text))
        number += not text.startswith("-")
    return lines


def nearest(finding: Finding, change: Change | None) -> list[Line]:
    """The edit that is closest to a finding in its file, with some lines on either side."""
    hunks = [numbered(each) for each in change.hunks if each.path == finding.path] if change else []
    edits = [(lines, index) for lines in hunks for index, line in enumerate(lines) if line.kind != "kept"]
    if not edits:
        return []
    lines, index = min(edits, key=lambda edit: abs(edit[0][edit[1]].number - finding.line))
    return lines[max(index - _AROUND_A_FINDING, 0) : index + _AROUND_A_FINDING + 1]
