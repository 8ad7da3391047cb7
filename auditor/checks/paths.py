"""Follows a kernel's paths: fuzzes the one that was timed, reaches the others by size, and says what never ran.

A worker reports its own path, so a path only chooses more cases and places a finding. Each case is judged unwatched.
"""

from collections.abc import Iterator
from contextlib import closing, suppress

from kaudit.auditor.checks.fuzzer import Fuzzer, fuzzing
from kaudit.auditor.checks.observations import LinesRun, Skipped
from kaudit.auditor.checks.watching import PATIENCE_SECONDS, Watcher, own_line
from kaudit.auditor.fuzz import search
from kaudit.auditor.ipc.failures import CannotCheck, WorkerFailure
from kaudit.auditor.ipc.messages import Covered
from kaudit.auditor.ipc.recipe import Recipe
from kaudit.auditor.model import Assurance, Coverage

_NEAR_CASES, _QUICK_NEAR_CASES = 66, 33
_MOST_SIZES = 8
_LONGEST_CALL_SECONDS, _COPIES_IN_MEMORY, _MOST_BYTES = 2.0, 24, 256 << 20


@fuzzing
def check_paths(fuzzer: Fuzzer) -> None:
    run = fuzzer.run
    if run.outline is None:
        detail = "Inputs like the timed ones were tried, but the kernel's path could not be watched."
        fuzzer.seen.append(Assurance(subject="timed path", outcome="not shown", detail=detail))
    elif run.outline.is_straight and not run.is_native:
        fuzzer.seen += [Coverage(), Assurance(subject="timed path", outcome="shown", detail="The kernel has one path.")]
    else:
        with closing(Watcher(run.session, run.reference.shape)) as watcher:
            try:
                with run.session.budget.impatient(PATIENCE_SECONDS):
                    _Paths(fuzzer, watcher).follow()
            except (WorkerFailure, CannotCheck) as cause:
                said = f"The {cause.role} {cause.message}." if isinstance(cause, WorkerFailure) else str(cause)
                fuzzer.seen += [
                    Skipped("the kernel's lines", said),
                    Assurance(subject="timed path", outcome="not shown", detail=said),
                ]


