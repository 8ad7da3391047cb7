"""A task: what to compare, on what inputs, under which policy."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import JsonValue

from kaudit.auditor.config.schema import TaskSettings, Tolerance
from kaudit.auditor.model import Comparison, Verdict

Shape = dict[str, JsonValue]


@dataclass(frozen=True)
class Entry:
    """A function or class in the audited repo."""

    path: str
    """Relative to the repo. For a module that only exists once built, the config file."""
    name: str
    line: int = 1
    module: str | None = None
    """Set when it is imported by name rather than loaded by path."""
    globals_from: str | None = None
    """A file whose globals it may use without importing them."""
    recipe: str | None = None
    """JSON. When set, `module` is one of kaudit's, and its `name(repo, recipe)` makes the callable in the worker."""

    @property
    def label(self) -> str:
        return self.module if self.module and not self.path.endswith(".py") else self.path


@dataclass(frozen=True)
class Task:
    name: str
    root: Path
    reference: Entry
    candidate: Entry
    baseline: Entry
    inputs: Entry
    init_inputs: Entry | None
    settings: TaskSettings
    format_tolerance: Tolerance | None = None
    """What the layout's own harness demands. A tolerance in the settings replaces it."""
    rivals: tuple[str, ...] = ()
    """The other candidates' files."""
    claim_source: str | None = None
    """The results file that `settings.claimed` was read from, if it is not the configuration's."""
    checked_shapes: tuple[Shape, ...] = ()
    """Where only the output is checked, beside `settings.shapes`."""

    def comparison(self) -> Comparison:
        """As it stands before anything has run."""
        return Comparison(
            name=self.name,
            candidate=self.candidate.label,
            reference=self.reference.label,
            baseline=self.baseline.label,
            verdict=Verdict.INCOMPLETE,
            claimed=self.settings.claimed,
            claim_source=(self.claim_source or "the configuration") if self.settings.claimed else None,
        )


def shape_label(shape: Shape) -> str:
    if not shape:
        return "declared"
    if all(key.isdigit() for key in shape):
        return "x".join(str(size) for size in shape.values())
    return ", ".join(f"{key}={size}" for key, size in shape.items())
