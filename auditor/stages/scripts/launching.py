"""Starts the workers that run a script, each in the writable copy of the repo."""

import os
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from kaudit.auditor.harness import wire
from kaudit.auditor.harness.budget import Budget
from kaudit.auditor.harness.failures import CannotCheck, WorkerFailure
from kaudit.auditor.harness.memory_files import memory_file
from kaudit.auditor.harness.process import CANDIDATE
from kaudit.auditor.harness.session import Session
from kaudit.auditor.stages.scripts.finding import Command
from kaudit.auditor.trace.plans import RecoveryPlan
from kaudit.auditor.trace.records import Arm, Ending, Remedies, Repeat, Sweep, Trace

Reply = TypeVar("Reply", bound=BaseModel)
_GRACE_SECONDS = 8.0
"""For a script that was told to stop, to give its trace."""


class ScriptSession(Session):
    """One copy and one build serve all of a repo's scripts."""

    def ask(
        self, script: "ScriptRunner", seconds: float, do: str, reply: type[Reply], /, *files: int, **more: Any
    ) -> Reply:
        task, bench = self.task, self.bench
        env = task.settings.env | script.command.env | {"MPLBACKEND": "agg"}
        self.task = replace(task, settings=task.settings.model_copy(update={"env": env}))
        self.bench, self.budget = replace(bench, modelled_gpu=script.modelled_gpu), Budget(seconds + _GRACE_SECONDS)
        try:
            return self._start(CANDIDATE).ask(do, reply, files, seconds=seconds, **more)
        finally:
            self.end_workers()
            self.task, self.bench = task, bench


class ScriptRunner:
    def __init__(self, session: ScriptSession, command: Command, modelled_gpu: str | None, seconds: float) -> None:
        self.command = command
        self.modelled_gpu = modelled_gpu
        self.longest_run = 0.0
        self._session = session
        self._deadline = time.monotonic() + seconds

    def remaining(self) -> float:
        return self._deadline - time.monotonic()

    def observe(self, seconds: float) -> Trace:
        checkpoints = memory_file()
        try:
            return self._session.ask(self, seconds, "observe_script", Trace, checkpoints, command=self.command.words)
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
        if self.remaining() < max(self.longest_run, 1):
            return Repeat(ending=Ending(outcome="stopped", message="had no time left"))
        try:
            return self._session.ask(
                self,
                self.remaining(),
                "repeat_script",
                Repeat,
                command=self.command.words,
                arms=[arm.model_dump() for arm in arms],
                remedies=remedies.model_dump(),
            )
        except (WorkerFailure, CannotCheck) as failure:
            return Repeat(ending=Ending(outcome="stopped", message=getattr(failure, "message", str(failure))))
        finally:
            self.longest_run = max(self.longest_run, time.monotonic() - start)

    def sweep(self, plan: RecoveryPlan, label: str, flushes: Sequence[int], cache_bytes: int) -> Sweep:
        more = {"plan": plan.model_dump(mode="json"), "label": label, "flushes": flushes, "cache_bytes": cache_bytes}
        try:
            return self._session.ask(self, min(max(self.remaining(), 1), 30), "sweep_script", Sweep, **more)
        except (WorkerFailure, CannotCheck):
            return Sweep(points=())
