"""The files and settings in which a layout's adapter looks for tasks."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from kaudit.auditor.config.schema import TaskSettings
from kaudit.auditor.errors import UsageError
from kaudit.auditor.files.folders import checkout_around, is_visible_in
from kaudit.auditor.model import NotChecked
from kaudit.auditor.tasks.task import Shape

_MOST_TIMED_SHAPES = 6


@dataclass(frozen=True)
class Search:
    root: Path
    files: Sequence[Path]
    settings: TaskSettings
    """The configuration's. What it sets wins over what a format says."""

    def relative(self, path: Path) -> str:
        return Path(os.path.relpath(path, self.root)).as_posix()

    def named(self, *names: str) -> list[Path]:
        return [path for path in self.files if path.name in names and self.holds(path)]

    @cached_property
    def repo(self) -> Path:
        return checkout_around(self.root)

    def holds(self, path: Path) -> bool:
        real = Path(os.path.realpath(path))
        return is_visible_in(real, self.root if real.is_relative_to(self.root) else self.repo)

    def referred_to(self, name: str, folder: Path, document: Path) -> Path:
        """The file that a task's document names. It must lie in the repo, and not be hidden."""
        name = name.replace("\\", "/")
        if "\0" in name or Path(name).is_absolute() or not self.holds(folder / name):
            cure = "If it is part of the repo, audit a folder that holds both"
            raise UsageError(f"{document}: {name!r:.200} leaves {self.repo} or is hidden, and is refused. {cure}")
        return Path(os.path.realpath(folder / name))

    def settings_with(self, **found: Any) -> TaskSettings:
        usual = TaskSettings()
        unset = {key: value for key, value in found.items() if getattr(self.settings, key) == getattr(usual, key)}
        return self.settings.model_copy(update=unset)

    def shapes(self, benchmarks: Sequence[Shape], tests: Sequence[Shape] = ()) -> tuple[list[Shape], tuple[Shape, ...]]:
        """Those to time, evenly spread from the first to the last, and those where only the output is checked."""
        if self.settings.shapes != TaskSettings().shapes:
            return self.settings.shapes, ()
        listed = _distinct(benchmarks or tests)
        count = min(len(listed), _MOST_TIMED_SHAPES)
        timed = [listed[round(step * (len(listed) - 1) / max(count - 1, 1))] for step in range(count)]
        return timed, tuple(shape for shape in _distinct([*tests, *listed]) if shape not in timed)

    def cannot_run(self, candidate: Path, reason: str) -> NotChecked:
        path = self.relative(candidate)
        return NotChecked(check=f"running {path}", reason=reason, required=True, path=path)


def _distinct(shapes: Sequence[Shape]) -> list[Shape]:
    return list({repr(shape): shape for shape in shapes}.values())
