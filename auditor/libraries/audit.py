"""Audits a library through its tests: first as many ops as possible, and then more cases of each."""

import math
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from kaudit.auditor.compare.records import ComparisonRun, Progress
from kaudit.auditor.config.cards import find_card
from kaudit.auditor.config.loading import LoadedConfig
from kaudit.auditor.ipc.library_runs import Case, Precision
from kaudit.auditor.ipc.recipe import Recipe
from kaudit.auditor.judge.context import AuditContext
from kaudit.auditor.libraries.blame import Blame, settle
from kaudit.auditor.libraries.ops import Op
from kaudit.auditor.libraries.trials import Trial, Trials
from kaudit.auditor.libraries.workers import OutOfTime, open_workers
from kaudit.auditor.model import NotChecked, Severity
from kaudit.auditor.tasks.files import repo_files
from kaudit.auditor.tasks.library_tests import file_of, is_test_code, subject_of, triton_files

_USUAL_SECONDS = 900.0
_SHARE_BESIDE_SCRIPTS = 0.8
_DTYPES: tuple[Precision, ...] = ("float32", "bfloat16")
_OTHER_STARTS: tuple[dict[str, object], ...] = ({"start": 1}, {"start": 2}, {"changes": (0,)})
"""For a test that returns early, or is skipped, at its smallest parameters."""
_FUZZED = {"scale": (Recipe(scale=30.0), Recipe(scale=0.01)), "offset": (Recipe(offset=10.0),)}
_MOST_VARIATIONS, _MOST_NAMED = 200, 8


@dataclass
class _File:
    jobs: deque[Callable[[], None]] = field(default_factory=deque)
    stale: float = 0.0
    """How much it has run that showed no new op."""
    turn: int = 0


