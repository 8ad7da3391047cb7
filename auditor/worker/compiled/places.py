"""Maps the lines that a compiler names to lines of the repo."""

import re
import traceback
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

from kaudit.auditor.ipc.compiled_code import Place
from kaudit.auditor.worker.compiled.nvcc import INLINE_FILE
from kaudit.auditor.worker.compiled.ptx import SourceLine

_NEIGHBOURS = (-3, -2, -1, 1, 2, 3)


class Places:
    def __init__(self, root: Path, files: Sequence[str] = (), inline_text: str = "") -> None:
        """A string that was compiled, `inline_text`, is looked for in `files`."""
        self.root = root
        self.files = files
        self._rows = [_plain(row) for row in inline_text.split("\n")]
        self._found: dict[SourceLine, Place | None] = {}

    def first(self, lines: Iterable[SourceLine]) -> Place | None:
        """The first of these lines that lies in the repo."""
        for line in lines:
            if line not in self._found:
                self._found[line] = self._find(*line) if line[1] > 0 else None
            if place := self._found[line]:
                return place
        return None

    def caller(self) -> Place | None:
        return self.first((frame.filename, frame.lineno or 0) for frame in reversed(traceback.extract_stack()))

    def _find(self, file: str, line: int) -> Place | None:
        if file == INLINE_FILE:
            return self._written_at(line - 1)
        path = Path(file).resolve()
        inside = file.startswith("/") and path.is_relative_to(self.root)
        return Place(path=path.relative_to(self.root).as_posix(), line=line) if inside else None

    def _written_at(self, row: int) -> Place | None:
        """A string may be joined from parts or filled in, so the row is found by its text and its neighbours'."""
        if row >= len(self._rows):
            return None
        agreement = {}
        for path, lines in self._written.items():
            for number, line in enumerate(lines):
                around = (each for each in _NEIGHBOURS if _same(self._rows, row + each, lines, number + each))
                score = 4 * (bool(self._rows[row]) and self._rows[row] in line) + sum(1 for _ in around)
                if score > 1:
                    agreement[path, number] = score
        best = max(agreement, key=agreement.__getitem__, default=None)
        return Place(path=best[0], line=best[1] + 1) if best else None

    @cached_property
    def _written(self) -> dict[str, list[str]]:
        files = (self.root / path for path in self.files)
        return {
            file.relative_to(self.root).as_posix(): list(map(_plain, file.read_text(errors="replace").split("\n")))
            for file in files
            if file.is_file()
        }


def _plain(row: str) -> str:
    """Without what a Python literal writes otherwise."""
    return re.sub(r"[\s{}\\]", "", row)


def _same(rows: list[str], row: int, lines: list[str], number: int) -> bool:
    return 0 <= row < len(rows) and 0 <= number < len(lines) and rows[row] == lines[number] != ""
