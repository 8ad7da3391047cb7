"""A candidate's worker in which each line and instruction of the repo is recorded. Its outputs are never judged."""

from collections.abc import Iterable

from kaudit.auditor.checks.observations import Place
from kaudit.auditor.ipc.messages import Covered, Done
from kaudit.auditor.judge.arm import Arm, RunOptions
from kaudit.auditor.judge.batch import Batch
from kaudit.auditor.judge.session import Session
from kaudit.auditor.sandbox.process import CANDIDATE
from kaudit.auditor.tasks.task import Shape

PATIENCE_SECONDS = 30.0


class Watcher:
    def __init__(self, session: Session, shape: Shape) -> None:
        self.loading: list[Covered] = []
        """What ran at import and in the constructor."""
        self._session, self._shape = session, shape
        self._arm: Arm | None = None

    def path(self, inputs: Batch) -> Covered:
        if self._arm is None or not self._arm.worker.alive:
            session = self._session
            self._arm = session.arm(
                CANDIDATE, session.task.candidate, self._shape, before_load=lambda worker: worker.ask("cover", Done)
            )
            self.loading.append(self._arm.worker.ask("covered", Covered))
        self._arm.run(inputs, RunOptions())
        return self._arm.worker.ask("covered", Covered)

    def close(self) -> None:
        if self._arm:
            self._arm.close()


def own_line(wrong: Covered, right: Iterable[Covered]) -> Place:
    """The first line that the path with the wrong output runs, and no other path does."""
    others = [each for each in right if each.steps != wrong.steps]
    lines = ((file, line) for file, own in wrong.lines.items() for line in own if others)
    return next(
        (each for each in lines if all(each[1] not in other.lines.get(each[0], ()) for other in others)), (None, None)
    )
