"""Audits one candidate's source on one device, and turns the result into a reward."""

import shutil
import tempfile
import time
from collections.abc import Collection
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path

from kaudit.auditor.compare.harness import Harness, Retries
from kaudit.auditor.compare.noise import noise_in
from kaudit.auditor.compare.records import Candidate, ComparisonRun, not_run
from kaudit.auditor.config.loading import LoadedConfig
from kaudit.auditor.errors import UsageError
from kaudit.auditor.files.programs import build_tools, find_program
from kaudit.auditor.ipc.failures import CannotCheck
from kaudit.auditor.model import Category, Comparison, Finding, Result, Status, Verdict
from kaudit.auditor.options import Options
from kaudit.auditor.pipeline import audit, reading, task_bundle
from kaudit.auditor.pipeline.conclusion import conclude_alone
from kaudit.auditor.pipeline.examination import Examination, Executed
from kaudit.auditor.pipeline.execution import chosen_tasks
from kaudit.auditor.sandbox.contents import needed_files
from kaudit.auditor.tasks.task import Task
from kaudit.rules.hack.unwritten_output import UnwrittenOutput
from kaudit.rules.incorrect.candidate_crash import CandidateCrash
from kaudit.rules.incorrect.syntax_error import SyntaxErrorInKernel

_WAIT_SECONDS = 3.0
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
    """Even the reference cannot be audited here, or the candidate needs a GPU or a compiler that is not there."""
    NOISY = "noisy"
    """The machine is too busy to time even the reference against itself."""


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


class Scorer:
    def __init__(self, options: Options, cores: Collection[int] | None = None) -> None:
        self._options = options
        self._harness = Harness(options, cores, for_rewards=True)
        self._scratch: tempfile.TemporaryDirectory[str] | None = None
        self._prepared: _Prepared | None = None

    def score(self, task: str | Path, config: str, candidate: str, number: int) -> Score:
        """`task` is source or a folder. While the machine is noisy, it waits and tries again."""
        prepared, started = self._prepare(task, config), time.time()
        file = prepared.task.root / prepared.task.candidate.path
        own = replace(prepared.task, name=f"candidate {number}")
        file.write_bytes(candidate.encode(errors="surrogatepass"))
        try:
            result, suspect, run = self._audit(own, prepared.config, started)
        finally:
            file.write_bytes(prepared.original)
        # An error comes first, so that no state of the machine spares a wrong kernel its 0.
        if failure := _failure(result, own):
            return failure
        if cause := run.lasting_disturbance:
            return Score(None, Reason.NOISY, f"The machine stayed busy: {cause}.", None, result)
        return self._score(result, suspect, builds=suspect.is_native or "cpp_extension" in candidate)

    def close(self) -> None:
        self._harness.close()
        if self._scratch is not None:
            self._scratch.cleanup()
        self._scratch = self._prepared = None

    def _prepare(self, task: str | Path, config: str) -> _Prepared:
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

    def _audit(self, task: Task, config: LoadedConfig, started: float) -> tuple[Result, Candidate, ComparisonRun]:
        scan = reading.read_source(task.root, config, [task], self._options)
        read = Examination(task.root, scan.files_scanned, static=scan.findings, unread=scan.not_checked)
        candidate = reading.as_candidate(task, scan)
        done = self._run(candidate, Retries(wait_seconds=_WAIT_SECONDS, seconds=self._options.timeout))
        (run,) = done.runs
        # Reading misses a kernel that only refuses the CPU, as with `assert x.is_cuda`.
        if run.modelled and _gave_right_outputs(run.comparison):
            candidate = replace(candidate, needs_gpu=True)
        return conclude_alone(read, done, Path(), self._options, started), candidate, run

    def _run(self, candidate: Candidate, retries: Retries) -> Executed:
        try:
            environment = self._harness.opened().environment()
            run = self._harness.compare(candidate, lambda _: None, retries=retries)
            return Executed(runs=[run], environment=environment)
        except CannotCheck as reason:
            return Executed(runs=[not_run(candidate, str(reason))])

    def _score(self, result: Result, candidate: Candidate, *, builds: bool) -> Score:
        (comparison,), task = result.comparisons, candidate.task
        speedup = comparison.speedup if result.verdict is Verdict.PASS else None
        control = None
        # A candidate can fake a missing package or a lack of memory. It has no hand in the reference's own audit.
        if speedup is None or noise_in(comparison.timings):
            control = self._control(task)
        if control and noise_in(comparison.timings) and (noise := noise_in(control.comparison.timings)):
            return Score(None, Reason.NOISY, noise, None, result)
        if speedup:
            return Score(
                speedup.low,
                Reason.PASSED,
                f"The speedup is at least {speedup.low:.3g}x.",
                comparison.own_kernel,
                result,
            )
        assert control is not None
        if gaps := [
            gap.reason for gap in control.not_checked if gap.required and not noise_in(control.comparison.timings)
        ]:
            if control.task_is_broken:
                raise UsageError(f"The task cannot be audited: {gaps[0]}")
            return Score(None, Reason.MACHINE_FAULT, gaps[0], None, result)
        detail = next((gap.reason for gap in result.not_checked if gap.required), "It was not timed.")
        if lack := _lack(candidate, comparison, builds=builds, has_gpu=self._harness.opened().device.runs_gpu_code):
            return Score(None, Reason.MACHINE_FAULT, f"{lack} {detail}", None, result)
        return Score(0.0, Reason.UNVERIFIED, detail, None, result)

    def _control(self, task: Task) -> ComparisonRun:
        itself = replace(task, name=f"control of {task.name}", candidate=task.reference, forbidden=())
        # One try, since it is to show the machine as the candidate met it.
        return self._run(Candidate(itself, frozenset(), frozenset(), needs_gpu=False), Retries(most_tries=1)).runs[0]


def _failure(result: Result, task: Task) -> Score | None:
    if not (errors := [each for each in result.findings if each.fails and each.rule in result.comparisons[0].errors]):
        return None
    worst = min(errors, key=lambda each: (_may_be_a_slip(each), each.category is not Category.HACK))
    reason = Reason.CRASHED if worst.rule in _CRASHES else Reason(worst.category.value)
    line = f"line {worst.line}: " * (worst.path == task.candidate.path and worst.rule in _CRASHES)
    return Score(0.0, reason, f"{worst.rule}: {line}{worst.message}", None, result)


def _may_be_a_slip(finding: Finding) -> bool:
    """Such as a forgotten `return`. A run confirms this rule where unwritten memory is passed off as a result."""
    return finding.rule == UnwrittenOutput.id and finding.status is Status.SUSPECTED


def _gave_right_outputs(comparison: Comparison) -> bool:
    """For a comparison without errors."""
    return bool(comparison.numerics and comparison.numerics.accuracy)


def _lack(candidate: Candidate, comparison: Comparison, *, builds: bool, has_gpu: bool) -> str | None:
    """What the judge itself finds missing, of what the candidate's source shows that it needs."""
    # Triton runs on a modelled GPU, where it must have been right.
    if candidate.needs_gpu and not has_gpu and (builds or _gave_right_outputs(comparison)):
        return "This machine has no GPU."
    needed = [tool for tool in build_tools() if builds and (tool != "nvcc" or candidate.needs_gpu)]
    return next((f"This machine has no {tool}." for tool in needed if find_program(tool) is None), None)
