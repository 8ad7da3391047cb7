"""How a worker, or the machine, can end an audit early."""

from dataclasses import dataclass
from enum import StrEnum

UNSHARED_MEMORY = "has its outputs in memory that CUDA cannot share, such as torch's expandable segments"


class Outcome(StrEnum):
    RAISED = "raised"
    CRASHED = "crashed"
    EXITED = "exited"
    HUNG = "hung"
    FLOODED = "flooded"
    GARBLED = "garbled"
    OUT_OF_MEMORY = "out-of-memory"
    LACKING = "lacking"
    """It needs something that this machine or the sandbox does not give it."""


@dataclass
class WorkerFailure(Exception):
    role: str
    outcome: Outcome
    message: str
    path: str | None = None
    line: int | None = None

    def __str__(self) -> str:
        return f"{self.path}:{self.line}: {self.message}" if self.path else self.message


class CannotCheck(Exception):
    """The audit cannot go on, and the kernel is not to blame. The message gives the cure."""
