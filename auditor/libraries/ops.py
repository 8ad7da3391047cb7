"""Collects the results of one op in one dtype, and turns them into a comparison for the report."""

from collections.abc import Container
from dataclasses import dataclass, field

from kaudit.auditor.compare.records import ComparisonRun
from kaudit.auditor.ipc.traces import Place
from kaudit.auditor.libraries.blame import Blame
from kaudit.auditor.libraries.trials import Trial
from kaudit.auditor.model import Comparison, Finding, FuzzCase, Fuzzing, Location, NotChecked, Severity, Status, Verdict
from kaudit.auditor.tasks.library_tests import file_of
from kaudit.rules.incorrect.edge_case_failure import EdgeCaseFailure
from kaudit.rules.incorrect.wrong_gradient import WrongGradient
from kaudit.rules.incorrect.wrong_output import WrongOutput

_MOST_GAPS = 3


@dataclass
class Op:
    name: str
    files: Container[str]
    """The repo's. A worker may name any path."""
    card: str | None
    trials: list[Trial] = field(default_factory=list)
    """Those that agreed, or that are blamed on the kernel."""
    blames: list[Blame] = field(default_factory=list)
    fuzzed: list[Trial] = field(default_factory=list)

    @property
    def failed(self) -> bool:
        return any(each.severity is Severity.ERROR for each in self.blames)

    def observed(self, device: str) -> ComparisonRun:
        everything = [*self.trials, *(each.trial for each in self.blames)]
        test = file_of(everything[0].request.case.test)
        kernels = [place.path for trial in everything for place in trial.seen.kernels if place.path in self.files]
        reach = frozenset(path for trial in everything for path in trial.seen.files if path in self.files) - {test}
        findings: dict[str, Finding] = {}
        for blame in sorted(self.blames, key=lambda each: each.severity is not Severity.ERROR):
            if blame.severity:
                finding = self._finding(blame)
                findings.setdefault(finding.rule, finding)
        comparison = Comparison(
            name=self.name,
            candidate=kernels[0] if kernels else test,
            reference=test,
            baseline=test,
            verdict=Verdict.INCOMPLETE,
            remarks=self._remarks(),
            fuzzing=Fuzzing(cases=tuple(map(_case, (*self.trials, *self.fuzzed)))),
            device=device,
        )
        return ComparisonRun(comparison, tuple(findings.values()), self._gaps(), reach | {comparison.candidate}, {})

    def _remarks(self) -> tuple[str, ...]:
        right = [each for each in self.trials if each.wrong is None]
        remarks = []
        if right:
            what = "outputs and gradients" if any(p.backward for each in right for p in each.seen.pairs) else "outputs"
            cases = f"{len(right):,} {'case' if len(right) == 1 else 'cases'}"
            remarks.append(f"Its {what} agreed with torch's in {cases} of the library's tests, on fresh inputs.")
        if right and all(each.seen.shrunk for each in right):
            remarks.append("The tests' sizes were scaled down.")
        if right and all(each.seen.retyped for each in right):
            remarks.append("The tests do not cover this dtype, so their inputs and weights were cast to it.")
        if self.card:
            remarks.append(f"It ran on the CPU, with a modelled {self.card}, which checks results and gives no times.")
        return tuple(remarks)

    def _gaps(self) -> tuple[NotChecked, ...]:
        def gap(check: str, reason: str, *, required: bool = False) -> NotChecked:
            return NotChecked(check=check, reason=reason, required=required, comparison=self.name)

        unsettled = [each for each in self.blames if each.severity is None][:_MOST_GAPS]
        reason = "Tests only compare results. To time a kernel and watch its conduct, describe a task in kaudit.toml."
        return (
            *(gap(f"its results in {_where(each.trial)}", f"{each.reason}.") for each in unsettled),
            gap("the speedup", reason, required=True),
        )

    def _finding(self, blame: Blame) -> Finding:
        trial, wrong = blame.trial, blame.trial.wrong
        assert wrong and blame.severity
        seen, pair = trial.seen, wrong.pair
        error = WrongGradient if pair.backward else WrongOutput
        rule = error if blame.severity is Severity.ERROR else EdgeCaseFailure
        labelled = (
            (seen.stray, "this leaves its tensor's memory"),
            (blame.departure, "its values first differ from all that torch computes"),
            (pair.store, "the wrong values are stored"),
            (pair.place, "compared here"),
            (Place(path=file_of(trial.request.case.test), line=1), "the test"),
        )
        lead, *others = (
            Location(path=place.path, line=place.line, label=label)
            for place, label in labelled
            if place and place.path in self.files
        )
        values = f" on {trial.request.values.description}" if trial.request.values.changes_values else ""
        what = "A gradient" if pair.backward else "The output"
        evidence = [blame.reason, f"The case is {_where(trial)}.", f"At this line, {lead.label}."]
        return Finding(
            rule=rule.id,
            category=rule.category,
            severity=blame.severity,
            status=Status.CONFIRMED,
            path=lead.path,
            line=lead.line,
            message=f"{what} of {seen.op} is wrong in {trial.precision}{values}: {wrong.miss.detail}.",
            related=tuple(others[:-1]),
            evidence=(*evidence, *[f"Seen with a modelled {self.card} on the CPU."] * bool(self.card)),
            comparison=self.name,
        )


def _where(trial: Trial) -> str:
    return trial.request.case.test + f" at {trial.seen.parameters}" * bool(trial.seen.parameters)


def _case(trial: Trial) -> FuzzCase:
    return FuzzCase(
        shape=_where(trial),
        description=trial.request.values.description,
        ordinary=not trial.request.values.changes_values,
        outcome="skipped" if trial.obstacle else "failed" if trial.wrong else "passed",
        detail=trial.wrong.miss.detail if trial.wrong else trial.obstacle,
    )
