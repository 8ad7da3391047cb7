"""A change set against its base: which tasks it has, who defines each, and what it did to their definitions."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import product
from pathlib import Path

from kaudit.auditor.config.loading import LoadedConfig, config_path, load_config
from kaudit.auditor.gate import definitions
from kaudit.auditor.gate.accepted import suppressions_in
from kaudit.auditor.gate.dependencies import Dependencies, defining_files
from kaudit.auditor.gate.fingerprints import Fingerprints
from kaudit.auditor.gate.git import Git
from kaudit.auditor.gate.revision import History
from kaudit.auditor.gate.transplant import CHANGE_FOLDER, copy_change, transplanted
from kaudit.auditor.gate.waivers import Waivers, check_suppressions, inline_suppressions
from kaudit.auditor.model import DefinitionChange, Suppression
from kaudit.auditor.options import Options
from kaudit.auditor.tasks.files import read_module, top_level_names
from kaudit.auditor.tasks.task import Task


@contextmanager
def open_proposal(target: Path, options: Options) -> Iterator["Proposal"]:
    # Scans are cached by path, so the folder has the same name each time, unless another audit holds that.
    name = f"kaudit-base-{hashlib.sha256(os.fsencode(target.resolve())).hexdigest()[:16]}"
    scratch, base_options = Path(tempfile.gettempdir(), name), options
    try:
        scratch.mkdir(mode=0o700)
    except FileExistsError:
        scratch, base_options = Path(tempfile.mkdtemp(prefix=name)), replace(options, use_cache=False)
    try:
        yield Proposal(target, base_options, scratch.resolve())
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


class Proposal:
    """A change under review. It is graded by the base's latest commit, so that branching early gains nothing.

    What the change *did* is measured from the fork, so that it is not blamed for what the base has done since.
    """

    def __init__(self, target: Path, options: Options, scratch: Path) -> None:
        assert options.base is not None
        folder = target if target.is_dir() else target.parent
        self.root, self._options = folder.resolve(), options
        self.skip = (options.output.resolve(),) if options.output else ()
        git = Git(self.root)
        self.commit, self._fork_commit = git.base_commits(options.base)
        self.files = git.working_tree(git.files_at(self._fork_commit), self.skip)
        only = None if target.is_dir() else target.name
        history = self._history = History(git, self.root, self.files.unversioned, scratch, options, only)
        self.base = history.check_out(self.commit, "base")
        self.fork = self.base if self._fork_commit == self.commit else history.check_out(self._fork_commit, "fork")

        self._own_config = load_config(folder, options.config)
        check_suppressions(self._own_config, options)
        self._own_tasks, self.gaps = history.discover(self.root, self._own_config)
        is_callers = options.config is not None and self.base.config.path == options.config
        self.config = self._own_config
        if not is_callers:
            self.config = definitions.under_policy_of(self.base.config.settings, self._own_config)
        self.at_base = history.counterparts(self.base, self._own_tasks, self.files.added)
        self.at_fork = self.at_base
        if self.fork is not self.base:
            self.at_fork = history.counterparts(self.fork, self._own_tasks, self.files.added)

        governed = history.discover(self.root, self.config)[0]
        self.new_tasks = {task.name: task for task in governed if task.name not in self.at_base.definitions}
        self._as_proposed = {task.name: task for task in self._own_tasks}
        self.tasks = [self.new_tasks.get(task.name) or self._graded(task) for task in governed]
        """Each has its definition from the base, unless it is new."""
        for old in filter(self._has_kernel_of, self.at_base.left_over):
            name = f"{old.name} (base)" if old.name in self._as_proposed else old.name
            self.tasks.append(replace(old, name=name, root=self.root))

        pythonpath = {folder for task in self.tasks for folder in task.settings.pythonpath}
        self.sources = Dependencies(self.root, self.files.changed, pythonpath)
        kernels = {task.candidate.path for task in self.tasks}
        self.affected = None if only else self.sources.affected(self.fork.root, kernels, self.skip)
        """The files to read, beside the tasks' own. None for all."""

    def runnable(self, task: Task) -> Task:
        if task.name in self.new_tasks:
            return task
        if not (self.base.root / CHANGE_FOLDER).exists():
            copy_change(self.root, self.skip, self.base.root)
        return transplanted(task, self._as_proposed.get(task.name, task), self.base.root)

    def rebuilds(self, task: Task) -> bool:
        """Whether the change builds or imports this kernel in another way."""
        old, own = self.at_fork.same_kernel.get(task.name), self._as_proposed.get(task.name)
        return len({repr((each.settings.build, each.settings.pythonpath)) for each in (old, own) if each}) > 1

    def waivers(self) -> Waivers:
        path = config_path(self.root, self._own_config)
        return Waivers(
            self.base.config, path, Fingerprints(self.base.root), self._accepted_at(self.commit), self._options
        )

    def definition_changes(self) -> Iterator[DefinitionChange]:
        config, path = self._own_config, config_path(self.root, self._own_config)
        if self.fork.config.path or self.at_fork.definitions:
            old, new = map(definitions.repo_values, (self.fork.config.settings, config.settings))
            yield from definitions.changed_settings(old, new, config, path)
        pythonpath = {folder for task in self.fork.tasks for folder in task.settings.pythonpath}
        # In the change too, where a new file may shadow one that the reference imports.
        sources = [Dependencies(root, self.files.changed, pythonpath) for root in (self.fork.root, self.root)]
        for task in self._own_tasks:
            # Unless the configuration was edited, the settings came from the layout's own files.
            in_config = config.path is not None and (
                config.text != self.fork.config.text or task.name in self.new_tasks
            )
            place = (config, path) if in_config else (LoadedConfig(config.settings), task.reference.path)
            if before := self.at_fork.definitions.get(task.name):
                old, new = map(definitions.task_values, (before, task))
                yield from definitions.changed_settings(old, new, *place, (task.name,))
                yield from self._edited_files(replace(before, name=task.name), sources)
            elif task.name in self.new_tasks:
                old, new = map(definitions.task_values, (self.new_tasks[task.name], task))
                for asked in definitions.changed_settings(old, new, *place, (task.name,)):
                    detail = f"The new task {task.name} sets its own `{asked.part}`."
                    yield asked.model_copy(update={"detail": detail, "loosens": False})
        yield from map(self._dropped, self.at_fork.left_over)
        yield from self._added_waivers()

    def _graded(self, task: Task) -> Task:
        old = self.at_base.definitions[task.name]
        settings = old.settings.model_copy(update={"claimed": task.settings.claimed})
        candidate = replace(task.candidate, dtype=old.candidate.dtype, eval_mode=old.candidate.eval_mode)
        own = {key: getattr(task, key) for key in ("name", "root", "rivals", "claim_source")}
        return replace(old, settings=settings, candidate=candidate, **own)

    def _has_kernel_of(self, task: Task) -> bool:
        file, entry = self.root / task.candidate.path, task.candidate
        # In a layout the file is the kernel, even if it now hides its entry point from discovery.
        if file.suffix != ".py" or not task.settings.candidate:
            return bool(read_module(file))
        return not {"*", entry.name.partition(".")[0]}.isdisjoint(top_level_names(read_module(file)))

    def _edited_files(self, task: Task, sources: list[Dependencies]) -> Iterator[DefinitionChange]:
        kernels = {each.candidate.path for each in (*self.fork.tasks, task)}
        parts: dict[str, str] = {}
        for (start, part), tree in product(defining_files(task).items(), sources):
            files = tree.closure([start], without=kernels)
            for path in sorted(files | (tree.changed_data(files) - kernels)):
                parts.setdefault(path, part)
        for path, part in parts.items():
            if path in self.files.changed and path != config_path(self.root, self._own_config):
                yield from definitions.changed_file(self.fork.root, self.root, path, part, task)

    def _dropped(self, old: Task) -> DefinitionChange:
        replaced = any(each is old for each in self.at_fork.definitions.values())
        stays = self._has_kernel_of(old)
        did = "gives another kernel to" if replaced else "removes"
        return DefinitionChange(
            path=old.candidate.path,
            line=old.candidate.line if stays else 1,
            part="task",
            detail=f"The change {did} the task {old.name}{', but keeps its kernel' if stays else ''}.",
            loosens=stays and not replaced,
            comparisons=(old.name,),
        )

    def _added_waivers(self) -> Iterator[DefinitionChange]:
        file = self._options.baseline
        now = suppressions_in(file, file) if file and file.exists() else {}
        before = self._accepted_at(self._fork_commit)
        if self.base.config.settings.inline_suppressions:
            for path in sorted(self.files.changed):
                now |= inline_suppressions(Fingerprints(self.root), path)
                before |= inline_suppressions(Fingerprints(self.fork.root), path)
        for added in (now[key] for key in now if key not in before):
            inline = added.kind == "inline"
            yield DefinitionChange(
                path=added.path if inline else Path(os.path.relpath(Path(added.path).resolve(), self.root)).as_posix(),
                line=added.line,
                part="inline suppression" if inline else "accepted findings",
                detail=f"The change waives a finding at {added.path}:{added.line}, with the reason: {added.reason}",
                loosens=True,
            )

    def _accepted_at(self, commit: str) -> dict[str, Suppression]:
        file = self._options.baseline
        copy = file and self._history.trusted_copy(commit, file)
        return suppressions_in(copy, file) if file and copy else {}
