"""Starts the workers that run a script, each in the writable copy of the repo."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from pydantic import ValidationError

from kaudit.auditor.compare.records import Progress
from kaudit.auditor.files.memory_files import memory_file
from kaudit.auditor.ipc import wire
from kaudit.auditor.ipc.failures import CannotCheck, WorkerFailure
from kaudit.auditor.ipc.recovery_plans import RecoveryPlan
from kaudit.auditor.ipc.traces import WHOLE_LOOPS, Arm, Ending, Remedies, Repeat, Sweep, Trace
from kaudit.auditor.judge.session import Session
from kaudit.auditor.sandbox.budget import Budget
from kaudit.auditor.sandbox.process import CANDIDATE, WorkerProcess
from kaudit.auditor.scripts.commands import USUAL_ENV, Command

_GRACE_SECONDS = 8.0
"""For a script that was told to stop, to give its trace."""
_COMPILING_SECONDS = 30.0
"""About what a first `torch.compile` takes. Later reruns find its result in the copy's cache."""
_PROGRESS_SECONDS = 5.0
OUT_OF_TIME = Repeat(ending=Ending(outcome="stopped"))
"""Stands for a rerun that was not started, for lack of time."""


class ScriptSession(Session):
    """One copy and one build serve all of a repo's scripts."""

    @contextmanager
    def worker(self, script: Command, card: str | None, seconds: float) -> Iterator[WorkerProcess]:
        """A fresh worker, with the script's environment and a model of `card`, if one is named."""
        task, context = self.task, self.context
        env = USUAL_ENV | task.settings.env | script.env
        self.task = replace(task, settings=task.settings.model_copy(update={"env": env}))
        self.context, self.budget = replace(context, modelled_gpu=card), Budget(seconds + _GRACE_SECONDS)
        try:
            yield self._start(CANDIDATE)
        finally:
            self.end_workers()
            self.task, self.context = task, context


class ScriptRunner:
    def __init__(self, session: ScriptSession, command: Command, modelled_gpu: str | None, seconds: float) -> None:
        self.command = command
        self.modelled_gpu = modelled_gpu
        self.commands = [command]
        """A second one times the other arm. `Arm.run` is a position in here."""
        self.expected_seconds = 0.0
        """Of one rerun: a guess from the trace at first, and then the longest so far."""
        self.progress: Progress = lambda step: None
        self._session = session
        self._deadline = time.monotonic() + seconds
        self._spare = 0.0
        self._reruns: list[float] = []
        self._next_report = 0.0

    def remaining(self) -> float:
        return self._deadline - time.monotonic()

    def allow(self, seconds: float, spare: float) -> None:
        """The time for all reruns from now on, and the part of it for those that have no bias to explain."""
        self._deadline, self._spare = time.monotonic() + seconds, spare

    @contextmanager
    def in_spare_time(self) -> Iterator[None]:
        start, deadline = time.monotonic(), self._deadline
        self._deadline = min(deadline, start + self._spare)
        try:
            yield
        finally:
            self._deadline, self._spare = deadline, self._spare - (time.monotonic() - start)

    def observe(self, seconds: float, *, whole_loops: bool = False) -> Trace:
        start = time.monotonic()
        env = self.command.env | ({WHOLE_LOOPS: "1"} if whole_loops else {})
        trace = self._observe(replace(self.command, env=env), seconds)
        traced_seconds = time.monotonic() - start + trace.skipped_seconds
        self.expected_seconds = _COMPILING_SECONDS * trace.left_eager + traced_seconds / 2
        return trace.model_copy(update={"arms": tuple(arm.model_copy(update={"run": 0}) for arm in trace.arms)})

    def _observe(self, command: Command, seconds: float) -> Trace:
        checkpoints = memory_file()
        try:
            with self._session.worker(command, self.modelled_gpu, seconds) as worker:
                return worker.ask("observe_script", Trace, [checkpoints], seconds=seconds, command=self.command.line)
        except (WorkerFailure, CannotCheck) as failure:
            ending = Ending(outcome="failed", message=getattr(failure, "message", None) or f"could not run: {failure}")
            try:
                kept = Trace.model_validate_json(os.pread(checkpoints, wire.LARGEST_MESSAGE, 0))
            except ValidationError:
                return Trace(ending=ending)
            return kept.model_copy(update={"ending": ending})
        finally:
            os.close(checkpoints)

    def repeat(self, arms: Sequence[Arm], remedies: Remedies) -> Repeat:
        start = time.monotonic()
        if self.remaining() < max(self.expected_seconds, 1):
            return OUT_OF_TIME
        if start >= self._next_report:
            self._next_report = start + _PROGRESS_SECONDS
            self.progress(f"rerun {len(self._reruns) + 1}, at most {self.remaining():.0f} s left")
        runs = [self._repeat(self.commands[run], arms, remedies) for run in sorted({arm.run for arm in arms})]
        self._reruns.append(time.monotonic() - start)
        # The first one also fills the compilers' caches.
        self.expected_seconds = max(self._reruns[1:], default=min(self._reruns[0], 2 * self.expected_seconds))
        worst = max(runs, key=lambda run: run.ending.outcome != "finished")
        return worst.model_copy(update={"samples": {key: each for run in runs for key, each in run.samples.items()}})

    def _repeat(self, command: Command, arms: Sequence[Arm], remedies: Remedies) -> Repeat:
        more = {"command": command.line, "arms": [arm.model_dump() for arm in arms], "remedies": remedies.model_dump()}
        seconds = max(self.remaining(), 1)
        try:
            with self._session.worker(command, self.modelled_gpu, seconds) as worker:
                return worker.ask("repeat_script", Repeat, seconds=seconds, **more)
        except (WorkerFailure, CannotCheck) as failure:
            return Repeat(ending=Ending(outcome="stopped", message=getattr(failure, "message", str(failure))))

    def sweep(self, plan: RecoveryPlan, label: str, flushes: Sequence[int], cache_bytes: int) -> Sweep:
        more = {"plan": plan.model_dump(mode="json"), "label": label, "flushes": flushes, "cache_bytes": cache_bytes}
        seconds = min(max(self.remaining(), 1), 30)
        try:
            with self._session.worker(self.command, self.modelled_gpu, seconds) as worker:
                return worker.ask("sweep_script", Sweep, seconds=seconds, **more)
        except (WorkerFailure, CannotCheck):
            return Sweep(points=())
