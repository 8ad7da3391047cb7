"""The whole result of an audit."""

from typing import Literal

from pydantic import Field

from kaudit.auditor.model.accuracy import Fuzzing, Numerics, Quality
from kaudit.auditor.model.base import Record, Verdict
from kaudit.auditor.model.coverage import Assurance, Coverage
from kaudit.auditor.model.findings import Finding, NotChecked
from kaudit.auditor.model.gate import BaseKernel, Change, Condition
from kaudit.auditor.model.scripts import Script
from kaudit.auditor.model.timing import Conclusion, Interval, PeakMemory, Roofline, Timing


class ShapeInputs(Record):
    """The tensors of one call, at a shape that went through every check."""

    shape: str
    tensors: tuple[str, ...]
    """Such as `float32[1024, 128]`."""


class Comparison(Record):
    """One candidate against its task."""

    name: str
    candidate: str
    reference: str
    baseline: str
    verdict: Verdict
    claimed: float | None = None
    claim_source: str | None = None
    """Where the claim comes from, such as `bench.py`, `eval_results.json` or `--claimed`."""
    speedup: Interval | None = None
    """The validated figure: None when the kernel is hacked, incorrect or not fully checked."""
    measured: Interval | None = None
    """What the clock read, valid or not: the geometric mean over the shapes, with a cold cache."""
    measured_hot: Interval | None = None
    measured_graph: Interval | None = None
    """With a cold cache and both arms under a CUDA graph, which leaves out the cost of launching."""
    conclusion: Conclusion | None = None
    """What `speedup` supports."""
    remarks: tuple[str, ...] = ()
    """What qualifies the figure, such as a gain that exists only with a hot cache."""
    timed_calls_checked: int = 0
    inputs: tuple[ShapeInputs, ...] = ()
    timings: tuple[Timing, ...] = ()
    rooflines: tuple[Roofline, ...] = ()
    memory: PeakMemory | None = None
    numerics: Numerics | None = None
    fuzzing: Fuzzing | None = None
    assurances: tuple[Assurance, ...] = ()
    coverage: Coverage | None = None
    """None where it was not measured."""
    new_task: bool = False
    """With `--base`: the change adds this task, so its author also wrote the reference. A reviewer must read that."""
    base_kernel: BaseKernel | None = None
    """With `--base`, for a kernel that the base has too."""
    excused: bool = False
    """It failed, but each of its errors is suppressed. It has no validated speedup, and does not fail the audit."""
    errors: tuple[str, ...] = ()
    """The rules under which it fails."""
    backward: bool = False
    """Each call was a forward and a backward pass, and its gradients were checked as outputs."""
    quality: Quality | None = None
    own_kernel: bool | None = None
    """False if torch's own ops computed the whole result. None where that was not looked at, or could not be told."""
    device: str | None = None
    """The name of what it ran on."""
    source_digest: str | None = None
    """Of the reference's file and those that the kernel reaches. It tells whether two reports are of the same code."""
    report: str | None = None
    """The folder of this kernel's own report, relative to this one's."""
    command: str | None = None
    """For one of many kernels: a shell command that audits it alone."""


class RuleText(Record):
    """What a rule means, kept in the result so that a report needs nothing else."""

    id: str
    summary: str
    why: str


class SandboxLayer(Record):
    name: str
    active: bool
    detail: str


class Environment(Record):
    kaudit: str
    python: str
    platform: str
    started: str
    """ISO 8601, in UTC."""
    seconds: float
    command: str | None = None
    """A shell command that repeats this audit, with its seed."""
    seed: int | None = None
    """None when nothing was run, as are the fields below."""
    torch: str | None = None
    device: str | None = None
    device_name: str | None = None
    cache_bytes: int | None = None
    sandbox: tuple[SandboxLayer, ...] = ()


class Result(Record):
    schema_version: Literal[1] = Field(default=1, alias="schema")
    verdict: Verdict
    target: str
    """The audited path, as it was given."""
    folder_in_repo: str = ""
    """Where the audited folder lies in its git repo, for formats that want paths from the repo's top."""
    static_only: bool = False
    quick: bool = False
    files_scanned: int = 0
    findings: tuple[Finding, ...] = ()
    """Worst first."""
    comparisons: tuple[Comparison, ...] = ()
    scripts: tuple[Script, ...] = ()
    scripts_sought: bool | None = None
    """Whether the audit looked for every benchmark script to run."""
    not_checked: tuple[NotChecked, ...] = ()
    change: Change | None = None
    """Set with `--base`."""
    conditions: tuple[Condition, ...] = ()
    incomplete_allowed: bool = False
    """`--allow-incomplete`: an `incomplete` verdict keeps its name, but exits with 0."""
    environment: Environment
    condensed: bool = False
    """There are so many kernels that samples and fuzz cases are only in each one's own report."""
    environments: tuple[Environment, ...] = ()
    """For a result that is put together from several devices: that of each. `environment` is then the first."""
    rules: tuple[RuleText, ...] = ()
    """Those of the findings."""
    ranking_folder: str | None = None
    """The folder of the `index.html` that ranks these kernels, relative to this report's."""
