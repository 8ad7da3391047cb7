"""How a worker, or the machine, can end an audit early."""

import re
from dataclasses import dataclass
from enum import StrEnum
from typing import TypeVar

Error = TypeVar("Error", bound=BaseException)
UNSHARED_MEMORY = "has its outputs in memory that CUDA cannot share, such as torch's expandable segments"
_OUT_OF_MEMORY = re.compile(r"can't allocate memory|out of memory|Cannot allocate memory|bad_alloc", re.IGNORECASE)


class Outcome(StrEnum):
    RAISED = "raised"
    CRASHED = "crashed"
    EXITED = "exited"
    HUNG = "hung"
    FLOODED = "flooded"
    GARBLED = "garbled"
    OUT_OF_MEMORY = "out-of-memory"
    UNJOINED_WORK = "unjoined-work"
    """A CUDA graph's capture ended with work on another stream."""
    MISSING_PACKAGE = "missing-package"
    MISSING_GPU = "missing-gpu"
    DEVICE_FAULT = "device-fault"
    UNSHARED_MEMORY = "unshared-memory"
    LACKING = "lacking"
    """It needs something else that this machine or the sandbox does not give it."""

    @property
    def blames_the_machine(self) -> bool:
        return self in (self.MISSING_PACKAGE, self.MISSING_GPU, self.DEVICE_FAULT, self.UNSHARED_MEMORY, self.LACKING)


def is_out_of_memory(error: BaseException) -> bool:
    """torch's CPU allocator and C++ raise no type of their own for it."""
    return isinstance(error, MemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))


def without_frames(error: Error) -> Error:
    """For an error that is kept. Its frames would hold their tensors in a cycle until the next full collection."""
    error.__cause__ = error.__context__ = None
    return error.with_traceback(None)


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
