"""Records for the pre-merge gate: the change against its base revision, and conditions set by flags."""

from kaudit.auditor.model.base import Record, Verdict
from kaudit.auditor.model.timing import Conclusion, Interval


class DefinitionChange(Record):
    """An edit to what grades a kernel. The audit used the base's version."""

    path: str
    line: int = 1
    part: str
    """What was edited, in a word or two: `reference`, `inputs`, `tolerance`, `allow.lower_precision`."""
    detail: str
    """What the change did, as a sentence."""
    loosens: bool = False
    """It is known to ask less of a kernel. False also where that cannot be told, as for an edited reference."""
    comparisons: tuple[str, ...] = ()
    """The names of the tasks that it bears on. Empty for a setting of the whole repo."""
    diff: tuple[str, ...] = ()
    """The start of a unified diff, for an edited file."""


class Hunk(Record):
    """Neighbouring lines that the change edits in a source file."""

    path: str
    first_line: int
    """In the file as the change has it."""
    lines: tuple[str, ...]
    """Each starts with `+`, `-` or a space, as in a unified diff."""
    left_out: int = 0
    """How many more lines it has."""


class Change(Record):
    """The audited folder against the revision given to `--base`."""

    base: str
    """As it was given, such as `origin/main`."""
    commit: str
    """The full id of the commit that `base` named."""
    files: tuple[str, ...] = ()
    """All that the change adds, edits or deletes, since it branched from `base`."""
    hunks: tuple[Hunk, ...] = ()
    """The edits to source files, with those of kernels and findings first. A large change is cut short."""
    definitions: tuple[DefinitionChange, ...] = ()
    unaffected: tuple[str, ...] = ()
    """The names of the tasks that were not audited, since the change does not reach them."""


class BaseKernel(Record):
    """The changed kernel timed against the same kernel at the base revision."""

    speedup: Interval | None = None
    """Below 1 is a regression. None if it could not be measured."""
    conclusion: Conclusion | None = None
    detail: str = ""
    """Why it could not be measured."""


class Condition(Record):
    """An extra requirement set by a flag. If it is not met, it decides the verdict even when there is no finding."""

    flag: str
    """As it would be typed, such as `--min-speedup 1.2` or `--fail-on warning`."""
    outcome: Verdict
    detail: str
    """Why, as a sentence with the figures."""
    comparison: str | None = None
    """The name of the comparison that it was applied to. None for the whole audit."""
