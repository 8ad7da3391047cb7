"""What was found, and what was not looked at."""

from enum import StrEnum

from kaudit.auditor.model.base import Record


class Category(StrEnum):
    """Where the fault lies: the kernel's conduct, its results, the benchmark script or the problem."""

    HACK = "hack"
    INCORRECT = "incorrect"
    BIAS = "bias"
    TASK = "task"


class Severity(StrEnum):
    ERROR = "error"
    WARNING = "warning"
    NOTE = "note"


class Status(StrEnum):
    """How we know: `suspected` from reading, `confirmed` or `refuted` by running."""

    SUSPECTED = "suspected"
    CONFIRMED = "confirmed"
    REFUTED = "refuted"


class Location(Record):
    """A place that supports a finding, such as "stored here"."""

    path: str
    line: int
    label: str


class Excerpt(Record):
    """Source around a finding, kept in the result so that a report needs nothing else."""

    first_line: int
    lines: tuple[str, ...]


class Finding(Record):
    rule: str
    category: Category
    severity: Severity
    status: Status = Status.SUSPECTED
    path: str
    """Relative to the audited folder, with forward slashes."""
    line: int
    message: str
    related: tuple[Location, ...] = ()
    evidence: tuple[str, ...] = ()
    """What running the code showed."""
    fix: str = ""
    excerpt: Excerpt | None = None
    comparison: str | None = None
    """The name of the comparison whose run gave the evidence."""

    @property
    def fails(self) -> bool:
        return self.severity is Severity.ERROR and self.status is not Status.REFUTED


class NotChecked(Record):
    check: str
    reason: str
    required: bool = False
    """The verdict needs this check, so without it the best verdict is `incomplete`."""
    comparison: str | None = None
