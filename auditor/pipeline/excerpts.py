"""Copies source, edits and the rules' texts into a result, so that a report needs nothing else."""

import importlib.util
from collections.abc import Iterable, Iterator
from difflib import SequenceMatcher
from functools import cache, partial
from inspect import cleandoc
from pathlib import Path

from kaudit.auditor.files import embedded
from kaudit.auditor.files.folders import is_visible_in
from kaudit.auditor.model import Excerpt, Finding, Hunk, RuleText
from kaudit.auditor.tasks.files import read_module
from kaudit.rules.registry import find_rule

_CONTEXT_LINES = 3
_LONGEST_LINE = 400
_LONGEST_HUNK, _MOST_CHANGED_LINES = 200, 2000


def with_context(root: Path, findings: Iterable[Finding]) -> tuple[Finding, ...]:
    lines_of = cache(partial(_lines, root))

    def completed(finding: Finding) -> Finding:
        lines, first = lines_of(finding.path), max(finding.line - _CONTEXT_LINES, 1)
        shown = tuple(line[:_LONGEST_LINE] for line in lines[first - 1 : finding.line + _CONTEXT_LINES])
        excerpt = Excerpt(first_line=first, lines=shown) if finding.line <= len(lines) else None
        column = finding.column
        if excerpt and column is None and not finding.path.endswith(".ipynb"):
            line = lines[finding.line - 1]
            column = 1 + len(line) - len(line.lstrip()) if line.strip() else 1
        fix = finding.fix or find_rule(finding.rule).fix
        return finding.model_copy(update={"fix": fix, "excerpt": excerpt, "column": column})

    return tuple(map(completed, findings))


def rule_texts(findings: Iterable[Finding]) -> tuple[RuleText, ...]:
    rules = map(find_rule, dict.fromkeys(each.rule for each in findings))
    return tuple(RuleText(id=rule.id, summary=rule.summary, why=cleandoc(type(rule).__doc__ or "")) for rule in rules)


def hunks(before: Path, after: Path, paths: Iterable[str]) -> Iterator[Hunk]:
    """The edits between two folders, until a report has no more room."""
    room = _MOST_CHANGED_LINES
    for path in paths:
        old, new = _lines(before, path), _lines(after, path)
        for edits in SequenceMatcher(None, old, new).get_grouped_opcodes(_CONTEXT_LINES) if new else ():
            lines = []
            for kind, old_start, old_end, start, end in edits:
                lines += [f"-{line}" for line in old[old_start:old_end] if kind != "equal"]
                lines += [f"{' ' if kind == 'equal' else '+'}{line}" for line in new[start:end]]
            shown = tuple(line[:_LONGEST_LINE] for line in lines[:_LONGEST_HUNK])
            yield Hunk(path=path, first_line=edits[0][3] + 1, lines=shown, left_out=len(lines) - len(shown))
            if (room := room - len(shown)) <= 0:
                return


def _lines(root: Path, path: str) -> list[str]:
    # A worker can name any path, and a link can lead anywhere. Neither may pull other files into a report.
    try:
        file = (root / path).resolve()
        document = Path(embedded.split(file.as_posix())[0]).resolve()
    except (OSError, ValueError, RuntimeError):
        return []
    source = read_module(file) if is_visible_in(document, root) else b""
    try:
        text = importlib.util.decode_source(source)
    except (SyntaxError, ValueError, LookupError):
        text = source.decode(errors="replace").replace("\r\n", "\n")
    return text.removesuffix("\n").split("\n") if source else []
