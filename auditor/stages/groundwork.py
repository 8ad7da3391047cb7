"""What is worked out once for all candidates of a task: its sizes, its trusted workers, and the audit of the task."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from kaudit.auditor.harness.session import Bench, Session
from kaudit.auditor.stages.ledger import Ledger
from kaudit.auditor.stages.quality import WholeModel
from kaudit.auditor.stages.scaling import Fit, fit_to_budget
from kaudit.auditor.stages.task_audit import audit_task
from kaudit.auditor.stages.truth import Truth
from kaudit.auditor.tasks.task import Shape, Task


class Groundwork:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.whole_model = WholeModel()
        self._fits: dict[tuple[str, bool], Fit] = {}
        self._truths: dict[str, Truth] = {}
        self._audits: dict[str, Ledger] = {}

    def fit(self, shape: Shape, *, timed: bool = True) -> Fit:
        if (key := (repr(shape), timed)) not in self._fits:
            self._fits[key] = fit_to_budget(self.session, shape, timed=timed)
        return self._fits[key]

    def truth(self, shape: Shape) -> Truth:
        key = repr(shape)
        if kept := self._truths.get(key):
            if kept.is_unspoilt():
                return kept
            self.session.end_workers()
        with self.session.for_all_candidates(f"truth at {key}"):
            truth = Truth(self.session, shape)
        if truth.declared.layout.size + truth.output_bytes <= self.session.device.pool_bytes:
            self._truths[key] = truth
        return truth

    def audit_task(self, truth: Truth, ledger: Ledger) -> None:
        if (key := repr(truth.shape)) not in self._audits:
            found = Ledger(truth.task)
            with self.session.for_all_candidates(f"task audit at {key}"):
                audit_task(truth, found)
            self._audits[key] = found
        ledger.adopt(self._audits[key])

    def leave_shape(self) -> None:
        """Only a task of one small shape keeps its workers, so that memory does not grow with the shapes."""
        if len(self._truths) != 1 or len(self._fits) > 1:
            self.session.end_workers()


class Keeper:
    """Holds the groundwork of the last comparison, while more are to come."""

    def __init__(self) -> None:
        self._keeps = False
        self._held: Groundwork | None = None
        self._cleanup = ExitStack()

    @contextmanager
    def keeping(self) -> Iterator[None]:
        self._keeps = True
        try:
            yield
        finally:
            self._keeps = False
            self._drop()

    def groundwork(self, bench: Bench, task: Task) -> Groundwork:
        """Prepared for this task's candidate. Call `release` afterwards, also if this raises."""
        if not (self._held and self._held.session.bench == bench and self._held.session.take_on(task)):
            self._drop()
            self._held = Groundwork(self._cleanup.enter_context(Session(bench, task)))
            self._held.session.prepare()
        return self._held

    def release(self, *, sound: bool) -> None:
        """Whatever went wrong beside the candidate must not be handed on to the next."""
        if self._held and self._keeps and sound:
            self._held.session.dismiss_candidate()
        else:
            self._drop()

    def _drop(self) -> None:
        self._held = None
        self._cleanup.close()
