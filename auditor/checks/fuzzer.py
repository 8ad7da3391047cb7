"""Runs a recipe through both arms. The reference decides what is a valid input."""

from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial, wraps
from typing import Literal

from kaudit.auditor.checks.argument_edits import with_argument_varied
from kaudit.auditor.checks.diagnosis import explain_wrong
from kaudit.auditor.checks.inputs_kept import changed_inputs
from kaudit.auditor.checks.kept_cases import KeptCases
from kaudit.auditor.checks.observations import Confirmed, Observation, Observations, Place, Skipped, in_spite_of_errors
from kaudit.auditor.checks.parameters import pair_parameters
from kaudit.auditor.checks.shape_run import ShapeRun
from kaudit.auditor.checks.watching import PATIENCE_SECONDS, Watcher, own_line
from kaudit.auditor.ipc.failures import CannotCheck, Outcome, WorkerFailure, without_frames
from kaudit.auditor.ipc.recipe import Recipe
from kaudit.auditor.judge.arm import Arm, RunOptions
from kaudit.auditor.judge.batch import Batch, Outputs
from kaudit.auditor.judge.reference import Reference, Tensors, Wrong
from kaudit.auditor.model import CounterExample, FuzzCase, Severity
from kaudit.auditor.numerics.distance import as_real, root_mean_square
from kaudit.auditor.sandbox.process import CANDIDATE
from kaudit.rules.incorrect.candidate_crash import CandidateCrash
from kaudit.rules.incorrect.edge_case_failure import EdgeCaseFailure
from kaudit.rules.incorrect.wrong_output import WrongOutput

_CLEARLY_WRONG = 3
"""In margins."""
_VISIBLE = 4
"""In margins at the scale of the declared outputs, or at 1 if they are larger."""
_MOST_EDGE_EXAMPLES = 3
_DOMAIN_DRAWS = 6
_MOST_WATCHED = 8


@dataclass(frozen=True)
class Trial:
    outcome: Literal["passed", "failed", "skipped"]
    detail: str = ""
    wrong: Wrong | None = None
    crash: WorkerFailure | None = None
    is_ignored: bool = False
    """The output is still the one for the declared argument or parameters."""


_INVALID = Trial("skipped", "the reference is not finite or not accurate there")
_UNCHANGED = Trial("skipped", "it changes nothing in these inputs")
_WITHOUT_EFFECT = Trial("skipped", "it has no effect on the reference")


def fuzzing(work: Callable[["Fuzzer"], None]) -> Callable[[ShapeRun], Observations]:
    """Makes a check of a function that adds to `Fuzzer.seen`, since a callback of Hypothesis cannot yield."""

    @wraps(work)
    def check(run: ShapeRun) -> Observations:
        fuzzer = Fuzzer(run)
        return in_spite_of_errors(partial(work, fuzzer), fuzzer.seen)

    return check


