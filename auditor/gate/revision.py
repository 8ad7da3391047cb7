"""A git revision of the audited folder, laid out in a scratch folder, with its configuration and its tasks."""

import os
import shutil
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from kaudit.auditor.config.loading import LoadedConfig, load_config
from kaudit.auditor.config.schema import Config
from kaudit.auditor.errors import UsageError
from kaudit.auditor.files import embedded
from kaudit.auditor.gate.git import Git
from kaudit.auditor.gate.transplant import CHANGE_FOLDER
from kaudit.auditor.model import NotChecked
from kaudit.auditor.options import Options
from kaudit.auditor.source.files import NATIVE_SUFFIXES, PYTHON_SUFFIXES
from kaudit.auditor.tasks.discovery import discover
from kaudit.auditor.tasks.files import read_module
from kaudit.auditor.tasks.task import Entry, Task

_SOURCE_SUFFIXES = PYTHON_SUFFIXES + NATIVE_SUFFIXES


@dataclass(frozen=True)
class Revision:
    root: Path
    config: LoadedConfig
    tasks: list[Task]
    gaps: list[NotChecked]


@dataclass(frozen=True)
class Counterparts:
    """How a change's tasks relate to a revision's. The keys are the names of the change's tasks."""

    same_kernel: dict[str, Task]
    definitions: dict[str, Task]
    """Also for new kernels that solve a problem which the revision has."""
    left_over: list[Task]
    """The revision's tasks whose kernel the change no longer lists."""


@dataclass(frozen=True)
class History:
    git: Git
    root: Path
    """The audited folder."""
    unversioned: Sequence[str]
    scratch: Path
    options: Options
    only: str | None
    """The one file that is audited, if it is not the whole folder."""

    def check_out(self, commit: str, folder: str) -> Revision:
        root = self.scratch / folder / self.root.name
        root.mkdir(parents=True)
        files = self.git.files_at(commit)
        self.git.write_files({path: files[path] for path in files if path.split("/")[0] != CHANGE_FOLDER}, root)
        _copy(self.root, (path for path in self.unversioned if path not in files), root)
        try:
            chosen = self.options.config and self.trusted_copy(commit, self.options.config)
            lacks_chosen = self.options.config is not None and chosen is None
            config = LoadedConfig(Config()) if lacks_chosen else load_config(root, chosen)
            return Revision(root, config, *self.discover(root, config))
        except UsageError as error:
            said = (
                str(error)
                .replace(f"{root}/", "")
                .replace(str(root), "the folder")
                .replace(f"{self.scratch / commit}/", "")
            )
            raise UsageError(f"in the base revision {commit[:12]}: {said}") from None

    def trusted_copy(self, commit: str, file: Path) -> Path | None:
        """A file that the caller named: itself if it lies outside the repo, or else that commit's version, if any."""
        # Only the folders above the repo are resolved, since the change could make any part within it a link.
        named = Path(os.path.abspath(file))  # noqa: PTH100
        top = next((folder for folder in reversed(named.parents) if folder.resolve() == self.git.top), None)
        inside = self.git.top / named.relative_to(top) if top else named.resolve()
        if not inside.is_relative_to(self.git.top):
            return file
        if (content := self.git.read(commit, inside)) is None:
            return None
        copy = self.scratch / commit / inside.relative_to(self.git.top)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(content)
        return copy

    def discover(self, root: Path, config: LoadedConfig) -> tuple[list[Task], list[NotChecked]]:
        output = self.options.output
        return discover(root, config, [output.resolve()] if output else [], only=self.only)

    def counterparts(self, revision: Revision, tasks: Sequence[Task], added: Collection[str]) -> Counterparts:
        left_over, same_kernel = list(revision.tasks), dict[str, Task]()
        for by_name in (True, False):
            for task in (task for task in tasks if task.name not in same_kernel):
                alike = (old for old in left_over if _same(old.candidate, task.candidate))
                if old := next((old for old in alike if not by_name or old.name == task.name), None):
                    same_kernel[task.name] = old
                    left_over.remove(old)
        definitions = dict(same_kernel)
        for task in (task for task in tasks if task.name not in same_kernel):
            beside = (same_kernel[each.name] for each in tasks if each.name in same_kernel and _twins(each, task))
            replaced = (old for old in left_over if _same(old.reference, task.reference))
            if old := next(beside, None) or next(replaced, None):
                definitions[task.name] = old
        unknown = [task for task in tasks if task.name not in definitions]
        return Counterparts(same_kernel, definitions | self._unsolved(revision, unknown, added), left_over)

    def _unsolved(self, revision: Revision, tasks: Sequence[Task], added: Collection[str]) -> dict[str, Task]:
        """A problem without a kernel is no task yet. It shows once the change's kernel is put beside it."""
        tasks = [task for task in tasks if read_module(revision.root / task.reference.path) or task.placed]
        if not tasks:
            return {}
        kernels = {
            embedded.split(task.candidate.path)[0] for task in tasks if task.candidate.path != task.reference.path
        }
        folders = {Path(path).parent for path in kernels}
        sources = {path for path in added if Path(path).parent in folders and path.endswith(_SOURCE_SUFFIXES)}
        trial = revision.root.parent.with_suffix(".trial") / revision.root.name
        shutil.copytree(revision.root, trial, symlinks=True, copy_function=os.link)
        _copy(self.root, kernels | sources, trial)
        found = self.discover(trial, revision.config)[0]
        return {
            task.name: old
            for task in tasks
            for old in found
            if _same(old.candidate, task.candidate) and _same(old.reference, task.reference)
        }


def _same(one: Entry, other: Entry) -> bool:
    return (one.path, one.name) == (other.path, other.name)


def _twins(one: Task, other: Task) -> bool:
    same_entries = _same(one.reference, other.reference) and _same(one.inputs, other.inputs)
    return same_entries and one.settings.shapes == other.settings.shapes


def _copy(source: Path, paths: Iterable[str], destination: Path) -> None:
    for path in paths:
        copy = destination / path
        if os.access(source / path, os.R_OK) and copy.parent.resolve().is_relative_to(destination):
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.unlink(missing_ok=True)
            shutil.copy2(source / path, copy, follow_symlinks=False)
