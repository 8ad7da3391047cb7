"""Gives each finding its fix and its source, so that a report needs nothing but the result."""

import importlib.util
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from kaudit.auditor.files import embedded
from kaudit.auditor.files.folders import is_visible_in
from kaudit.auditor.model import Excerpt, Finding
from kaudit.auditor.tasks.files import read_module
from kaudit.rules.registry import find_rule

_CONTEXT_LINES = 3
_LONGEST_LINE = 400


def with_context(root: Path, findings: Iterable[Finding]) -> tuple[Finding, ...]:
    @cache
    def lines_of(path: str) -> list[str]:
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

    def completed(finding: Finding) -> Finding:
        lines, first = lines_of(finding.path), max(finding.line - _CONTEXT_LINES, 1)
        shown = tuple(line[:_LONGEST_LINE] for line in lines[first - 1 : finding.line + _CONTEXT_LINES])
        excerpt = Excerpt(first_line=first, lines=shown) if finding.line <= len(lines) else None
        return finding.model_copy(update={"fix": finding.fix or find_rule(finding.rule).fix, "excerpt": excerpt})

    return tuple(map(completed, findings))
