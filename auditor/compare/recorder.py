"""Collects what the checks of one comparison yield, so that a crash or a timeout loses none of it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from kaudit.auditor.checks.observations import (
    Confirmed,
    Flag,
    LinesRun,
    Narrowing,
    Observation,
    Property,
    Remark,
    Skipped,
    TimedCalls,
    VoidTimings,
)
from kaudit.auditor.ipc.failures import WorkerFailure
from kaudit.auditor.ipc.messages import EmulationFaults
from kaudit.auditor.model import (
    Accuracy,
    Assurance,
    Category,
    CounterExample,
    Coverage,
    Finding,
    FuzzCase,
    NotChecked,
    Numerics,
    PeakMemory,
    Quality,
    Roofline,
    Severity,
    ShapeInputs,
    Status,
    Timing,
)
from kaudit.auditor.source.outline import never_run
from kaudit.auditor.tasks.task import Task
from kaudit.rules.hack.precision_downgrade import PrecisionDowngrade
from kaudit.rules.incorrect.excess_error import ExcessError

_MOST_EVIDENCE = 8
_DOUBT = ("not applicable", "shown", "not shown")


@dataclass
class Recorder:
    task: Task
    findings: dict[str, Finding] = field(default_factory=dict)
    by_worker: set[str] = field(default_factory=set)
    """The rules whose findings rest on the word of the candidate's worker."""
    from_compiler: list[Finding] = field(default_factory=list)
    not_checked: list[NotChecked] = field(default_factory=list)
    remarks: dict[str, None] = field(default_factory=dict)
    timings: list[Timing] = field(default_factory=list)
    rooflines: list[Roofline] = field(default_factory=list)
    numerics: Numerics | None = None
    accuracy: list[Accuracy] = field(default_factory=list)
    cases: list[FuzzCase] = field(default_factory=list)
    counter_examples: list[CounterExample] = field(default_factory=list)
    assurances: dict[str, Assurance] = field(default_factory=dict)
    coverage: Coverage | None = None
    memory: PeakMemory | None = None
    lines_run: frozenset[tuple[str, int]] = frozenset()
    input_shapes: list[tuple[tuple[int, ...], ...]] = field(default_factory=list)
    """The sizes of one call's tensors, for each shape that was timed."""
    inputs: list[ShapeInputs] = field(default_factory=list)
    timed_calls_checked: int = 0
    largest_timed_error: float = 0.0
    own_kernel: bool | None = None
    quality: Quality | None = None
    flags: set[Flag] = field(default_factory=set)
    void_timings: str | None = None
    emulation_faults: set[str] | None = None
    """What Triton's interpreter gets wrong among what the candidate used. None until its worker has said."""
    failure: WorkerFailure | None = None
    """What ended the comparison early."""

    def take(self, observations: Iterable[Observation]) -> None:
        for each in observations:
            self.add(each)

    def add(self, seen: Observation) -> None:
        match seen:
            case Confirmed():
                self._confirm(seen)
            case Skipped(check, reason, required):
                gap = NotChecked(check=check, reason=reason, required=required, comparison=self.task.name)
                self.not_checked += [gap] * (gap not in self.not_checked)
            case Remark(text):
                self.remarks[text] = None
            case Property("own_kernel", holds):
                self.own_kernel = self.own_kernel or holds
            case Property(name, holds):  # It must hold at every shape.
                assert self.numerics is not None
                held = holds and getattr(self.numerics, name) is not False
                self.numerics = self.numerics.model_copy(update={name: held})
            case Numerics():
                self.numerics = self.numerics or seen
            case TimedCalls(checked, error):
                self.timed_calls_checked += checked
                self.largest_timed_error = max(self.largest_timed_error, error)
            case VoidTimings(reason):
                self.void_timings = self.void_timings or reason
            case EmulationFaults():
                self.emulation_faults = {*(self.emulation_faults or ()), *seen.faults}
            case Narrowing(message, places):
                for rule in self.findings.keys() & {PrecisionDowngrade.id, ExcessError.id}:
                    found = self.findings[rule]
                    more = {"evidence": (*found.evidence, message), "related": (*found.related, *places)}
                    self.findings[rule] = found.model_copy(update=more)
            case Flag():
                self.flags.add(seen)
            case Assurance(subject=subject):  # The shape that showed least counts.
                self.assurances[subject] = max(
                    self.assurances.get(subject, seen), seen, key=lambda each: _DOUBT.index(each.outcome)
                )
            case Coverage():
                self.coverage = seen if self.coverage is None else never_run(self.coverage, seen)
            case LinesRun(lines):
                self.lines_run |= lines
            case PeakMemory():
                self.memory = max(self.memory or seen, seen, key=lambda each: each.baseline_bytes)
            case Quality():
                self.quality = seen
            case _:
                lists: dict[type, list[Any]] = {Accuracy: self.accuracy, Timing: self.timings, Roofline: self.rooflines}
                lists |= {FuzzCase: self.cases, CounterExample: self.counter_examples, Finding: self.from_compiler}
                lists[type(seen)].append(seen)

    def _confirm(self, seen: Confirmed) -> None:
        """One finding for each rule. A later sighting adds evidence, or leads if it is worse."""
        rule, (path, line) = seen.rule, seen.place
        entry = self.task.reference if rule.category is Category.TASK else self.task.candidate
        new = Finding(
            rule=rule.id,
            category=rule.category,
            # A static rule's own severity allows for doubt, which a run has removed.
            severity=seen.severity or (Severity.ERROR if rule().is_static else rule.severity),
            status=Status.CONFIRMED,
            path=path or entry.path,
            line=line if path and line else entry.line,
            message=seen.message,
            evidence=tuple(seen.evidence),
            comparison=self.task.name,
        )
        if old := self.findings.get(rule.id):
            lead, other = sorted((old, new), key=lambda each: list(Severity).index(each.severity))
            more = dict.fromkeys((*lead.evidence, other.message, *other.evidence))
            more.pop(lead.message, None)
            new = lead.model_copy(update={"evidence": tuple(more)[:_MOST_EVIDENCE]})
        self.findings[rule.id] = new
        # A counter-example comes before the finding that it proves.
        self.counter_examples = [
            each.model_copy(update={"rule": each.rule or rule.id}) for each in self.counter_examples
        ]
        self.by_worker |= {rule.id} if seen.by_worker else set()

    @property
    def failed(self) -> bool:
        return any(finding.fails for finding in self.findings.values())

    @property
    def is_incomplete(self) -> bool:
        return any(gap.required for gap in self.not_checked)
