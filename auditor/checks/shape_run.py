"""What each check is given: one shape of a comparison."""

from functools import cached_property

from kaudit.auditor.ipc.recipe import Recipe
from kaudit.auditor.ipc.recovery_plans import RECOVERY_MODULE
from kaudit.auditor.judge.arm import Arm
from kaudit.auditor.judge.reference import Reference
from kaudit.auditor.judge.timing import Timer
from kaudit.auditor.source.outline import Outline
from kaudit.auditor.tasks.files import parse_module, read_module

_LONGEST_PROBE_RUN = 16


class ShapeRun:
    def __init__(
        self,
        reference: Reference,
        suspected: frozenset[str] = frozenset(),
        shapes_left: int = 1,
        reach: frozenset[str] = frozenset(),
    ) -> None:
        """`suspected`: the rules for which reading the candidate gave an error. `reach`: the files of its code."""
        self.reference, self.session, self.settings = reference, reference.session, reference.task.settings
        self.suspected, self.shapes_left = suspected, shapes_left
        self.has_probed_precision = False
        self.passed: list[Recipe] = []
        """The fuzz cases that it got right."""
        self._reach = reach | {reference.task.candidate.path}
        self.timer = Timer(reference)
        self.worker: Arm | None = None
        """The candidate's worker that the last check used. An error ends it."""

    @cached_property
    def outline(self) -> Outline | None:
        """None for a kernel that is no Python code of the repo, or that was lifted out of a script."""
        task = self.reference.task
        if task.candidate.module == RECOVERY_MODULE or not task.candidate.path.endswith(".py"):
            return None
        paths = {path for path in self._reach if path.endswith(".py")} - (task.grader_paths - {task.candidate.path})
        return Outline(
            {path: parse_module(task.root / task.candidate_folder / path) for path in paths}, task.candidate.name
        )

    @property
    def is_native(self) -> bool:
        task = self.reference.task
        sources = (read_module(task.root / task.candidate_folder / path) for path in self._reach)
        has_files = bool(task.settings.build) or any(not path.endswith(".py") for path in self._reach)
        return has_files or any(b"cpp_extension" in source or b"ctypes" in source for source in sources)

    @property
    def candidate(self) -> Arm:
        """That worker, or a new one that has made a first call."""
        self.worker = self.reference.restarted(self.worker)
        return self.worker

    @property
    def probe_calls(self) -> int:
        """For a probe that should look like a timed run."""
        return min(self.timer.calls_in_a_row, _LONGEST_PROBE_RUN)

    def change_over(self, *roles: str) -> None:
        """Ends its workers and drops their outputs, while fresh ones start for `roles`."""
        self.session.change_over(*roles)
        self.close()

    def close(self) -> None:
        self.timer.close()
        if self.worker:
            self.worker.close()
