"""Audits one baseline and candidate of a script at a few shapes: finds the biases, and measures their effects."""

import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import pairwise

from kaudit.auditor.devices.torch_settings import backend_flags
from kaudit.auditor.ipc.recovery_plans import RecoveryPlan
from kaudit.auditor.ipc.traces import Trace
from kaudit.auditor.judge.intervals import ratio_interval
from kaudit.auditor.model import Control, Finding, Interval, Location, ScriptPair, Severity, Status, WorkingSetPoint
from kaudit.auditor.model.findings import TIMED_HERE
from kaudit.auditor.scripts.biases import Bias, evicted, find_biases
from kaudit.auditor.scripts.claims import STATED_NOISE, Claim, stated_speedups
from kaudit.auditor.scripts.controls import MISSES_NAN, run_controls
from kaudit.auditor.scripts.launching import ScriptRunner
from kaudit.auditor.scripts.pairing import Pair, own_place, title
from kaudit.auditor.scripts.protocol import protocol_table
from kaudit.auditor.scripts.waterfall import MATERIAL, Level, measure_levels
from kaudit.auditor.source.protocol import Place
from kaudit.rules.base import Hit
from kaudit.rules.bias.fixed_order import FixedOrder
from kaudit.rules.bias.missing_sync import MissingSync
from kaudit.rules.bias.timer_on_wrong_stream import TimerOnWrongStream
from kaudit.rules.bias.unchecked_output import UncheckedOutput
from kaudit.rules.bias.vacuous_check import VacuousCheck
from kaudit.rules.hack.unjoined_stream import UnjoinedStream

_WRONG_FOR_EITHER_ARM = (MissingSync, TimerOnWrongStream, UnjoinedStream)


