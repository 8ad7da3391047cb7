"""The two workers that run a library's tests. They stay from test to test, since its imports can take many seconds."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from kaudit.auditor.config.loading import LoadedConfig
from kaudit.auditor.ipc.failures import CannotCheck, WorkerFailure
from kaudit.auditor.ipc.library_runs import RUNNING_MODULE, Request, Seen
from kaudit.auditor.ipc.messages import EmulationFaults
from kaudit.auditor.judge.arm import Arm, RunOptions
from kaudit.auditor.judge.batch import Batch
from kaudit.auditor.judge.context import AuditContext
from kaudit.auditor.judge.session import Session
from kaudit.auditor.sandbox.process import CANDIDATE
from kaudit.auditor.tasks.task import Entry, Task

_REFERENCE = "reference"
_PATIENCE_SECONDS = 120.0


class OutOfTime(Exception):
    pass


@dataclass(frozen=True)
class Side:
    tensors: list[torch.Tensor]
    seen: Seen


class Workers:
    def __init__(self, session: Session, deadline: float) -> None:
        self._session, self._deadline = session, deadline
        self._arms: dict[str, Arm] = {}

    def fresh_seed(self) -> int:
        return self._session.seeds.fresh()

    def run(self, request: Request) -> Side:
        """The reference's side comes from a worker of its own, which runs no kernel unless the test needs that."""
        session, role = self._session, CANDIDATE if request.wanted is None else _REFERENCE
        if (left := self._deadline - time.monotonic()) <= 0:
            raise OutOfTime
        session.budget.seconds = min(left, _PATIENCE_SECONDS, session.context.options.timeout)
        session.budget.restart()
        try:
            if role not in self._arms or not self._arms[role].worker.alive:
                self._arms[role] = session.arm(role, session.task.candidate, {})
            arm = self._arms[role]
            tensors = arm.run(Batch.of(session.device.kind, request.model_dump_json()), RunOptions()).outputs.of_call()
            return Side([each.clone() for each in tensors], arm.worker.ask("seen_in_test", Seen))
        except (WorkerFailure, CannotCheck) as failure:
            if time.monotonic() >= self._deadline:
                raise OutOfTime from None
            self.renew()
            return Side([], Seen(outcome="failed", message=getattr(failure, "message", None) or f"stopped: {failure}"))

    def emulation_faults(self) -> list[str]:
        try:
            return list(self._arms[CANDIDATE].worker.ask("emulation_faults", EmulationFaults).faults)
        except (WorkerFailure, CannotCheck):
            return ["something"]

    def renew(self) -> None:
        """Nothing that an earlier test or kernel did to a process is left."""
        self._session.end_workers()


@contextmanager
def open_workers(context: AuditContext, root: Path, config: LoadedConfig, deadline: float) -> Iterator[Workers]:
    """Raises CannotCheck if the repo cannot be copied or built."""
    whole = Entry("the library's tests", "load", module=RUNNING_MODULE, recipe="null")
    entries = dict.fromkeys(("reference", "candidate", "baseline", "inputs"), whole)
    task = Task(name=whole.path, root=root, init_inputs=None, settings=config.settings, **entries)  # type: ignore[arg-type]
    with Session(context, task) as session:
        try:
            session.prepare()
        except WorkerFailure as failure:
            raise CannotCheck(f"The {failure.role} {failure.message}.") from None
        yield Workers(session, deadline)