class LibraryAudit:
    def __init__(
        self, context: AuditContext, root: Path, config: LoadedConfig, tests: Sequence[str], progress: Progress
    ) -> None:
        self._compared: set[str] = set()
        """The tests that compared anything."""
        self._context, self._root, self._config, self._progress = context, root, config, progress
        self._options = options = context.options
        self._card = None if context.device.runs_gpu_code else find_card(options.target_gpu).name
        self._skip = [options.output.resolve()] if options.output else []
        self._paths = {file.relative_to(root).as_posix() for file in repo_files(root, self._skip)}
        self._tests = tests
        self._obstacles: dict[str, Trial] = {}
        self._ops: dict[str, Op] = {}
        self._files: dict[str, _File] = {}
        self._lacking: dict[tuple[str, Precision], str] = {}
        self._ran_out = False
        for test in tests:
            file = self._files.setdefault(file_of(test), _File())
            file.jobs.append(partial(self._first, Case(test=test), _OTHER_STARTS))

    def run(self, seconds: float, *, beside_scripts: bool = False) -> None:
        if beside_scripts and self._card is None and self._config.settings.library.tests is None:
            self._tests = ()  # On a GPU the scripts can pass a kernel, and a test never can.
            return
        seconds = _USUAL_SECONDS if math.isinf(seconds) else seconds * (_SHARE_BESIDE_SCRIPTS if beside_scripts else 1)
        deadline, settings = time.monotonic() + seconds, self._config.settings
        options = replace(self._options, backward=False)
        context = replace(self._context, modelled_gpu=self._card, options=options)
        with self._context.alone(self._progress), open_workers(context, self._root, self._config, deadline) as workers:
            self._trials = Trials(workers, settings.tolerance, settings.allow.lower_precision)
            turn = 0
            while waiting := [(path, file) for path, file in self._files.items() if file.jobs]:
                path, file = min(waiting, key=lambda each: (each[1].stale, each[1].turn))
                left = max(deadline - time.monotonic(), 0)
                self._progress(f"{path}: {len(self._ops)} results checked, at most {left:.0f} s left")
                known, job = len(self._ops), file.jobs[0]
                try:
                    job()
                except OutOfTime:
                    self._ran_out = True
                    return
                file.jobs.remove(job)
                file.turn = turn = turn + 1
                file.stale += len(self._ops) == known

    def _first(self, case: Case, other_starts: Sequence[dict[str, object]]) -> None:
        """Finds out whether the test is of use, and how to get each dtype from it."""
        jobs, test = self._files[file_of(case.test)].jobs, case.test
        trial = self._trials.fitted(case.model_copy(update={"dtype": "float32"}))
        if trial.obstacle and trial.seen.retyped:
            trial = self._trials.fitted(case)
        if trial.obstacle:
            self._obstacles.setdefault(test, trial)
            left_early = trial.seen.outcome in ("skipped", "failed") or not trial.seen.op
            if other_starts and trial.seen.variations and left_early and trial.seen.outcome != "too-large":
                jobs.append(partial(self._first, Case(test=test).model_copy(update=other_starts[0]), other_starts[1:]))
            return
        done = [trial]
        self._record(trial)
        for dtype in _DTYPES:
            if all(each.precision != dtype for each in done):
                done += self._in_dtype(trial, dtype)
        if all(each.seen.retyped for each in done):  # Only its own dtype can show an error.
            own = self._trials.fitted(trial.request.case.model_copy(update={"dtype": None}))
            done += [own] * self._record(own)
        cases = [each.request.case for each in done]
        if variations := min(trial.seen.variations, _MOST_VARIATIONS):
            jobs.append(partial(self._vary, cases, 0, variations))
        if not self._options.quick:
            jobs.extend(partial(self._fuzz, each) for each in done)

    def _in_dtype(self, first: Trial, dtype: Precision) -> list[Trial]:
        case = first.request.case.model_copy(update={"dtype": dtype})
        # Without a parameter for it, asking for a dtype changes nothing.
        trial = self._trials.fitted(case.model_copy(update={"forced": not first.seen.takes_dtype}))
        if not trial.obstacle and trial.precision != dtype and not trial.seen.retyped:
            trial = self._trials.fitted(case.model_copy(update={"forced": True}))
        if trial.obstacle or trial.precision != dtype:
            reason = trial.obstacle or f"It casts to {trial.precision} by itself"
            self._lacking.setdefault((_name(first), dtype), reason)
            return []
        self._record(trial)
        return [trial]

    def _vary(self, cases: list[Case], number: int, variations: int) -> None:
        known = len(self._ops)
        for case in cases:
            if not self._record(self._trials.fitted(case.model_copy(update={"changes": (*case.changes, number)}))):
                break
        jobs, more = self._files[file_of(cases[0].test)].jobs, partial(self._vary, cases, number + 1, variations)
        if number + 1 < variations and len(self._ops) > known:
            jobs.insert(1, more)  # The parameter selects the op.
        elif number + 1 < variations and not self._options.quick:
            jobs.append(more)

    def _fuzz(self, first: Trial) -> None:
        """The test declares no domain for its inputs, so a miss here is only a warning."""
        op, skipped = self._op(first), self._config.settings.fuzz.skip
        if op.fuzzed or op.blames:
            return
        for recipe in (each for axis, recipes in _FUZZED.items() if axis not in skipped for each in recipes):
            trial = self._trials.run(first.request.case, recipe, first.request.effort)
            if trial.wrong and (trial.wrong.miss.isolated or not trial.wrong.has_oracle):
                trial = Trial(trial.request, trial.seen, "The reference is not accurate there, or has a tie")
            op.fuzzed.append(trial)
            if trial.wrong:
                op.blames.append(Blame(trial, Severity.WARNING, "On the test's own values it is right."))
                return

    def _op(self, trial: Trial) -> Op:
        name = f"{_name(trial)}, {trial.precision}"
        return self._ops.setdefault(name, Op(name, self._paths, self._card))

    def _record(self, trial: Trial) -> bool:
        """Whether anything was compared."""
        if trial.obstacle:
            return False
        op = self._op(trial)
        self._compared.add(trial.request.case.test)
        if trial.wrong is None or op.failed:
            op.trials.append(trial)
            return True
        op.blames.append(Blame(trial, None, "The two sides differ, and the time ran out before that was settled"))
        op.blames[-1] = blame = settle(self._trials, trial)
        if blame.severity:
            op.trials.append(blame.trial)
            op.blames[-1] = replace(blame, departure=self._trials.departure(blame.trial))
        return True

    def runs(self) -> list[ComparisonRun]:
        return [self._ops[name].observed(self._context.device.name) for name in sorted(self._ops)]

    def gaps(self) -> list[NotChecked]:
        gaps = []
        checked = {file_of(test) for test in self._compared}
        if waiting := [test for test in self._tests if test not in self._compared and test not in self._obstacles]:
            files = dict.fromkeys(sorted(map(file_of, waiting), key=lambda path: path in checked))
            reason = f"They were not reached: {_some(map(subject_of, files))}. Raise --budget, or choose with --only."
            gaps.append(NotChecked(check=f"{len(waiting):,} of the library's tests", reason=reason, required=True))
        elif self._ran_out:
            reason = "Each test has run, but not with all. Raise --budget, or choose with --only."
            gaps.append(NotChecked(check="more parameters of the library's tests", reason=reason))
        for path in (path for path in self._files if path not in checked):
            if tried := [each for test, each in self._obstacles.items() if file_of(test) == path]:
                # One that came as far as a kernel, or broke, says most.
                telling = [each for each in tried if each.seen.outcome == "failed" or each.seen.op] or tried
                reason = Counter(each.obstacle for each in telling).most_common(1)[0][0]
                gaps.append(NotChecked(check=f"the tests in {path}", reason=f"{reason}."))
        for (name, dtype), reason in self._lacking.items():
            if f"{name}, {dtype}" not in self._ops:
                gaps.append(NotChecked(check=f"{name}, {dtype}", reason=f"{reason}."))
        ran = {place.path for op in self._ops.values() for trial in op.trials for place in trial.seen.kernels}
        idle = [path for path in triton_files(self._root, self._skip) if path not in ran and not is_test_code(path)]
        if idle and self._tests and not self._options.only:
            reason = f"No test that was checked launches those of {_some(idle)}."
            gaps.append(NotChecked(check="Triton kernels that did not run", reason=reason))
        return gaps


def _name(trial: Trial) -> str:
    return f"{subject_of(trial.request.case.test)}: {trial.seen.op[:100]}"


def _some(names: Iterable[str]) -> str:
    listed = list(names)
    return ", ".join(listed[:_MOST_NAMED]) + f" and {len(listed) - _MOST_NAMED:,} more" * (len(listed) > _MOST_NAMED)
