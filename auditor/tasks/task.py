"""A task: what to compare, on what inputs, under which policy."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from pydantic import JsonValue

from kaudit.auditor.config.schema import TaskSettings, Tolerance
from kaudit.auditor.model import Comparison, Verdict

Shape = dict[str, JsonValue]
WORKLOAD = "workload"
"""The key of a shape that says which of a task's workloads it is."""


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
    wrapper: str | None = None
    """Names a function in `worker.formats`, which then gets the recipe and adapts the callable."""
    dtype: str | None = None
    """What a model is cast to once it is built."""
    eval_mode: bool = False

    def wrapped(self, wrapper: str, recipe: JsonValue = None) -> "Entry":
        return replace(self, wrapper=wrapper, recipe=json.dumps(recipe))

    @property
    def label(self) -> str:
        return self.module if self.module and not self.path.endswith((".py", ".ipynb")) else self.path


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
    """Files that only some candidates need. If its own is among them, the trusted workers do without that too."""
    claim_source: str | None = None
    """The results file that `settings.claimed` was read from, if it is not the configuration's."""
    checked_shapes: tuple[Shape, ...] = ()
    """Where only the output is checked, beside `settings.shapes`."""
    tolerances: Mapping[str, Tolerance] = field(default_factory=dict)
    """The task's own, by workload or by the output's dtype. A tolerance in the settings replaces them."""
    checker: Entry | None = None
    """The task's own. It is called with a call's arguments and a list of outputs, and returns its complaint."""
    placed: Mapping[str, str] = field(default_factory=dict)
    """Files that the workers need under another path than they have: that path, and their own."""
    has_buffers: bool = False
    """An input that has no effect on the reference's result is a buffer, which the kernel may write."""
    copies_weights: bool = False
    forbidden: tuple[str, ...] = ()
    """Calls that the kernel may not make."""
    remark: str | None = None
    """What a reader of its figures must know about its calls."""
    metric: Entry | None = None
    """Given a kernel, it runs the whole model and returns the figure that `settings.quality` bounds."""
    candidate_folder: str = ""
    """Under `--base`, the subfolder of `root` that holds the candidate's files."""

    @property
    def grader_paths(self) -> set[str]:
        """The files of all its entries but the candidate."""
        entries = (self.reference, self.baseline, self.inputs, self.init_inputs, self.checker, self.metric)
        return {entry.path for entry in entries if entry}

    @property
    def definition(self) -> "Task":
        """Equal for all candidates that are graded alike."""
        settings = self.settings.model_copy(update={"name": None, "candidate": [], "claimed": None})
        return replace(self, name="", candidate=self.reference, settings=settings, rivals=(), claim_source=None)

    def file(self, entry: Entry) -> Path:
        return self.root / self.placed.get(entry.path, entry.path)

    def tolerance_at(self, shape: Shape, dtype: str) -> Tolerance | None:
        return self.settings.tolerance or self.tolerances.get(str(shape.get(WORKLOAD, dtype)))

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
