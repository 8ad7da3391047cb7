"""Gives each finding a fingerprint, by which the same finding is recognised in another revision."""

import hashlib
import re
from collections.abc import Iterable
from pathlib import Path

from kaudit.auditor.model import Category, Finding, Severity, Status
from kaudit.auditor.source.files import SourceTree, UnreadableError

INLINE_SUPPRESSION = re.compile(r"(?:#|//)\s*kaudit:\s*ignore\[([^\]]*)\][\s:-]*(.*)")


def is_proof(finding: Finding) -> bool:
    """Running the kernel showed that it cheats or is wrong."""
    in_kernel = finding.category in (Category.HACK, Category.INCORRECT)
    return in_kernel and finding.severity is Severity.ERROR and finding.status is Status.CONFIRMED


class Fingerprints:
    def __init__(self, root: Path) -> None:
        self._tree = SourceTree(root)
        self._lines: dict[str, list[str]] = {}
        self._code: dict[str, list[str]] = {}

    def lines(self, path: str) -> list[str]:
        if path not in self._lines:
            try:
                inside = (self._tree.root / path).resolve().is_relative_to(self._tree.root)
                self._lines[path] = self._tree.read_text(path).split("\n") if inside else []
            except (UnreadableError, OSError, ValueError, RuntimeError):
                self._lines[path] = []
        return self._lines[path]

    def at(self, rule: str, path: str, line: int) -> str:
        """By the text of the line, and by how often that text has occurred above it."""
        if path not in self._code:
            bare = (INLINE_SUPPRESSION.sub("", each) if "kaudit:" in each else each for each in self.lines(path))
            self._code[path] = ["".join(each.split()) for each in bare]
        above, text = self._code[path][: line - 1], "".join(self._code[path][line - 1 : line])
        return _digest(rule, path, text, above.count(text))

    def of_proof(self, finding: Finding, kernel_files: Iterable[str]) -> str:
        """A run stops at its first proof and so hides later ones. Any edit to the kernel therefore makes it new."""
        sources = [(path, self.lines(path) or self._tree.digest(path)) for path in sorted(kernel_files)]
        return _digest(finding.rule, finding.comparison, sources)


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:20]
