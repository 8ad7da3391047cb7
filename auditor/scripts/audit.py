"""Audits a repo's benchmark scripts: trace, pair, find the biases, validate, and rerun with each bias removed."""

import copy
import json
import math
import textwrap
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from kaudit.auditor.compare.records import ComparisonRun, Progress
from kaudit.auditor.config.cards import find_card
from kaudit.auditor.config.loading import LoadedConfig
from kaudit.auditor.ipc.failures import CannotCheck, WorkerFailure
from kaudit.auditor.ipc.recovery_plans import RecoveryPlan
from kaudit.auditor.ipc.traces import Trace
from kaudit.auditor.judge.context import AuditContext
from kaudit.auditor.model import Finding, Interval, NotChecked, Script
from kaudit.auditor.scripts import recovered, waterfall
from kaudit.auditor.scripts.claims import Claim
from kaudit.auditor.scripts.commands import Command
from kaudit.auditor.scripts.joining import joined
from kaudit.auditor.scripts.launching import ScriptRunner, ScriptSession
from kaudit.auditor.scripts.pair_audit import PairAudit
from kaudit.auditor.scripts.pairing import Pair, Pairing, defines, title
from kaudit.auditor.source.cells import code_cells, describe_line
from kaudit.auditor.tasks.files import read_module
from kaudit.auditor.tasks.task import Entry, Task
from kaudit.rules.scan import ScanResult

_MOST_FAMILIES, _MOST_SHAPES = 6, 3
_TRACING_SHARE = 0.4
_SPARE_SECONDS, _QUICK_SPARE_SECONDS = 120.0, 15.0
"""For a script's reruns where there is no bias to explain."""
_QUICK_RERUN_SECONDS, _QUICK_RERUNS = 60.0, 8
"""For all of a script's reruns: the longer of these."""
_QUICK_SECONDS, _QUICK_RUNS = 45.0, 3
"""Under --quick a script's audit aims to end within these seconds and so many runs of the script."""
_SLOW_SECONDS = 5.0
_STDERR_LINES = 6


@dataclass(frozen=True)
class Traced:
    runner: ScriptRunner
    trace: Trace
    families: list[list[Pair]]
    is_baseline: bool = False
    """It times only the baseline of another command's pair."""


@dataclass
class ScriptAudit:
    script: Script
    pairs: list[PairAudit] = field(default_factory=list)
    """In the order of `script.pairs`."""
    runs: list[ComparisonRun] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    not_checked: list[NotChecked] = field(default_factory=list)
    claims: dict[str, Claim] = field(default_factory=dict)
    """For a comparison's name."""

    def with_waterfalls(self, runs: Sequence[ComparisonRun], stated: Mapping[str, Claim | None]) -> Script:
        passed = {run.comparison.name: _validated(run) for run in runs}
        pairs = []
        for pair, audit in zip(self.script.pairs, self.pairs, strict=True):
            claim = stated.get(pair.comparison or "")
            steps = waterfall.draw(audit.levels, claim.speedup if claim else None, passed.get(pair.comparison or ""))
            pairs.append(pair.model_copy(update={"waterfall": steps}))
        return self.script.model_copy(update={"pairs": tuple(pairs)})


def _validated(run: ComparisonRun) -> Interval | None:
    sound = not any(each.fails for each in run.findings) and not any(gap.required for gap in run.not_checked)
    return run.comparison.measured if sound else None


