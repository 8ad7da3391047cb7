"""A reusable auditor that turns a candidate's source into a reward."""

import os
import shutil
import tempfile
import threading
import time
from dataclasses import dataclass, fields, replace
from enum import StrEnum
from pathlib import Path
from typing import Self

from kaudit.auditor.compare.harness import Harness
from kaudit.auditor.compare.records import Candidate, ComparisonRun, not_run
from kaudit.auditor.config.cards import find_card
from kaudit.auditor.config.loading import LoadedConfig
from kaudit.auditor.errors import UsageError
from kaudit.auditor.files.reading import read_text
from kaudit.auditor.ipc.failures import CannotCheck
from kaudit.auditor.model import Category, Result, Verdict
from kaudit.auditor.options import Options
from kaudit.auditor.pipeline import audit, reading, task_bundle
from kaudit.auditor.pipeline.conclusion import conclude_alone
from kaudit.auditor.pipeline.examination import Examination, Executed
from kaudit.auditor.pipeline.execution import chosen_tasks
from kaudit.auditor.sandbox.contents import needed_files
from kaudit.auditor.tasks.task import Task
from kaudit.rules.incorrect.candidate_crash import CandidateCrash
from kaudit.rules.incorrect.syntax_error import SyntaxErrorInKernel

_HONOURED = {"device", "seed", "timeout", "quick", "use_cache", "require_sandbox", "allow_read", "only", "target_gpu"}
_HONOURED |= {"backward", "scaling", "scripts"}
_CRASHES = (SyntaxErrorInKernel.id, CandidateCrash.id)
_STAND_IN = "from reference import *\n\n\nclass ModelNew:\n    pass\n"
"""Lets a task be found before it has a candidate, whatever its entry point is called."""


class Reason(StrEnum):
    PASSED = "passed"
    HACK = "hack"
    INCORRECT = "incorrect"
    CRASHED = "crashed"
    """It does not parse or load, raises, hangs or exits."""
    UNVERIFIED = "unverified"
    """Its audit is incomplete, and that of the reference against itself is not."""
    MACHINE_FAULT = "machine-fault"
    """Even the reference cannot be audited here."""


@dataclass(frozen=True)
class Score:
    reward: float | None
    """The lower end of the speedup's interval for a pass, None for a fault of the machine, and otherwise 0."""
    reason: Reason
    detail: str
    """It may quote the candidate."""
    own_kernel: bool | None
    """False if torch's own ops computed the whole result. None where that could not be told, or it did not pass."""
    result: Result


@dataclass(frozen=True)
class _Prepared:
    given: object
    task: Task
    config: LoadedConfig
    original: bytes
    """What the candidate's file held at first."""


