"""Findings, and the checks that could not be made."""

from enum import StrEnum
from typing import Any, ClassVar, Literal, Protocol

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


class Suppression(Record):
    """Why a finding does not count toward the verdict. The finding stays in every report."""

    kind: Literal["config", "inline", "baseline", "flag"]
    """The configuration, a comment in the source, the file of accepted findings, or `--select` or `--ignore`."""
    reason: str
    path: str
    """The file that holds the suppression, or else the flag."""
    line: int = 1


class Replacement(Record):
    """Whole lines of a file, and the text that takes their place."""

    path: str
    line: int
    deleted_lines: int
    """With none, the text goes before `line`."""
    text: str


class Patch(Record):
    """The edit that repairs a finding."""

    diff: str
    """A unified diff that `git apply` takes. Paths start at the git repo's top, or else in the audited folder."""
    safe: bool
    """It changes only how the script measures. `kaudit fix` applies the other kind under `--unsafe-fixes`."""
    replacements: tuple[Replacement, ...] = ()
    """The same edit, for formats that take no diff."""


class Finding(Record):
    rule: str
    category: Category
    severity: Severity
    status: Status = Status.SUSPECTED
    path: str
    """Relative to the audited folder, with forward slashes."""
    line: int
    column: int | None = None
    """Counts characters, from 1."""
    message: str
    related: tuple[Location, ...] = ()
    evidence: tuple[str, ...] = ()
    """What running the code showed."""
    fix: str = ""
    patch: Patch | None = None
    excerpt: Excerpt | None = None
    comparison: str | None = None
    """The name of the comparison whose run gave the evidence."""
    fingerprint: str | None = None
    """Names the finding across revisions: it survives lines being added or moved around it."""
    new: bool | None = None
    """With `--base`, whether the change brought it. None without, and where that could not be told."""
    suppression: Suppression | None = None

    @property
    def paths(self) -> tuple[str, ...]:
        """Its own file, and those of its related places."""
        return tuple(dict.fromkeys((self.path, *(place.path for place in self.related))))

    @property
    def stands(self) -> bool:
        """Neither refuted nor suppressed."""
        return self.status is not Status.REFUTED and self.suppression is None

    @property
    def fails(self) -> bool:
        return self.severity is Severity.ERROR and self.stands


class _Rule(Protocol):
    id: ClassVar[str]
    category: ClassVar[Category]
    severity: ClassVar[Severity]


def finding_of(rule: type[_Rule], path: str, line: int, message: str, **more: Any) -> Finding:
    """A finding with the rule's own category and severity."""
    return Finding(
        rule=rule.id, category=rule.category, severity=rule.severity, path=path, line=line, message=message, **more
    )


TIMED_HERE = ("the baseline is timed here", "the candidate is timed here")
"""The labels by which a traced finding names its two arms."""

RUNNING_THE_KERNEL = "running the kernel"
"""The name of that check. Stored results hold it, and `--resume` retries those that lack the check."""


class NotChecked(Record):
    check: str
    reason: str
    required: bool = False
    """The verdict needs this check, so without it the best verdict is `incomplete`."""
    comparison: str | None = None
    path: str | None = None
    """The file or folder that could not be read or run, if the check is of one. Relative to the audited folder."""