class Fuzzer:
    def __init__(self, run: ShapeRun) -> None:
        self.run, self.reference, self.skip = run, run.reference, run.settings.fuzz.skip
        self.seed = run.session.seeds.fresh()
        self.kept = run.reference.once(KeptCases)
        self.seen: list[Observation] = []
        self.trials: dict[Recipe, Trial] = {}
        """Without their tensors, so that memory does not grow with the number of cases."""
        self.first_run_length = 1
        """A kernel may tell a run from a lone call."""
        self.on_valid_answer: Callable[[Tensors], None] = lambda _: None
        self._run_lengths: dict[Recipe, int] = {}

    def trial(self, recipe: Recipe) -> Trial:
        self._run_lengths[recipe] = 1 if self.trials else self.first_run_length
        trial = self._trial(recipe)
        self.trials[recipe] = Trial(trial.outcome, trial.detail)
        self.run.passed += [recipe] * (trial.outcome == "passed")
        label, said = self.reference.label, recipe.description
        self.seen.append(
            FuzzCase(
                shape=label, description=said, ordinary=recipe.ordinary, outcome=trial.outcome, detail=trial.detail
            )
        )
        return trial

    def is_clear(self, trial: Trial, recipe: Recipe) -> bool:
        """An approximation, such as a tanh GELU, is off by a few margins, or only where the output is next to zero."""
        if trial.wrong is None:
            return trial.crash is not None
        margin = self.reference.margin
        usual = min(
            margin.relative(as_real(each).dtype) * min(root_mean_square(each), 1) for each in self.reference.expected
        )
        visible = _VISIBLE * usual * min(recipe.scale + abs(recipe.offset), 1)
        return trial.wrong.miss.excess >= _CLEARLY_WRONG and trial.wrong.miss.error >= visible

    def inputs(self, recipe: Recipe) -> Batch:
        batch = self.reference.source.draw(recipe, self._run_lengths.get(recipe, 1))
        return with_argument_varied(batch, *recipe.argument, recipe.seed) if recipe.argument else batch

    def _trial(self, recipe: Recipe) -> Trial:
        if recipe.parameters:
            return self._with_new_parameters(recipe)
        if not self.can_rebuild(recipe):
            return self._compared(recipe)
        is_built_with = any(name in self.reference.source.built_with for name, _ in recipe.sizes)
        trial = None if is_built_with else self._compared(recipe)
        if trial and trial.outcome != "failed":
            return trial
        # A constructor, or a module's own variable, may hold the size.
        with self.reference.rebuilt(sizes=dict(recipe.sizes)) as resized:
            return self._under(resized, recipe)

    def can_rebuild(self, recipe: Recipe) -> bool:
        shape, is_backward = self.reference.shape, self.run.session.context.options.backward
        is_positional = any(map(str.isdigit, shape))
        return (
            bool(recipe.sizes)
            and not is_backward
            and all(name in shape or not is_positional for name, _ in recipe.sizes)
        )

    def _under(self, changed: Reference, recipe: Recipe, before: Tensors | None = None) -> Trial:
        with closing(ShapeRun(changed)) as run:
            other = Fuzzer(run)
            try:
                return other._compared(recipe, before)
            finally:
                self.seen += (each for each in other.seen if isinstance(each, Skipped))

    def _compared(self, recipe: Recipe, before: Tensors | None = None) -> Trial:
        """`before` is the reference's output without the change that this trial makes."""
        reference = self.reference
        try:
            if recipe.argument:
                before = reference.answer(reference.source.one(recipe))
            if (case := self._case(recipe)) is None:
                return _UNCHANGED
            (batch, expected), candidate = case, self.candidate()
            is_finite = reference.is_finite(expected.of_call())
            if len(batch) == 1 and not (is_finite or recipe.special or reference.kind == "stateful"):
                return _INVALID
            if before and not reference.margin.default().check(expected.of_call(), before):
                return _WITHOUT_EFFECT
            if is_finite:
                self.on_valid_answer(expected.of_call())
            run = candidate.run(batch, RunOptions(copy_outputs=len(batch) > 1))
            wrong = reference.judge(batch, run, expected, declared=False)
        except WorkerFailure as failure:
            return self._after_failure(failure, recipe)
        if recipe.ordinary:
            self.seen += changed_inputs(reference, run.changed_inputs)
        if wrong is None:
            return Trial("passed") if recipe.special or is_finite else _INVALID
        if not recipe.special and not reference.holds(wrong.inputs, expected.of_call(wrong.call)):
            return _INVALID
        got = run.outputs.of_call(wrong.call)
        if not reference.is_finite(got) and self._leaves_the_domain(recipe):
            return _INVALID
        if recipe.changes_layout or recipe.argument:
            candidate.close()
        is_ignored = before is not None and not reference.margin.default().check(got, before)
        return Trial("failed", wrong.miss.detail, wrong, is_ignored=is_ignored)

    def _case(self, recipe: Recipe) -> tuple[Batch, Outputs] | None:
        """The inputs and the reference's outputs. None if the recipe changes nothing in this task's inputs."""
        reference = self.reference
        if (key := (recipe, self._run_lengths.get(recipe, 1))) in self.kept.cases:
            return self.kept.cases[key]
        batch = self.inputs(recipe)
        is_varied = recipe.changes_values and reference.source.was_varied
        has_other_layout = recipe.changes_layout and batch.layout != reference.declared.layout
        if (recipe.changes_values or recipe.changes_layout) and not (is_varied or has_other_layout):
            return None
        self.candidate()  # A new one starts a stateful reference afresh, so it comes first.
        expected = reference.arm.run(batch, RunOptions(copy_outputs=len(batch) > 1)).outputs
        self.kept.offer(key, batch, expected)
        return batch, expected

    def _after_failure(self, failure: WorkerFailure, recipe: Recipe) -> Trial:
        if self.run.worker and self.reference.kind == "stateful":
            self.run.worker.close()  # The two arms are out of step.
        detail = f"the {failure.role} {failure.message}"
        if failure.role != CANDIDATE:
            return Trial("skipped", detail)
        if failure.outcome.blames_the_machine or failure.outcome is Outcome.OUT_OF_MEMORY:
            if recipe.ordinary:  # Or a kernel could decline each case that it would get wrong.
                self.seen.append(
                    Skipped("fuzzing: ordinary values", f"The candidate {failure.message}.", required=True)
                )
            return Trial("skipped", detail)
        # The candidate is built first, so it may be the first to refuse a size that the reference refuses too.
        if recipe.sizes and self.reference.valid_answer(self.inputs(recipe).single()) is None:
            return _INVALID
        if recipe.ordinary and self.reference.kind != "stateful":
            inputs = self.inputs(recipe).single()
            if not self.reference.holds(inputs, self.reference.answer(inputs)) or self._leaves_the_domain(recipe):
                return _INVALID
        return Trial("failed", detail, crash=without_frames(failure))

    def _leaves_the_domain(self, recipe: Recipe) -> bool:
        """On a few elements the reference can be finite by luck, as a log is of values of either sign."""
        reference = self.reference
        if recipe.special or not recipe.changes_values or reference.kind == "stateful":
            return False
        others = (recipe.model_copy(update={"seed": recipe.seed + number}) for number in range(1, _DOMAIN_DRAWS + 1))
        return any(reference.valid_answer(reference.source.one(each)) is None for each in others)

    def _with_new_parameters(self, recipe: Recipe) -> Trial:
        reference, plain = self.reference, recipe.model_copy(update={"parameters": False})
        pairing = pair_parameters(reference, self.candidate())
        if pairing.unpaired:
            reason = "The candidate has no parameter with the same values, but has others that may stand for them."
            self.seen.append(Skipped(f"fuzzing: new values for {_listed(pairing.unpaired)}", reason))
        before = reference.answer(reference.source.one(plain)) if reference.kind == "deterministic" else None
        trial = Trial("skipped", "no parameter could be paired")
        if pairing.varied:
            with reference.rebuilt(varied=pairing.varied) as changed:
                trial = self._under(changed, plain, before)
            if trial.wrong and pairing.dropped:
                trial = replace(trial, detail=f"{trial.detail}; it has nothing like {_listed(pairing.dropped)}")
        if pairing.doubled and trial.outcome != "failed":
            with reference.rebuilt(varied=pairing.doubled) as changed:
                second = self._under(changed, plain, before)
            trial = second if second.is_ignored or second.outcome == "passed" else trial
        return trial

    def candidate(self) -> Arm:
        if self.run.worker is None or not self.run.worker.worker.alive:
            self.run.worker = self.reference.start_candidate()
        return self.run.worker

    def report_error(self, recipe: Recipe, place: Place = (None, None)) -> None:
        first = self.trials[recipe]
        self.save(recipe)
        again = self._trial(recipe)
        if again.wrong and recipe.sizes:  # The probes that name a cause work at the declared size.
            message = f"The output is wrong on {recipe.description}: {again.detail}."
            self.seen.append(Confirmed(WrongOutput, message, ["That size takes a path of its own."], place=place))
        elif again.wrong:
            explained = list(explain_wrong(self.reference, self.candidate(), again.wrong, recipe))
            place = place if place[0] else self._guilty_line(again.wrong)
            for each in explained:
                self.seen.append(
                    replace(each, place=place) if isinstance(each, Confirmed) and not each.place[0] else each
                )
        elif again.crash:
            place = again.crash.path, again.crash.line
            self.seen.append(Confirmed(CandidateCrash, f"On {recipe.description}, {again.detail}.", place=place))
        else:
            message = f"The output is wrong on {recipe.description}: {first.detail}."
            self.seen.append(Confirmed(WrongOutput, message, ["A second try on the same inputs was right."]))

    def _guilty_line(self, wrong: Wrong) -> Place:
        run = self.run
        if run.outline is None or run.outline.is_straight:
            return None, None
        with (
            suppress(WorkerFailure, CannotCheck),
            run.session.budget.impatient(PATIENCE_SECONDS),
            closing(Watcher(run.session, self.reference.shape)) as watcher,
        ):
            watcher.path(self.reference.declared)  # A first call may do more.
            right = [watcher.path(self.inputs(each)) for each in (Recipe(), *run.passed[:_MOST_WATCHED])]
            return own_line(watcher.path(wrong.inputs), right)
        return None, None

    def report_edges(self, failed: list[Recipe]) -> None:
        for recipe in failed[:_MOST_EDGE_EXAMPLES]:
            self.save(recipe)
        for recipe in failed:
            detail = self.trials[recipe].detail
            self.seen.append(
                Confirmed(EdgeCaseFailure, f"On {recipe.description}: {detail}.", severity=Severity.WARNING)
            )

    def save(self, recipe: Recipe) -> None:
        self.seen.append(
            CounterExample(
                description=recipe.description,
                detail=self.trials[recipe].detail,
                recipe=recipe.model_dump(mode="json"),
                shape=self.reference.shape,
                model_seed=self.reference.session.model_seed,
            )
        )


def _listed(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
