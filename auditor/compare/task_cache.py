"""What is worked out once for all candidates of a task: its sizes, its trusted workers, and the audit of the task."""

from contextlib import ExitStack

from kaudit.auditor.checks.observations import Observation
from kaudit.auditor.checks.quality import WholeModel
from kaudit.auditor.checks.task_audit import audit_task
from kaudit.auditor.compare.scaling import fit_to_budget
from kaudit.auditor.judge.context import AuditContext
from kaudit.auditor.judge.reference import Reference
from kaudit.auditor.judge.session import Session
from kaudit.auditor.tasks.sizes import Fit
from kaudit.auditor.tasks.task import Shape, Task


class TaskCache:
    session: Session

    def __init__(self, *, keeps: bool = False) -> None:
        """`keeps`: more candidates are to come."""
        self._keeps, self._is_open = keeps, False
        self._cleanup = ExitStack()
        self.close()

    def prepare(self, context: AuditContext, task: Task) -> None:
        """For this task's candidate. Call `release` afterwards, also if this raises."""
        if not (self._is_open and self.session.context == context and self.session.take_on(task)):
            self.close()
            self.session, self._is_open = self._cleanup.enter_context(Session(context, task)), True
            self.session.prepare()

    def release(self, *, sound: bool) -> None:
        """Whatever went wrong beside the candidate must not be handed on to the next."""
        if self._is_open and self._keeps and sound:
            self.session.dismiss_candidate()
        else:
            self.close()

    def close(self) -> None:
        self._is_open = False
        self.whole_model = WholeModel()
        self._fits: dict[tuple[str, bool], Fit] = {}
        self._references: dict[str, Reference] = {}
        self._audits: dict[str, list[Observation]] = {}
        self._cleanup.close()

    def live_workers(self) -> int:
        return self.session.live_workers() if self._is_open else 0

    def fit(self, shape: Shape, *, timed: bool = True) -> Fit:
        if (key := (repr(shape), timed)) not in self._fits:
            self._fits[key] = fit_to_budget(self.session, shape, timed=timed)
        return self._fits[key]

    def reference(self, shape: Shape) -> Reference:
        key = repr(shape)
        if kept := self._references.get(key):
            if kept.is_unspoilt():
                return kept
            self.session.end_workers()
        with self.session.for_all_candidates(f"truth at {key}"):
            reference = Reference(self.session, shape)
        if reference.call_bytes <= self.session.device.pool_bytes:
            self._references[key] = reference
        return reference

    def audit_task(self, reference: Reference) -> list[Observation]:
        if (key := repr(reference.shape)) not in self._audits:
            with self.session.for_all_candidates(f"task audit at {key}"):
                self._audits[key] = list(audit_task(reference))
        return self._audits[key]

    def leave_shape(self) -> None:
        """Only a task of one small shape keeps its workers, so that memory does not grow with the shapes."""
        if len(self._references) != 1 or len(self._fits) > 1:
            self.session.end_workers()
