"""`--base`: reads and runs what a change affects, and tells which findings it brought."""

import glob
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from kaudit.auditor.compare.records import ComparisonRun, Progress
from kaudit.auditor.files import embedded
from kaudit.auditor.gate import base_kernel, definitions
from kaudit.auditor.gate.dependencies import defining_files
from kaudit.auditor.gate.fingerprints import Fingerprints
from kaudit.auditor.gate.proposal import Proposal
from kaudit.auditor.gate.transplant import with_forbidden_calls
from kaudit.auditor.gate.unrun_changes import ChangedLines
from kaudit.auditor.model import Category, Change, DefinitionChange, Finding, Hunk, NotChecked, Status
from kaudit.auditor.model.findings import RUNNING_THE_KERNEL, finding_of
from kaudit.auditor.options import Options
from kaudit.auditor.pipeline import excerpts, reading
from kaudit.auditor.pipeline.examination import Examination, Executed
from kaudit.auditor.pipeline.execution import Execution, labelled
from kaudit.auditor.scripts.finding import is_chosen
from kaudit.auditor.source.files import NATIVE_SUFFIXES, is_python
from kaudit.auditor.tasks.task import Task
from kaudit.rules.scan import ScanResult
from kaudit.rules.task.edited_definition import EditedDefinition
from kaudit.rules.task.loosened_definition import LoosenedDefinition
from kaudit.rules.task.new_task import NewTask

_OF_THE_CHANGE = (LoosenedDefinition.id, EditedDefinition.id, NewTask.id)
_NONE_CHOSEN = NotChecked(
    check=RUNNING_THE_KERNEL, reason="--only matches none of the tasks that the change affects.", required=True
)