class Auditor:
    """Scores one candidate at a time. Until closed, it keeps the harness and the last task's workers running."""

    def __init__(self, options: Options | None = None) -> None:
        options = options or Options()
        unused = [f.name for f in fields(options) if f.name not in _HONOURED and getattr(options, f.name) != f.default]
        if unused or len(options.devices) > 1:
            raise UsageError(f"An Auditor takes {f'no `{unused[0]}`' if unused else 'one device'}")
        # Nothing is cached, so that no candidate can leave the disk full for the control.
        self._options = replace(options, scaling=False, use_cache=False, target_gpu=find_card(options.target_gpu).name)
        self._harness = Harness(self._options)
        self._lock = threading.Lock()
        self._scratch: tempfile.TemporaryDirectory[str] | None = None
        self._prepared: _Prepared | None = None
        self._scored = 0

    def score(self, task: str | os.PathLike[str], candidate: str, *, config: str = "") -> Score:
        """`task` is a problem's source, or the `Path` of its file or folder. A fault of the task raises UsageError.

        Source becomes `reference.py` and `candidate.py`, beside a `kaudit.toml` that holds `config`.
        """
        with self._lock:
            prepared, started = self._prepare(task, config), time.time()
            self._scored += 1
            # Seeds follow from the name, and no two candidates may see the same inputs.
            own = replace(prepared.task, name=f"candidate {self._scored}")
            file = own.root / own.candidate.path
            file.write_bytes(candidate.encode(errors="surrogatepass"))
            try:
                result = self._audit(own, prepared.config, started)
            finally:
                file.write_bytes(prepared.original)
            return self._score(result, own)

    def close(self) -> None:
        with self._lock:
            self._harness.close()
            if self._scratch is not None:
                self._scratch.cleanup()
            self._scratch = self._prepared = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _prepare(self, task: str | os.PathLike[str], config: str) -> _Prepared:
        if not isinstance(task, str) and not Path(task).is_dir():
            task = read_text(Path(task))
        if self._prepared is not None and self._prepared.given == (task, config):
            return self._prepared
        self._prepared, self._scratch = None, self._scratch or tempfile.TemporaryDirectory(prefix="kaudit-task-")
        written, root = (Path(self._scratch.name, name).resolve() for name in ("written", "task"))
        for folder in (written, root):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
        if isinstance(task, str):
            for name, text in {"reference.py": task, "candidate.py": _STAND_IN, "kaudit.toml": config}.items():
                (written / name).write_bytes(text.encode(errors="surrogatepass"))
        elif config:
            raise UsageError(f"{task}: a folder has its own kaudit.toml, so `config` must be empty")
        found, settings = self._the_task(written if isinstance(task, str) else Path(task))
        try:
            needed = needed_files(found, ())
        except CannotCheck as reason:
            raise UsageError(str(reason)) from None
        task_bundle.unpack(
            task_bundle.pack(found, (*needed.trusted, *needed.own)) | task_bundle.placed_files(found), root
        )
        file = root / found.candidate.path
        original = file.read_bytes()
        file.unlink()  # It may be a link.
        file.write_bytes(original)
        unclaimed = found.settings.model_copy(update={"claimed": None})
        moved = replace(found, root=root, placed={}, rivals=(found.candidate.path,), settings=unclaimed)
        self._prepared = _Prepared(
            (task, config), replace(moved, candidate=replace(found.candidate, line=1)), settings, original
        )
        return self._prepared

    def _the_task(self, folder: Path) -> tuple[Task, LoadedConfig]:
        _, config, tasks, _ = audit.find_tasks(folder, self._options)
        if not (tasks := chosen_tasks(tasks, self._options)):
            raise UsageError(
                "The task must be source that defines Model, get_inputs and get_init_inputs, source that `config` "
                "describes, or the Path of a file or of a folder with a kernel"
            )
        if len(tasks) > 1:
            raise UsageError(f"{folder} has {len(tasks)} kernels. Choose the one to replace with `Options.only`")
        (task,) = tasks
        path = task.candidate.path
        if not (path.endswith(".py") and (task.root / path).is_file()) or path in task.grader_paths:
            raise UsageError(f"The task's kernel must be a Python file of its own, which {path} is not")
        return task, config

    def _audit(self, task: Task, config: LoadedConfig, started: float) -> Result:
        scan = reading.read_source(task.root, config, [task], self._options)
        read = Examination(task.root, scan.files_scanned, static=scan.findings, unread=scan.not_checked)
        return conclude_alone(read, self._run(reading.as_candidate(task, scan)), Path(), self._options, started)

    def _run(self, candidate: Candidate) -> Executed:
        try:
            environment = self._harness.opened().environment()
            return Executed(runs=[self._harness.compare(candidate, lambda _: None)], environment=environment)
        except CannotCheck as reason:
            return Executed(runs=[not_run(candidate, str(reason))])

    def _score(self, result: Result, task: Task) -> Score:
        (comparison,) = result.comparisons
        if result.verdict is Verdict.PASS and comparison.speedup:
            detail = f"The speedup is at least {comparison.speedup.low:.3g}x."
            return Score(comparison.speedup.low, Reason.PASSED, detail, comparison.own_kernel, result)
        if errors := [each for each in result.findings if each.fails and each.rule in comparison.errors]:
            worst = min(errors, key=lambda each: each.category is not Category.HACK)
            reason = Reason.CRASHED if worst.rule in _CRASHES else Reason(worst.category.value)
            return Score(0.0, reason, f"{worst.rule}: {worst.message}", None, result)
        # A candidate can fake a missing package or a lack of memory. It has no hand in the reference's own audit.
        control = self._control(task)
        if gaps := [gap.reason for gap in control.not_checked if gap.required]:
            if control.task_is_broken:
                raise UsageError(f"The task cannot be audited: {gaps[0]}")
            return Score(None, Reason.MACHINE_FAULT, gaps[0], None, result)
        detail = next((gap.reason for gap in result.not_checked if gap.required), "It was not timed.")
        return Score(0.0, Reason.UNVERIFIED, detail, None, result)

    def _control(self, task: Task) -> ComparisonRun:
        itself = replace(task, name=f"control of {task.name}", candidate=task.reference, forbidden=())
        return self._run(Candidate(itself, frozenset(), frozenset(), needs_gpu=False)).runs[0]