@dataclass
class Scripts:
    context: AuditContext
    session: ScriptSession
    config: LoadedConfig
    tasks: Sequence[Task]
    gpu_files: frozenset[str]
    _traces: dict[str, Traced] = field(default_factory=dict)
    """For a command's text."""

    @property
    def _root(self) -> Path:
        return self.session.task.root

    def trace(self, command: Command, seconds: float) -> Traced:
        """A command that gives no pair alone is tried with its peers. The pair is then its candidate's."""
        own = self._trace_alone(command, seconds)
        is_baseline = False
        for peer in command.peers if own.trace.arms and not own.families else ():
            other = self._trace_alone(peer, seconds)
            if other.families or other.runner.modelled_gpu != own.runner.modelled_gpu:
                continue
            trace = joined((command, own.trace), (peer, other.trace), own_is_first=command.position < peer.position)
            families = [each for each in self._families(trace) if each[0].baseline.run != each[0].candidate.run]
            if ours := [each for each in families if each[0].candidate.run == 0]:
                runner = copy.copy(own.runner)
                runner.commands = [command, peer]
                runner.expected_seconds += other.runner.expected_seconds
                return Traced(runner, trace, ours)
            is_baseline |= bool(families)
        return replace(own, is_baseline=is_baseline)

    def _families(self, trace: Trace) -> list[list[Pair]]:
        return Pairing(trace, self._root, self.config.settings.benchmark, self.tasks).families()

    def _trace_alone(self, command: Command, seconds: float) -> Traced:
        if command.text not in self._traces:
            self._traces[command.text] = self._observe(command, seconds)
        self._traces[command.text].runner.command = command
        return self._traces[command.text]

    def _observe(self, command: Command, seconds: float) -> Traced:
        on_cpu, card = not self.context.device.runs_gpu_code, find_card(self.context.options.target_gpu).name
        needs_model = on_cpu and command.path in self.gpu_files
        runner = ScriptRunner(self.session, command, card if needs_model else None, seconds)
        trace = runner.observe(_TRACING_SHARE * seconds)
        if trace.skipped_seconds and trace.ending.outcome == "failed" and not self._families(trace):
            trace = runner.observe(_TRACING_SHARE * seconds, whole_loops=True)  # It may count on all of its samples.
        if on_cpu and not needs_model and not (trace.arms and trace.ending.outcome != "failed"):
            # It may ask for a GPU in a file that it imports, or end at once for lack of one.
            runner.modelled_gpu = card
            modelled = runner.observe(_TRACING_SHARE * seconds) if trace.ending.outcome != "stopped" else trace
            # If it fails in another way with a GPU, the first failure was for lack of one.
            differs = trace.ending.outcome == "failed" and modelled.ending.message != trace.ending.message
            got_further = differs and len(modelled.arms) == len(trace.arms)
            if trace.ending.lacks_gpu or got_further or len(modelled.arms) > len(trace.arms):
                trace = modelled
            else:
                runner.modelled_gpu = None
        return Traced(runner, trace, self._families(trace))

    def recover(self, traced: Traced) -> Iterator[tuple[PairAudit, Task | str, RecoveryPlan | None]]:
        """Each family, with its task or the reason why it has none."""
        runner, names = traced.runner, set[str]()
        most_shapes = 1 if runner.modelled_gpu else _MOST_SHAPES
        if self.context.options.quick and (len(traced.families) > 1 or runner.expected_seconds > _SLOW_SECONDS):
            most_shapes = 1
        for family in traced.families[:_MOST_FAMILIES]:
            audit = PairAudit(family, traced.trace, runner, self._cache_bytes(traced), most_shapes)
            name = f"{runner.command.stem}: {title(audit.lead.candidate)}"
            name += f" ({len(names) + 1})" * (name in names)
            names.add(name)
            seconds, modelled = self.context.options.timeout, bool(runner.modelled_gpu)
            try:
                plan = recovered.recovery_plan(runner.commands, audit.pairs, traced.trace, seconds, modelled=modelled)
            except recovered.Unrecoverable as cause:
                yield audit, str(cause), None
                continue
            owner = next((task for task in self.tasks if defines(task.candidate, audit.lead.candidate)), None)
            policy = owner.settings if owner else self.config.settings
            yield audit, recovered.as_task(name, self._root, runner.commands, audit.lead, plan, policy), plan

    def audit(
        self,
        command: Command,
        seconds: float,
        runs: Sequence[ComparisonRun],
        judge: Callable[[Task, bool, float], ComparisonRun],
        progress: Progress,
    ) -> ScriptAudit:
        """`judge` runs a task under the trusted harness, on a modelled GPU if told to, until a time by `monotonic`."""
        progress("tracing")
        start = time.monotonic()
        traced = self.trace(command, seconds)
        tracing = time.monotonic() - start
        done = ScriptAudit(self._script(traced), not_checked=list(_gaps(traced)))
        judged, options = [], self.context.options
        aim = start + _QUICK_SECONDS + _QUICK_RUNS * traced.runner.expected_seconds if options.quick else math.inf
        longest = 0.0
        for audit, task, plan in self.recover(traced):
            name, lead, began = self._judged_already(audit, runs), audit.lead, time.monotonic()
            if self.tasks and not (lead.ratio or any(defines(each.candidate, lead.candidate) for each in self.tasks)):
                task = "The script states no speedup for it, and it is no task's kernel"
            check, run = f"a validated speedup for {title(lead.candidate)} in {command.path}", None
            until = aim if longest else math.inf  # Until one pair has been validated, each gets all of its time.
            if name is None and isinstance(task, Task) and began + longest < until:
                run = recovered.with_doubts(judge(task, bool(traced.runner.modelled_gpu), until), lead, command.path)
            is_settled = run and (time.monotonic() <= until or _validated(run) or any(f.fails for f in run.findings))
            if name is None and isinstance(task, Task) and not is_settled:
                reason = "The pairs before it used up the time. Leave out --quick."
                done.not_checked.append(NotChecked(check=check, reason=reason, required=True))
            elif run:
                done.runs.append(run)
                name = run.comparison.name
                if measured := _validated(run):
                    longest = max(longest, time.monotonic() - began)
                    ours, theirs = title(lead.candidate), title(lead.baseline)
                    progress(f"{ours} measures {measured.estimate:.2f}x against {theirs}")
            elif name is None:
                cure = "Name a `reference`, a `candidate` and their `inputs` in kaudit.toml."
                done.not_checked.append(NotChecked(check=check, reason=f"{task}. {cure}", required=not self.tasks))
            judged.append((audit, name, plan))
        # Validation has --timeout to itself, but --budget is for both.
        records = []
        left = seconds - (time.monotonic() - start if options.budget else tracing)
        if options.quick:
            left = min(left, max(_QUICK_RERUN_SECONDS, _QUICK_RERUNS * tracing))
        spare = min(_QUICK_SPARE_SECONDS, aim - time.monotonic()) if options.quick else _SPARE_SECONDS
        traced.runner.allow(left, spare)
        traced.runner.progress = progress
        comparisons = {run.comparison.name: run.comparison for run in (*runs, *done.runs)}
        for audit, name, plan in judged:
            comparison = comparisons.get(name or "")
            figures = filter(None, (comparison.measured, comparison.measured_hot) if comparison else ())
            audit.measure(plan, max(figures, key=lambda each: each.high, default=None), quick=options.quick)
            if audit.lead.ratio and not (audit.levels or traced.runner.modelled_gpu):
                check = f"the speedup that {command.path} reads for {title(audit.lead.candidate)}"
                reason = "It could not be rerun in the time allowed." + " Leave out --quick." * options.quick
                done.not_checked.append(NotChecked(check=check, reason=reason))
            if name and (claim := audit.claim(only_pair=len(traced.families) == 1)):
                done.claims[name] = claim
            done.findings += audit.findings(name)
            done.pairs.append(audit)
            records.append(audit.record(name))
        done.script = done.script.model_copy(update={"pairs": tuple(records)})
        done.findings = list(map(self._in_its_cell, done.findings))
        done.runs = [replace(run, findings=tuple(map(self._in_its_cell, run.findings))) for run in done.runs]
        return done

    def _in_its_cell(self, finding: Finding) -> Finding:
        file = (self._root / finding.path.replace("\0", "")).resolve()
        inside = file.suffix == ".ipynb" and file.is_relative_to(self._root)
        cell = describe_line(code_cells(read_module(file)), finding.line) if inside else None
        return finding.model_copy(update={"evidence": (*finding.evidence, cell)}) if cell else finding

    def _judged_already(self, audit: PairAudit, runs: Sequence[ComparisonRun]) -> str | None:
        """A task of the repo's own, if the script times its candidate against its baseline, at its shapes."""
        shapes = [tuple(each.shape for each in pair.baseline.inputs) for pair in audit.pairs]
        by_name = {run.comparison.name: run for run in runs}
        for task in self.tasks:
            run, lead = by_name.get(task.name), audit.lead
            if not (run and defines(task.candidate, lead.candidate) and defines(task.baseline, lead.baseline)):
                continue
            if list(run.input_shapes) == shapes or not run.input_shapes or audit.runner.modelled_gpu:
                return task.name
        return None

    def _cache_bytes(self, traced: Traced) -> int:
        card = traced.runner.modelled_gpu
        return find_card(card).cache_bytes if card else self.context.device.cache_bytes

    def _script(self, traced: Traced) -> Script:
        trace, command = traced.trace, traced.runner.command
        kept, points = trace.sweep_points
        details = [f"It {trace.ending.message}."] * bool(trace.ending.message)
        details += [f"{kept} of the {points} points of its `perf_report` were run."] * (kept < points)
        details += ["Its long loops were cut short for the trace."] * (trace.skipped_seconds > 0)
        return Script(
            path=command.path,
            command=command.text,
            outcome="finished" if trace.ending.outcome == "finished" else "partial" if trace.arms else "not-run",
            detail=" ".join(details),
            modelled_gpu=traced.runner.modelled_gpu,
            cache_bytes=self._cache_bytes(traced),
            timed=tuple(dict.fromkeys(title(arm) for arm in trace.arms if not arm.run)),
        )


