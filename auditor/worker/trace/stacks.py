"""Reads the part of the current call stack that lies in the audited repo."""

import sys
from collections.abc import Iterator
from pathlib import Path
from traceback import walk_stack
from types import FrameType

from kaudit.auditor.ipc.traces import Place


class Stacks:
    def __init__(self, root: Path) -> None:
        self.prefix = f"{root}/"

    def relative(self, file: str) -> str | None:
        """None for a file outside the repo."""
        return file.removeprefix(self.prefix) if file.startswith(self.prefix) else None

    def place(self, file: str, line: int | None) -> Place | None:
        return Place(path=path, line=line or 1) if (path := self.relative(file)) else None

    def frames(self) -> Iterator[tuple[FrameType, Place]]:
        """Innermost first."""
        for frame, line in walk_stack(sys._getframe()):
            if place := self.place(frame.f_code.co_filename, line):
                yield frame, place

    def places(self) -> list[Place]:
        """Innermost first."""
        return [place for _, place in self.frames()]

    def innermost(self) -> Place | None:
        return next((place for _, place in self.frames()), None)