class _Paths:
    def __init__(self, fuzzer: Fuzzer, watcher: Watcher) -> None:
        self._fuzzer, self._run, self._reference = fuzzer, fuzzer.run, fuzzer.reference
        self._watcher = watcher
        self._lines: dict[str, set[int]] = {}
        self._steps: set[int] = set()
        self._too_large: list[str] = []

    def follow(self) -> None:
        outline, fuzzer = self._run.outline, self._fuzzer
        assert outline is not None
        self._count(self._path(Recipe(seed=fuzzer.seed)))  # With what only a first call does.
        self._count(self._watcher.loading[0])
        timed = self._count(self._path(Recipe(seed=fuzzer.seed + 1)))
        if self._reference.kind != "stateful":
            passed = [recipe for recipe in self._run.passed if not (recipe.changes_layout or recipe.parameters)]
            others = [
                path for path in map(self._path_if_any, passed) if path and self._count(path).steps != timed.steps
            ]
            if others or self._run.is_native:
                self._search_near(timed, others)
            else:
                detail = f"All {len(passed)} cases of other values took the path of the timed calls."
                fuzzer.seen.append(Assurance(subject="timed path", outcome="shown", detail=detail))
            self._cross_thresholds(outline.thresholds(), timed)
        fuzzer.seen.append(LinesRun(frozenset((file, line) for file, lines in self._lines.items() for line in lines)))
        unrun = outline.unrun(self._lines, sees_device_code=bool(self._run.session.context.modelled_gpu))
        fuzzer.seen.append(Coverage(unrun=tuple(unrun), shapes_to_add=tuple(self._too_large) if unrun else ()))

    def _search_near(self, timed: Covered, others: list[Covered]) -> None:
        """Values choose the path, so the usual cases may have tested other code than was timed."""
        fuzzer, on_path = self._fuzzer, 0
        cases = _QUICK_NEAR_CASES if self._run.session.context.options.quick else _NEAR_CASES
        inputs = len(self._reference.declared.float_positions())
        for recipe in search.near_the_declared(fuzzer.seed, fuzzer.skip, inputs, cases):
            trial = fuzzer.trial(recipe)
            if fuzzer.is_clear(trial, recipe):
                fuzzer.report_error(recipe, own_line(timed, others))
                return
            on_path += (
                trial.outcome == "passed"
                and (path := self._path_if_any(recipe)) is not None
                and path.steps == timed.steps
            )
        detail = f"Values choose its path. {on_path} of {cases} further cases took the timed one, and were right."
        if not others:
            detail, on_path = (
                f"No path in native code can be watched. {cases} cases near the declared inputs were tried.",
                0,
            )
        fuzzer.seen.append(Assurance(subject="timed path", outcome="shown" if on_path else "not shown", detail=detail))

    def _cross_thresholds(self, thresholds: list[int], timed: Covered) -> None:
        fuzzer = self._fuzzer
        for recipe in list(self._sizes(thresholds))[:_MOST_SIZES] if "sizes" not in fuzzer.skip else ():
            path = self._path_if_any(recipe)
            if path is None or path.steps <= self._steps:
                continue
            trial = fuzzer.trial(recipe)
            if trial.outcome == "passed":
                self._count(path)
            elif trial.wrong and fuzzer.is_clear(trial, recipe) and self._takes_other_sizes(recipe):
                fuzzer.report_error(recipe, own_line(path, [timed]))
                return
            elif trial.outcome == "failed":
                fuzzer.report_edges([recipe])

    def _takes_other_sizes(self, recipe: Recipe) -> bool:
        """A kernel that is written for one size is wrong at any other, which is only a warning."""
        ((name, size),) = recipe.sizes
        declared = self._reference.source.sizes[name]
        nearby = [each for each in (declared // 2, 2 * declared, declared - 1) if each not in (0, size)]
        return any(
            self._fuzzer.trial(Recipe(seed=recipe.seed, sizes=((name, each),))).outcome == "passed" for each in nearby
        )

    def _sizes(self, thresholds: list[int]) -> Iterator[Recipe]:
        reference, run = self._reference, self._run
        elements = max((tensor.numel() for tensor in reference.declared.tensors()), default=1)
        room = min(run.session.device.free_memory() // _COPIES_IN_MEMORY, _MOST_BYTES)
        growth = room / reference.call_bytes
        growth = min(growth, _LONGEST_CALL_SECONDS / max(run.timer.seconds_a_call()))
        for name, size in search.across(thresholds, reference.source.sizes, elements):
            if size <= max(growth, 1) * reference.source.sizes[name]:
                yield Recipe(seed=self._fuzzer.seed, sizes=((name, size),))
            elif len(self._too_large) < _MOST_SIZES:
                self._too_large.append(f"{name} = {size}")

    def _path(self, recipe: Recipe) -> Covered:
        return self._watcher.path(self._fuzzer.inputs(recipe))

    def _path_if_any(self, recipe: Recipe) -> Covered | None:
        """None for inputs that it rejects. Whether they are valid is for the unwatched trial to say."""
        reference, sizes = self._reference, dict(recipe.sizes)
        with suppress(WorkerFailure):
            if sizes.keys().isdisjoint(reference.source.built_with):
                return self._path(recipe)
            with closing(Watcher(self._run.session, reference.shape | sizes)) as rebuilt:
                return rebuilt.path(self._fuzzer.inputs(recipe)) if self._fuzzer.can_rebuild(recipe) else None
        return None

    def _count(self, path: Covered) -> Covered:
        self._steps |= path.steps
        for file, lines in path.lines.items():
            self._lines.setdefault(file, set()).update(lines)
        return path
