"""Reads the call stack of a running test."""

from collections.abc import Iterator
from pathlib import Path
from types import FrameType

import torch

from kaudit.auditor.ipc.traces import Place
from kaudit.auditor.tasks.library_tests import is_test_code


class Stacks:
    def __init__(self, root: Path) -> None:
        self.prefix = f"{root}/"

    def place(self, file: str, line: int) -> Place | None:
        return Place(path=file.removeprefix(self.prefix), line=line or 1) if file.startswith(self.prefix) else None

    def in_repo(self, frame: FrameType) -> list[Place]:
        """Innermost first."""
        return [place for _, place in self._frames(frame) if place]

    def since_test(self, frame: FrameType) -> list[FrameType]:
        """Innermost first, up to the outermost frame of the repo."""
        frames = list(self._frames(frame))
        while frames and frames[-1][1] is None:
            frames.pop()
        return [each for each, _ in frames]

    def in_test(self, frame: FrameType) -> bool:
        """Whether the innermost frame of the repo is a test's."""
        return next((is_test_code(place.path) for _, place in self._frames(frame) if place), False)

    def op(self, frame: FrameType) -> str:
        """The outermost function or module on the way to a launch that is the library's, and no mere decorator."""
        frames = [(each, place) for each, place in self._frames(frame) if place][::-1]
        own = [each for each, place in frames if not is_test_code(place.path)] or [each for each, _ in frames[-1:]]
        for each in own:
            if isinstance(module := each.f_locals.get("self"), torch.nn.Module):
                return type(module).__name__
            if "<" not in each.f_code.co_qualname:
                return each.f_code.co_qualname.removesuffix(".forward")
        return own[0].f_code.co_name if own else ""

    def _frames(self, frame: FrameType | None) -> Iterator[tuple[FrameType, Place | None]]:
        while frame is not None:
            yield frame, self.place(frame.f_code.co_filename, frame.f_lineno)
            frame = frame.f_back
