"""Sets a change's lines against the code that ran. A pass says nothing of a line that nothing reached."""

from collections.abc import Sequence
from dataclasses import replace
from difflib import SequenceMatcher
from functools import cache
from pathlib import Path

from kaudit.auditor.compare.records import ComparisonRun
from kaudit.auditor.model import Category, Finding, NotChecked, UnrunCode
from kaudit.auditor.tasks.files import read_module

_MOST_NAMED = 4


class ChangedLines:
    def __init__(self, fork: Path, root: Path, changed: frozenset[str] | set[str]) -> None:
        @cache
        def of(path: str) -> frozenset[int]:
            if path not in changed:
                return frozenset()
            old, new = ([_code(line) for line in read_module(each / path).splitlines()] for each in (fork, root))
            edits = SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
            return frozenset(
                n + 1 for kind, _, _, start, end in edits if kind != "equal" for n in range(start, end) if new[n]
            )

        self.of = of
        self._changed = changed

    def applied_to(self, runs: Sequence[ComparisonRun], entries: dict[str, tuple[str, int]]) -> list[ComparisonRun]:
        """`entries` has each task's kernel, which is where a finding is placed if nothing shows a better line."""
        return [
            self._with_gaps(self._placed(run, entries[name]), runs) if (name := run.comparison.name) in entries else run
            for run in runs
        ]

    def _with_gaps(self, run: ComparisonRun, runs: Sequence[ComparisonRun]) -> ComparisonRun:
        comparison, coverage = run.comparison, run.comparison.coverage
        edited = sorted(path for path in run.reach & self._changed)
        if comparison.numerics is None or any(each.fails for each in run.findings):
            return run
        gaps = [
            NotChecked(
                check=f"which changed lines of {path} ran",
                reason="They could not be watched.",
                required=path.endswith(".py"),
                comparison=comparison.name,
            )
            for path in edited
            if self.of(path) and (coverage is None or not path.endswith(".py"))
        ]
        if coverage is not None:
            unrun = [each.model_copy(update={"changed": bool(self._lines_in(each))}) for each in coverage.unrun]
            comparison = comparison.model_copy(update={"coverage": coverage.model_copy(update={"unrun": tuple(unrun)})})
            for kind in dict.fromkeys(each.kind for each in unrun if each.changed):
                lines = [(each.path, line) for each in unrun if each.kind == kind for line in self._lines_in(each)]
                if lines := [each for each in lines if not any(each in other.lines_run for other in runs)]:
                    gaps.append(
                        _gap(lines, kind, coverage.shapes_to_add).model_copy(update={"comparison": comparison.name})
                    )
        return replace(run, comparison=comparison, not_checked=(*run.not_checked, *gaps))

    def _lines_in(self, span: UnrunCode) -> list[int]:
        return sorted(line for line in self.of(span.path) if span.first <= line <= span.last)

    def _placed(self, run: ComparisonRun, entry: tuple[str, int]) -> ComparisonRun:
        paths = sorted(run.reach, key=lambda path: (path != entry[0], path))
        lines = [(path, line) for path in paths for line in sorted(self.of(path))]
        if (
            first := next((each for each in lines if each >= entry or each[0] != entry[0]), None)
            or next(iter(lines), None)
        ) is None:
            return run

        def moved(finding: Finding) -> Finding:
            is_unplaced = (finding.path, finding.line) == entry and finding.category is not Category.TASK
            return finding.model_copy(update={"path": first[0], "line": first[1]}) if is_unplaced else finding

        return replace(run, findings=tuple(map(moved, run.findings)))


def _code(line: bytes) -> bytes:
    """Without a comment. One after a string is left alone, since the string may hold the `#`."""
    code = line.partition(b"#")[0]
    return (line if b"'" in code or b'"' in code else code).rstrip()


def _gap(lines: list[tuple[str, int]], kind: str, shapes: Sequence[str]) -> NotChecked:
    named = ", ".join(f"{path}:{line}" for path, line in lines[:_MOST_NAMED])
    check = f"the changed code at {named}" + f" and {len(lines) - _MOST_NAMED} more lines" * (len(lines) > _MOST_NAMED)
    if kind != "code":
        why = {"error path": "It is an error path", "another device": "It is for another device"}
        return NotChecked(check=check, reason=f"{why.get(kind, 'It runs on the GPU, where no line can be watched')}.")
    cure = f"Add a shape that reaches it to `shapes` on the base, such as one with {' or '.join(shapes[:3])}."
    other = "Add a shape or a task that reaches it on the base. For a backward pass, use --backward."
    return NotChecked(
        check=check, reason=f"No call that was checked ran it. {cure if shapes else other}", required=True
    )