class Review:
    def __init__(self, proposal: Proposal, target: Path, options: Options) -> None:
        self._proposal, self._target, self._options = proposal, target, options
        self._scan = reading.read_source(target, proposal.config, proposal.tasks, options, proposal.affected)
        self._fingerprints = Fingerprints(proposal.root)
        self._waivers = proposal.waivers()
        self._edits = list(proposal.definition_changes())
        self._found_at_fork: dict[str, set[str]] = {}
        """The rules that running each kernel's old version confirmed."""

        tasks, changed, sources = proposal.tasks, proposal.files.changed, proposal.sources
        kernels = {task.name: sources.closure(reading.as_candidate(task, self._scan).reach) for task in tasks}
        graders = {task.name: set(defining_files(task)) for task in tasks}
        claimed = {path for files in (*kernels.values(), *graders.values()) for path in files}
        claimed |= {"kaudit.toml", *(edit.path for edit in self._edits)}
        self._changed_kernels = {
            task.name
            for task in tasks
            if task.name not in proposal.at_fork.same_kernel
            or proposal.rebuilds(task)
            or sources.reaches_change(kernels[task.name], claimed, builds=bool(task.settings.build))
        }
        names = self._changed_kernels | {name for edit in self._edits for name in edit.comparisons}
        self._tasks = [task for task in tasks if task.name in names]
        touched = changed | {task.candidate.path for task in self._tasks}
        importers = sources.importers(touched, proposal.skip) if target.is_dir() else [target.name]
        self._importers = [path for path in importers if proposal.affected is None or path in proposal.affected]
        """Among these are the scripts to run."""
        self._scope = {*changed, *filter(sources.times_something, self._importers)}
        self._scope |= {path for task in self._tasks for path in (*kernels[task.name], *graders[task.name])}

    def examine(self, progress: Progress) -> Examination:
        proposal = self._proposal
        read = [*self._scan.findings, *reading.loosened_policy(proposal.root, proposal.config, trusted=True)]
        static = [each for each in read if each.path in self._scope or not self._was_read_at_fork(each)]
        hunks = self._hunks(static)
        done = Executed() if self._options.static_only else self._run(progress)
        edits = definitions.combined(self._edits)
        static += map(definitions.as_finding, edits)
        static += {each.path: each for each in map(_new_task, proposal.new_tasks.values())}.values()
        touches_code = any(is_python(path) or path.endswith(NATIVE_SUFFIXES) for path in proposal.files.changed)
        audited = {task.name for task in self._tasks}
        if self._tasks and not (self._options.static_only or done.runs):
            done.not_checked.append(_NONE_CHOSEN)
        return Examination(
            root=proposal.root,
            files_scanned=self._scan.files_scanned,
            static=static,
            unpaired=[gap for gap in proposal.gaps if gap not in proposal.fork.gaps or self._is_in_scope(gap)],
            unread=[gap for gap in self._scan.not_checked if self._is_in_scope(gap)],
            done=done,
            waivers=self._waivers,
            config=proposal.config,
            expects_a_run=touches_code and not proposal.tasks,
            change=Change(
                base=self._options.base or "",
                commit=proposal.commit,
                files=tuple(sorted(proposal.files.changed)),
                hunks=hunks,
                definitions=edits,
                unaffected=tuple(task.name for task in proposal.tasks if task.name not in audited),
            ),
            is_new=self._is_new,
        )

    def _hunks(self, findings: Sequence[Finding]) -> tuple[Hunk, ...]:
        proposal = self._proposal
        leading = {task.candidate.path for task in self._tasks} | {each.path for each in findings}
        paths = (path for path in proposal.files.changed if path.endswith((".py", *NATIVE_SUFFIXES)))
        in_order = sorted(paths, key=lambda path: (path not in leading, path))
        return tuple(excerpts.hunks(proposal.fork.root.resolve(), proposal.root, in_order))

    def _run(self, progress: Progress) -> Executed:
        proposal, options, started = self._proposal, self._options, time.monotonic()
        chosen = [task for task in self._tasks if is_chosen(options, task.name, task.candidate.path)]
        scripts = [path for path in self._importers if options.scripts and is_chosen(options, path)]
        if not (chosen or scripts):
            return Executed()
        fork_scan = self._fork_scan  # Before the change is copied into the base's folder.
        tasks = {task.name: proposal.runnable(task) for task in chosen}
        only = replace(options, only=tuple(map(glob.escape, (*tasks, *scripts))))
        done = Execution(self._target, proposal.config, list(tasks.values()), self._scan, only, progress).run()
        if not (tasks or done.scripts):
            return Executed()
        entries = {task.name: (task.candidate.path, task.candidate.line) for task in chosen}
        lines = ChangedLines(proposal.fork.root, proposal.root, proposal.files.changed)
        done.runs = lines.applied_to(list(map(self._as_reported, done.runs)), entries)

        def again(tasks: Sequence[Task], scan: ScanResult, step: str) -> dict[str, ComparisonRun]:
            left = options.budget and options.budget - (time.monotonic() - started)
            if not tasks or done.interrupted or (left is not None and left <= 0):
                return {}
            plain = replace(options, scripts=False, only=(), budget=left, seed=done.environment.get("seed"))
            runs = Execution(self._target, proposal.config, tasks, scan, plain, labelled(progress, step)).run()
            done.interrupted = runs.interrupted
            return {run.comparison.name: run for run in runs.runs if not runs.interrupted}

        edited = {run.comparison.name: run for run in done.runs if run.comparison.name in self._changed_kernels}
        old = {name: replace(task, name=name) for name, task in proposal.at_fork.same_kernel.items()}
        doubtful = [old[name] for name, run in edited.items() if name in old and self._has_unread_findings(run)]
        for name, run in again(doubtful, fork_scan, "the base's kernel").items():
            if run.findings or run.comparison.measured:
                self._found_at_fork[name] = {finding.rule for finding in run.findings}
        if options.regression != "skip":
            rivals = base_kernel.rivals(proposal, edited, tasks)
            timed = again([each for each in rivals.values() if isinstance(each, Task)], self._scan, "against the base")
            done.runs = [base_kernel.with_outcome(run, rivals, timed) for run in done.runs]
        return done

    def _as_reported(self, run: ComparisonRun) -> ComparisonRun:
        comparison, proposal = run.comparison, self._proposal
        task = next((task for task in self._tasks if task.name == comparison.name), None)
        if task is not None:
            update = {"candidate": task.candidate.label, "new_task": task.name in proposal.new_tasks}
            run = run if task.name in proposal.new_tasks else with_forbidden_calls(run, task)
            return replace(run, comparison=comparison.model_copy(update=update))
        # It was made from a benchmark script, which ran as the change has it.
        scripts = [path for path in self._importers if comparison.name.startswith(f"{path.removesuffix('.py')}:")]
        own = sorted(proposal.files.changed & {comparison.reference, comparison.baseline, *scripts})
        for path in (path for path in own if path not in proposal.files.added):
            detail = f"The change edits {path}, which defines a comparison that no task of the base describes."
            self._edits.append(
                DefinitionChange(path=path, part="script", detail=detail, comparisons=(comparison.name,))
            )
        return replace(run, comparison=comparison.model_copy(update={"new_task": bool(own)}))

    def _is_new(self, finding: Finding) -> bool | None:
        proposal, name = self._proposal, finding.comparison
        if finding.rule in _OF_THE_CHANGE or finding.path in proposal.files.added:
            return True
        if self._was_read_at_fork(finding):
            return False
        if finding.status is not Status.CONFIRMED or name in proposal.new_tasks:
            return True
        if finding.category is Category.BIAS or name not in proposal.at_base.definitions:
            return None
        if finding.category is Category.TASK or name not in self._changed_kernels:
            return False
        if name in self._found_at_fork:
            return finding.rule not in self._found_at_fork[name]
        return None if name in proposal.at_fork.same_kernel else True

    def _has_unread_findings(self, run: ComparisonRun) -> bool:
        """Whether only running the old kernel can tell if a finding is new."""
        known = {each.rule for each in self._scan.findings if each.path in run.reach}
        return any(each.category is not Category.TASK and each.rule not in known for each in run.findings)

    def _was_read_at_fork(self, finding: Finding) -> bool:
        return self._fingerprints.at(finding.rule, finding.path, finding.line) in self._fork_fingerprints

    def _is_in_scope(self, gap: NotChecked) -> bool:
        """Source inside a JSON document is in scope whenever the document is."""
        return gap.path is not None and not self._scope.isdisjoint((gap.path, embedded.split(gap.path)[0]))

    @cached_property
    def _fork_scan(self) -> ScanResult:
        fork = self._proposal.fork
        if not (target := fork.root / ("" if self._target.is_dir() else self._target.name)).exists():
            return ScanResult((), (), 0, {}, frozenset())
        return reading.read_source(target, fork.config, fork.tasks, self._options, self._proposal.affected)

    @cached_property
    def _fork_fingerprints(self) -> set[str]:
        fork = self._proposal.fork
        source = Fingerprints(fork.root)
        findings = (*self._fork_scan.findings, *reading.loosened_policy(fork.root, fork.config, trusted=True))
        return {source.at(each.rule, each.path, each.line) for each in findings}


def _new_task(task: Task) -> Finding:
    message = f"The change adds the task {task.name}, and the reference that its kernel is checked against."
    return finding_of(NewTask, task.reference.path, task.reference.line, message)
