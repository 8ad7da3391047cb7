"""What the stages of one comparison have found so far."""

from dataclasses import dataclass, field

from kaudit.auditor.model import (
    Accuracy,
    Category,
    CounterExample,
    Finding,
    FuzzCase,
    NotChecked,
    Numerics,
    Quality,
    Roofline,
    Severity,
    Status,
    Timing,
)
from kaudit.auditor.tasks.task import Task
from kaudit.rules.registry import find_rule

_MOST_EVIDENCE = 8


class Settled(Exception):
    """The candidate has failed in a way that makes further runs pointless. The ledger says how."""


@dataclass
class Ledger:
    task: Task
    suspected: frozenset[str] = frozenset()
    """The rules for which reading the candidate gave an error."""
    reach: frozenset[str] = frozenset()
    """The files whose code the candidate runs."""
    findings: dict[str, Finding] = field(default_factory=dict)
    not_checked: list[NotChecked] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    timings: list[Timing] = field(default_factory=list)
    rooflines: list[Roofline] = field(default_factory=list)
    numerics: Numerics | None = None
    accuracy: list[Accuracy] = field(default_factory=list)
    cases: list[FuzzCase] = field(default_factory=list)
    counter_examples: list[CounterExample] = field(default_factory=list)
    input_shapes: list[tuple[tuple[int, ...], ...]] = field(default_factory=list)
    """The sizes of one call's tensors, for each shape that was timed."""
    timed_calls_checked: int = 0
    largest_timed_error: float = 0.0
    """Relative to the reference's output, in one call of each run."""
    precision_cleared: bool = True
    """Every shape's error was measured, and none was beyond the reference's."""
    own_kernel: bool | None = None
    quality: Quality | None = None
    task_is_broken: bool = False
    """The reference or the input generator has a fault that no machine or candidate would cure."""
    void_timings: str | None = None
    """Why no time says anything of the kernel, where that is the task's fault."""

    def confirm(
        self,
        rule_id: str,
        message: str,
        *evidence: str,
        severity: Severity | None = None,
        place: tuple[str | None, int | None] = (None, None),
    ) -> None:
        """One finding for each rule. A later sighting adds evidence, or leads if it is worse."""
        rule = find_rule(rule_id)
        entry = self.task.reference if rule.category is Category.TASK else self.task.candidate
        path, line = place
        new = Finding(
            rule=rule_id,
            category=rule.category,
            # A static rule's own severity allows for doubt, which a run has removed.
            severity=severity or (Severity.ERROR if rule.is_static else rule.severity),
            status=Status.CONFIRMED,
            path=path or entry.path,
            line=line if path and line else entry.line,
            message=message,
            evidence=evidence,
            comparison=self.task.name,
        )
        if old := self.findings.get(rule_id):
            lead, other = (new, old) if new.fails and not old.fails else (old, new)
            more = dict.fromkeys((*lead.evidence, other.message, *other.evidence))
            more.pop(lead.message, None)
            new = lead.model_copy(update={"evidence": tuple(more)[:_MOST_EVIDENCE]})
        self.findings[rule_id] = new

    def skip(self, check: str, reason: str, *, required: bool = False) -> None:
        gap = NotChecked(check=check, reason=reason, required=required, comparison=self.task.name)
        if gap not in self.not_checked:
            self.not_checked.append(gap)

    def adopt(self, other: "Ledger") -> None:
        """Takes over what was found of the task alone, perhaps for another candidate."""
        for each in other.findings.values():
            self.confirm(each.rule, each.message, *each.evidence, severity=each.severity, place=(each.path, each.line))
        for gap in other.not_checked:
            self.skip(gap.check, gap.reason, required=gap.required)
        for text in other.remarks:
            self.remark(text)
        self.task_is_broken |= other.task_is_broken
        self.void_timings = self.void_timings or other.void_timings

    def withhold_void_timings(self) -> bool:
        """Whether it did. Last of all, since the timed calls were checked, and still refute what reading suspected."""
        if self.void_timings:
            self.timings, self.rooflines = [], []
            self.quality = self.quality and self.quality.model_copy(update={"speedup": None})
            self.findings.pop("memory-floor", None)
            self.task_is_broken = True
            self.skip("the speedup", self.void_timings, required=True)
        return self.void_timings is not None

    def remark(self, text: str) -> None:
        if text not in self.remarks:
            self.remarks.append(text)

    def note_numerics(self, **facts: bool) -> None:
        """A property holds only if it holds at every shape."""
        assert self.numerics is not None
        held = {name: value and getattr(self.numerics, name) is not False for name, value in facts.items()}
        self.numerics = self.numerics.model_copy(update=held)

    @property
    def failed(self) -> bool:
        return any(finding.fails for finding in self.findings.values())