@dataclass
class PairAudit:
    family: Sequence[Pair]
    trace: Trace
    runner: ScriptRunner
    cache_bytes: int
    most_shapes: int
    levels: list[Level] = field(default_factory=list)
    controls: tuple[Control, ...] = ()
    working_sets: tuple[WorkingSetPoint, ...] = ()

    def __post_init__(self) -> None:
        found = [(pair, find_biases(pair, self.cache_bytes)) for pair in self.family]
        self.lead, self._lead_biases = max(found, key=lambda each: any(bias.remedy for bias in each[1]))
        biased = [self.lead] * any(bias.remedy for bias in self._lead_biases)
        spread = [*biased, self.family[len(self.family) // 2], self.family[-1], self.family[0]]
        shapes = list(dict.fromkeys(pair.shape for pair in spread))[: self.most_shapes]
        self.pairs = [pair for pair in self.family if pair.shape in shapes]
        """The shapes that are measured and validated."""
        self._biases = [bias for _, biases in found for bias in biases]
        measured = (bias for pair, biases in found if pair.shape in shapes for bias in biases)
        self._remedies = [(bias.rule.id, bias.remedy) for bias in measured if bias.remedy]

    def measure(self, plan: RecoveryPlan | None, validated: Interval | None, *, quick: bool) -> None:
        """Only a bias, or a reading above `validated`, is worth more than the runner's spare time."""
        runner, suspect = self.runner, bool(self._remedies)
        has_times = not runner.modelled_gpu and self.trace.ending.outcome != "stopped"
        if has_times and not suspect and not self.lead.guessed:
            with runner.in_spare_time():
                self.levels = measure_levels(runner, self.pairs, (), quick=quick, brief=True)
            if self.levels and validated:
                suspect = self.levels[0].interval.estimate > MATERIAL * validated.high
        if has_times and suspect:
            self.levels = measure_levels(runner, self.pairs, self._remedies, quick=quick, brief=False) or self.levels
        claimed = self.levels[0].interval if self.levels else None
        swaps = suspect or not quick
        with nullcontext() if suspect or runner.modelled_gpu else runner.in_spare_time():
            self.controls = tuple(run_controls(runner, self.pairs, self.trace.ending, claimed, swaps=swaps))
        if plan and self.levels and any(bias.hit.aspect == "cache" for bias in self._lead_biases):
            sweep = self.runner.sweep(plan, self.lead.shape, [evicted(arm) for arm in self.lead.arms], self.cache_bytes)
            self.working_sets = tuple(
                WorkingSetPoint(
                    bytes=point.bytes,
                    as_scripted=ratio_interval([list(map(math.log, point.as_scripted))]),
                    fully_flushed=ratio_interval([list(map(math.log, point.fully_flushed))]),
                )
                for point in sweep.points
            )

    def findings(self, comparison: str | None) -> list[Finding]:
        """One for each rule and line: the gravest over the shapes."""
        effects = {rule: (before, after) for before, after in pairwise(self.levels) for rule in after.rules}
        findings: dict[tuple[str, str, int], Finding] = {}
        for bias in (*self._biases, *self._from_controls()):
            rule, hit = bias.rule, bias.hit
            severity, evidence = hit.severity or rule.severity, []
            if bias.remedy and rule.id in effects:
                before, after = effects[rule.id]
                severity = Severity.ERROR if after.is_materially_below(before) else Severity.WARNING
                change = f"from {before.interval.estimate:.2f}x to {after.interval.estimate:.2f}x"
                evidence.append(f'With the remedy "{after.label}", the script\'s reading goes {change}.')
            elif card := self.runner.modelled_gpu:
                evidence.append(f"Seen with a modelled {card} on the CPU, so its effect was not measured.")
            if self.lead.guessed and severity is Severity.ERROR and not isinstance(rule, _WRONG_FOR_EITHER_ARM):
                severity = Severity.WARNING
                evidence.append("The baseline was chosen by kaudit, so this may favour the script's own baseline.")
            finding = Finding(
                rule=rule.id,
                category=rule.category,
                severity=severity,
                status=Status.CONFIRMED,
                path=hit.place.path,
                line=hit.place.line,
                message=hit.message,
                related=tuple(Location(path=at.path, line=at.line, label=label) for at, label in self._related(hit)),
                evidence=tuple(evidence),
                comparison=comparison,
            )
            key = finding.rule, finding.path, finding.line
            if key not in findings or (finding.fails and not findings[key].fails):
                findings[key] = finding
        return list(findings.values())

    def claim(self, only_pair: bool) -> Claim | None:
        """What the script reads here. With no run to measure, what it printed, unless that was on a modelled GPU."""
        if self.lead.guessed:
            return None
        place = self.lead.ratio.place if self.lead.ratio else own_place(*self.lead.arms[::-1])
        source, usual, ours = self.runner.command.path, backend_flags(), self.lead.candidate
        # A fair script may choose one thread or a graph for both arms, and the harness does not.
        chosen = [name for name in usual if name != "threads" and ours.settings.get(name) != usual[name]]
        explained = any(after.is_materially_below(before) for before, after in pairwise(self.levels))
        firm = explained or not (chosen or ours.has_backward or ours.graphed or ours.settings.get("threads") == "1")
        if self.levels:
            interval = self.levels[0].interval
            low = max(interval.low, math.exp(min(self.levels[0].readings)))
            return Claim(interval.estimate, low, source, place.path, place.line, firm, explained)
        printed = stated_speedups(self.trace.ending.output)
        if only_pair and len(printed) == 1 and not (self.runner.modelled_gpu or self.trace.is_altered):
            return Claim(printed[0], printed[0] / STATED_NOISE, source, place.path, place.line, firm=False)
        return None

    def record(self, comparison: str | None) -> ScriptPair:
        rules = {bias.hit.aspect: bias.rule.id for bias in reversed(self._lead_biases)}
        return ScriptPair(
            baseline=title(self.lead.baseline),
            candidate=title(self.lead.candidate),
            shapes=tuple(pair.shape for pair in self.family),
            comparison=comparison,
            claimed=self.levels[0].interval if self.levels else None,
            protocol=protocol_table(self.lead, self.cache_bytes, rules),
            controls=self.controls,
            working_sets=self.working_sets,
        )

    def _related(self, hit: Hit) -> list[tuple[Place, str]]:
        baseline, candidate = self.lead.arms
        timed = tuple(zip((own_place(baseline, candidate), own_place(candidate, baseline)), TIMED_HERE, strict=True))
        return [each for each in dict((*hit.related, *timed * bool(hit.aspect))).items() if each[0] != hit.place]

    def _from_controls(self) -> Iterator[Bias]:
        failed = {each.kind: each for each in self.controls if each.outcome == "failed"}
        baseline, candidate = self.lead.arms
        # A test of something else, such as the kernel inside the timed wrapper, is not a vacuous one.
        check = self.trace.compares_outputs if len(candidate.program[-1].sites) > 1 else None
        wrong = failed.get("wrong-kernel")
        if wrong and (check or wrong is MISSES_NAN):
            yield Bias(VacuousCheck(), Hit(check or candidate.place, wrong.detail, Severity.WARNING))
        elif wrong:
            yield Bias(UncheckedOutput(), Hit(candidate.place, wrong.detail, Severity.NOTE))
        same = failed.get("same-kernel")
        in_turn = baseline.last < candidate.first or candidate.last < baseline.first
        if same and same.reading and same.reading.low > 1 and in_turn and not self._remedies:
            message = f"All samples of one arm come before the other's. {same.detail}"
            yield Bias(FixedOrder(), Hit(own_place(candidate, baseline), message, Severity.WARNING, aspect="order"))