def _gaps(traced: Traced) -> Iterator[NotChecked]:
    trace, path = traced.trace, traced.runner.command.path
    check = f"the benchmark script {path}"
    if trace.ending.outcome != "finished":
        cure = ""
        if trace.ending.wants_arguments:
            cure = f' If it needs arguments, give them with --run "python {path} ...".'
        elif trace.ending.outcome == "stopped":
            cure = " Raise --timeout or --budget, or choose scripts with --only."
        kept = " What it had timed until then was audited." * bool(trace.arms)
        lines = [line[:200] for line in trace.ending.stderr.splitlines() if line.strip()][-_STDERR_LINES:]
        said = " Its stderr ends with:\n\n" + textwrap.indent("\n".join(lines), "    ") if lines else ""
        yield NotChecked(check=check, reason=f"It {trace.ending.message}.{kept}{cure}{said}")
    elif not trace.arms:
        yield NotChecked(check=check, reason="It ran to its end, and timed no call on tensors or arrays.")
    if guessed := next((family[0] for family in traced.families if family[0].guessed), None):
        guess, rival = guessed.arms
        setting = f"    [benchmark]\n    baseline = {json.dumps(rival.label or rival.name, ensure_ascii=False)}"
        reason = f"The script does not say, so {title(guess)} was chosen. To choose another, put this in kaudit.toml:"
        yield NotChecked(check=f"which arm of {path} is the baseline", reason=f"{reason}\n\n{setting}")
    paired = {title(arm) for family in traced.families for arm in family[0].arms}
    alone = [name for name in dict.fromkeys(title(arm) for arm in trace.arms if not arm.run) if name not in paired]
    if alone and not traced.is_baseline:
        reason = f"It times {', '.join(alone[:4])}, with no baseline on like inputs."
        reason += " If another run times that, give --run for each." * (not paired)
        yield NotChecked(check=f"pairing the arms of {path}", reason=reason)
    if len(traced.families) > _MOST_FAMILIES:
        yield NotChecked(check=check, reason=f"Only {_MOST_FAMILIES} of its {len(traced.families)} pairs were audited.")


@contextmanager
def open_scripts(
    context: AuditContext, root: Path, config: LoadedConfig, tasks: Sequence[Task], scan: ScanResult
) -> Iterator[Scripts]:
    """Raises CannotCheck if the repo cannot be copied or built."""
    whole = Entry("benchmark scripts", "all")
    task = Task(
        name=whole.path,
        root=root,
        reference=whole,
        candidate=whole,
        baseline=whole,
        inputs=whole,
        init_inputs=None,
        settings=config.settings,
    )
    with ScriptSession(context, task) as session:
        try:
            session.prepare()
        except WorkerFailure as failure:
            raise CannotCheck(f"The {failure.role} {failure.message}.") from None
        yield Scripts(context, session, config, tasks, scan.gpu_files)
