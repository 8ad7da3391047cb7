"""What each check is given: one shape of a comparison."""

from kaudit.auditor.judge.arm import Arm
from kaudit.auditor.judge.reference import Reference
from kaudit.auditor.judge.timing import Timer

_LONGEST_PROBE_RUN = 16


class ShapeRun:
    def __init__(self, reference: Reference, suspected: frozenset[str] = frozenset(), shapes_left: int = 1) -> None:
        """`suspected`: the rules for which reading the candidate gave an error."""
        self.reference, self.session, self.settings = reference, reference.session, reference.task.settings
        self.suspected, self.shapes_left = suspected, shapes_left
        self.timer = Timer(reference)
        self.worker: Arm | None = None
        """The candidate's worker that the last check used. An error ends it."""

    @property
    def candidate(self) -> Arm:
        """That worker, or a new one that has made a first call."""
        self.worker = self.reference.restarted(self.worker)
        return self.worker

    @property
    def probe_calls(self) -> int:
        """For a probe that should look like a timed run."""
        return min(self.timer.plan.calls, _LONGEST_PROBE_RUN)

    def close(self) -> None:
        self.timer.close()
        if self.worker:
            self.worker.close()
