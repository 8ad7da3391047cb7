"""The part of an audit that executes audited code: the comparisons, then the author's benchmark scripts."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kaudit.auditor.compare.harness import Harness, fresh_seed, open_context
from kaudit.auditor.compare.records import INTERRUPTED, Candidate, ComparisonRun, Interrupted, Progress, not_run
from kaudit.auditor.config.cards import find_card
from kaudit.auditor.config.loading import LoadedConfig
from kaudit.auditor.fuzz.saved_case import SavedCase
from kaudit.auditor.ipc.failures import CannotCheck
from kaudit.auditor.libraries.finding import find_tests
from kaudit.auditor.model import NotChecked, Script, Verdict
from kaudit.auditor.model.findings import RUNNING_THE_KERNEL
from kaudit.auditor.options import Options
from kaudit.auditor.pipeline import cluster, reading
from kaudit.auditor.pipeline.examination import Executed
from kaudit.auditor.pipeline.journal import Journal
from kaudit.auditor.sandbox.budget import NO_BUDGET
from kaudit.auditor.scripts import claims
from kaudit.auditor.scripts.finding import find_scripts, is_chosen
from kaudit.auditor.tasks.discovery import NOTHING_TO_AUDIT
from kaudit.auditor.tasks.task import Task, shape_label
from kaudit.rules.scan import ScanResult

if TYPE_CHECKING:
    from kaudit.auditor.judge.context import AuditContext
    from kaudit.auditor.scripts.audit import ScriptAudit, Scripts

_SCRIPTS_SECONDS = 1200.0
"""For all scripts together, unless --budget says otherwise."""
_LEAST_SCRIPT_SECONDS = 60.0
_NO_PAIR = NOTHING_TO_AUDIT.model_copy(
    update={"reason": f"No script gave a pair to validate. {NOTHING_TO_AUDIT.reason}"}
)
_NO_PAIR_YET = NOTHING_TO_AUDIT.model_copy(update={"reason": "No script ran far enough to give a pair to validate."})


def labelled(progress: Progress, label: str) -> Progress:
    return lambda step: progress(f"{label}: {step}")


def _with_target_gpu(options: Options, config: LoadedConfig) -> Options:
    return replace(options, target_gpu=find_card(options.target_gpu or config.settings.benchmark.gpu).name)


def chosen_tasks(tasks: Sequence[Task], options: Options) -> list[Task]:
    return [task for task in tasks if is_chosen(options, task.name, task.candidate.path)]


@contextmanager
def open_tracer(root: Path, config: LoadedConfig, tasks: Sequence[Task], options: Options) -> Iterator["Scripts"]:
    """For tracing scripts outside an audit."""
    options = _with_target_gpu(options, config)
    scan = reading.read_source(root, config, tasks, options)
    with open_context(options) as context, context.alone():
        from kaudit.auditor.scripts.audit import open_scripts

        with open_scripts(context, root, config, tasks, scan) as scripts:
            yield scripts


def replay_from_script(
    root: Path, config: LoadedConfig, tasks: Sequence[Task], case: SavedCase, options: Options
) -> tuple[Verdict, str] | None:
    """For a comparison that was lifted out of a script. None if no script gives it."""
    commands = [each for each in find_scripts(root, config, options) if case.comparison.startswith(f"{each.stem}: ")]
    for command in commands:
        with open_tracer(root, config, tasks, options) as scripts:
            from kaudit.auditor.compare.running import replay_case  # It imports torch.

            traced = scripts.trace(command, options.timeout)
            for _, task, _ in scripts.recover(traced):
                if isinstance(task, Task) and task.name == case.comparison and case.shape in task.settings.shapes:
                    return replay_case(scripts.context, task, case, modelled=bool(traced.runner.modelled_gpu))
    return None


class Execution:
    """Runs the chosen tasks, a library's tests and the benchmark scripts, in that order and within --budget."""

    def __init__(
        self,
        target: Path,
        config: LoadedConfig,
        tasks: Sequence[Task],
        scan: ScanResult,
        options: Options,
        progress: Progress,
        journal: Journal | None = None,
    ) -> None:
        options = replace(_with_target_gpu(options, config), seed=fresh_seed(options))
        self._root = (target if target.is_dir() else target.parent).resolve()
        self._config = config
        self._all_tasks = tasks
        self._tasks = {task.name: task for task in chosen_tasks(tasks, options)}
        self._harness = Harness(options, many=len(self._tasks) > 1)
        self._journal = journal
        self._commands = find_scripts(target, config, options)
        self._tests = find_tests(target, config, tasks, options)
        self._from_file = claims.from_results_file(self._root, config)
        self._scan = scan
        self._options = options
        self._progress = progress
        self._deadline = time.monotonic() + (options.budget or math.inf)
        self._done = Executed()
        self._audits: list[ScriptAudit] = []

    def run(self) -> Executed:
        done, options = self._done, self._options
        if options.only and not (self._tasks or self._commands or self._tests):
            reason = f"No task and no script matches {', '.join(options.only)}. --list names them."
            done.not_checked.append(NotChecked(check=RUNNING_THE_KERNEL, reason=reason, required=True))
        elif left_out := len(self._all_tasks) - len(self._tasks):
            done.not_checked.append(NotChecked(check=f"{left_out:,} other tasks", reason="--only leaves them out."))
        if options.backward:
            self._leave_out_forward_claims()
        if not (self._tasks or self._commands or self._tests):
            return done
        runs = self._recalled()
        candidates = [reading.as_candidate(task, self._scan) for name, task in self._tasks.items() if name not in runs]
        unrun = NO_BUDGET
        try:
            with self._harness:
                try:
                    for candidate, run, environment in self._comparisons(candidates):
                        done.environment = environment or done.environment
                        runs[candidate.task.name] = run  # An interrupt may come while it is written.
                        runs[candidate.task.name] = self._recorded(candidate.task, run, environment)
                except CannotCheck as reason:
                    unrun = str(reason)
                done.runs = self._in_order(runs, candidates, unrun)
                self._run_tests()
                self._run_scripts()
        except KeyboardInterrupt as stop:
            # It is never recorded in the journal, so a resumed audit runs it again.
            cut = {stop.so_far.comparison.name: stop.so_far} if isinstance(stop, Interrupted) else {}
            of_scripts = [run for name, run in cut.items() if name not in self._tasks]
            done.runs = [*(done.runs or self._in_order(runs | cut, candidates, INTERRUPTED)), *of_scripts]
            done.interrupted = True
            self._skip_remaining_scripts(INTERRUPTED)
        done.not_checked += _missing_layers(done.environment)
        if not (done.runs or done.interrupted) and not any(gap.required for gap in done.not_checked):
            # What stopped a script says more than the general advice.
            stopped = any(script.outcome != "finished" for script in done.scripts)
            done.not_checked.append(_NO_PAIR_YET if stopped else _NO_PAIR)
        self._settle_claims(done, self._audits, self._from_file if len(done.runs) == 1 else None)
        return done

    def _in_order(self, runs: dict[str, ComparisonRun], candidates: list[Candidate], unrun: str) -> list[ComparisonRun]:
        rest = {each.task.name: not_run(each, unrun) for each in candidates if each.task.name not in runs}
        return [runs.get(name) or rest[name] for name in self._tasks]

    def _leave_out_forward_claims(self) -> None:
        """Scripts and stored claims are taken to be of the forward pass. Only --claimed is not."""
        if self._commands:
            reason = "--backward runs none. Audit them without it."
            self._done.not_checked.append(NotChecked(check="the benchmark scripts", reason=reason))
        self._commands, self._from_file = [], None
        for name, task in self._tasks.items():
            self._tasks[name] = replace(task, settings=task.settings.model_copy(update={"claimed": None}))

    def _recalled(self) -> dict[str, ComparisonRun]:
        runs = {}
        for name, task in self._tasks.items():
            if self._journal and (found := self._journal.recall(task)):
                runs[name], self._done.environment = found
        if runs:
            self._progress(f"resuming: {len(runs):,} of {len(self._tasks):,} candidates are done")
        return runs

    def _recorded(self, task: Task, run: ComparisonRun, environment: dict[str, Any]) -> ComparisonRun:
        if self._journal is None:
            return run
        alone = Executed(runs=[run], not_checked=_missing_layers(environment), environment=environment)
        self._settle_claims(alone, [], None)
        return self._journal.record(task, alone)

    def _comparisons(self, candidates: list[Candidate]) -> Iterator[cluster.Finished]:
        total, first = len(self._tasks), len(self._tasks) - len(candidates) + 1
        if candidates and self._options.ray:
            finished = cluster.compare_all(candidates, self._options, self._deadline, self._progress)
            for number, each in enumerate(finished, first):
                self._progress(f"{each[0].task.name} ({number}/{total}): done")
                yield each
            return
        for number, candidate in enumerate(candidates, first):
            if number == first:
                self._progress("starting the harness")
            if self._deadline - time.monotonic() < 1:
                return
            environment = self._done.environment = self._harness.opened().environment()
            name = candidate.task.name + f" ({number}/{total})" * (total > 1)
            yield candidate, self._judge(candidate, name), environment

    def _judge(
        self, candidate: Candidate, name: str, *, modelled: bool = False, until: float = math.inf
    ) -> ComparisonRun:
        if (deadline := min(self._deadline, until)) - time.monotonic() < 1:
            return not_run(candidate, NO_BUDGET)
        return self._harness.compare(candidate, labelled(self._progress, name), deadline=deadline, modelled=modelled)

    def _run_tests(self) -> None:
        if not self._tests:
            return
        done = self._done
        try:
            opened = self._harness.opened()
            from kaudit.auditor.libraries.audit import LibraryAudit

            done.environment = done.environment or opened.environment()
            audit = LibraryAudit(opened, self._root, self._config, self._tests, self._progress)
            try:
                audit.run(self._deadline - time.monotonic(), beside_scripts=bool(self._commands))
            finally:  # An interrupt keeps what was found.
                done.runs += audit.runs()
                done.not_checked += audit.gaps()
        except CannotCheck as reason:
            done.not_checked.append(NotChecked(check="the library's tests", reason=str(reason), required=True))

    def _run_scripts(self) -> None:
        try:
            if self._commands:
                opened = self._harness.opened()
                self._done.environment = self._done.environment or opened.environment()
                with opened.alone(self._progress):
                    self._audit_scripts(opened)
        except CannotCheck as reason:
            self._skip_remaining_scripts(str(reason))

    def _skip_remaining_scripts(self, reason: str) -> None:
        for command in self._commands[len(self._done.scripts) :]:
            self._done.scripts.append(Script(path=command.path, command=command.text, outcome="not-run", detail=reason))
            gap = NotChecked(check=f"the benchmark script {command.path}", reason=reason, required=not self._tasks)
            self._done.not_checked.append(gap)

    def _audit_scripts(self, context: "AuditContext") -> None:
        from kaudit.auditor.scripts.audit import open_scripts

        done, options = self._done, self._options
        if options.budget is None:
            self._deadline = time.monotonic() + max(_SCRIPTS_SECONDS, 2 * options.timeout)

        def judge(task: Task, modelled: bool, until: float) -> ComparisonRun:
            candidate = replace(reading.as_candidate(task, self._scan), needs_gpu=modelled)
            return self._judge(candidate, task.name, modelled=modelled, until=until)

        with open_scripts(context, self._root, self._config, self._all_tasks, self._scan) as scripts:
            for number, command in enumerate(self._commands):
                if (left := self._deadline - time.monotonic()) < 2:
                    self._skip_remaining_scripts(NO_BUDGET)
                    return
                # The other half is for the trusted harness.
                share = max(left / 2 / (len(self._commands) - number), min(_LEAST_SCRIPT_SECONDS, left))
                progress = labelled(self._progress, command.path)
                audit = scripts.audit(command, min(share, options.timeout), done.runs, judge, progress)
                self._audits.append(audit)
                done.runs += audit.runs
                done.scripts.append(audit.script)
                done.script_findings += audit.findings
                done.not_checked += audit.not_checked

    def _settle_claims(self, done: Executed, audits: Sequence["ScriptAudit"], from_file: claims.Claim | None) -> None:
        own = {name: claim for audit in audits for name, claim in audit.claims.items()}
        stated = {run.comparison.name: self._stated_claim(run) or from_file for run in done.runs}
        for position, run in enumerate(done.runs):
            name = run.comparison.name
            if (claim := stated[name] or own.get(name)) is None:
                continue
            if name in own and own[name].explained:
                claim = replace(claim, explained=True)
            comparison = run.comparison.model_copy(update={"claimed": claim.speedup, "claim_source": claim.source})
            done.runs[position] = replace(run, comparison=comparison)
            # A low claim in a file must not cover for a script that reads far more.
            findings = (claims.not_reproduced(each, comparison) for each in (claim, own.get(name)) if each)
            done.script_findings += sorted(filter(None, findings), key=lambda each: not each.fails)[:1]
        for audit in audits:
            position = done.scripts.index(audit.script)
            done.scripts[position] = audit.with_waterfalls(done.runs, stated)

    def _stated_claim(self, run: ComparisonRun) -> claims.Claim | None:
        comparison = run.comparison
        task = self._tasks.get(comparison.name)
        speedup = self._options.claimed or comparison.claimed
        if speedup is None:
            return None
        source = "--claimed" if self._options.claimed else comparison.claim_source or "the configuration"
        timed = {timing.shape for timing in comparison.timings}
        as_declared = task is None or timed <= set(map(shape_label, task.settings.shapes))
        firm = as_declared and (source == "--claimed" or not (task and task.claim_source))
        place = (task.candidate.path, task.candidate.line) if task else (comparison.candidate, 1)
        return claims.Claim(speedup, speedup / claims.STATED_NOISE, source, *place, firm=firm)


def _missing_layers(environment: dict[str, Any]) -> list[NotChecked]:
    layers = (layer for layer in environment.get("sandbox", ()) if not layer.active)
    return [NotChecked(check=f"sandbox layer: {layer.name}", reason=f"It {layer.detail}.") for layer in layers]
