"""Runs recipes through both arms. The reference decides what is a valid input."""

from collections import Counter
from dataclasses import dataclass
from typing import Literal

from kaudit.auditor.fuzz import search
from kaudit.auditor.fuzz.recipe import Recipe
from kaudit.auditor.harness.arm import Arm, Protocol
from kaudit.auditor.harness.failures import Outcome, WorkerFailure
from kaudit.auditor.harness.process import CANDIDATE
from kaudit.auditor.model import CounterExample, FuzzCase, Severity
from kaudit.auditor.numerics.distance import as_real, root_mean_square
from kaudit.auditor.stages.conduct import check_inputs_kept
from kaudit.auditor.stages.diagnosis import report_wrong
from kaudit.auditor.stages.ledger import Ledger
from kaudit.auditor.stages.truth import Truth, Wrong

_CLEARLY_WRONG = 3
"""In margins."""
_VISIBLE = 4
"""In margins at the scale of the declared outputs, or at 1 if they are larger."""
_EXAMPLES, _QUICK_EXAMPLES = 12, 3
_SHRINK_SECONDS = 10.0
_MOST_EDGE_EXAMPLES = 3
_DOMAIN_DRAWS = 6


@dataclass(frozen=True)
class Trial:
    outcome: Literal["passed", "failed", "skipped"]
    detail: str = ""
    wrong: Wrong | None = None
    crash: WorkerFailure | None = None


_INVALID = Trial("skipped", "the reference is not finite or not accurate there")


class Fuzzer:
    def __init__(self, truth: Truth, ledger: Ledger, candidate: Arm | None = None, calls: int = 1) -> None:
        """The first recipe is tried as a run of `calls`, since a kernel may tell a run from a lone call."""
        self._truth = truth
        self._ledger = ledger
        self._candidate = candidate
        self._calls = calls
        self._skip = truth.task.settings.fuzz.skip
        self._seed = truth.session.seeds.fresh()
        self._trials: dict[Recipe, Trial] = {}
        self._run_lengths: dict[Recipe, int] = {}

    def ordinary_values(self, *, briefly: bool) -> None:
        truth, ledger = self._truth, self._ledger
        examples = _QUICK_EXAMPLES if briefly else _EXAMPLES
        inputs = len(truth.declared.float_positions())
        found = search.search(self._fails_clearly, self._seed, self._skip, inputs, examples, _SHRINK_SECONDS)
        if found is not None:
            self._report_error(found)
        elif not ledger.failed:
            self._report_edges([recipe for recipe, trial in self._trials.items() if trial.outcome == "failed"][:1])
        for axis, field in (("sign", "distribution"), ("scale", "scale"), ("offset", "offset")):
            usual = getattr(Recipe(), field)
            tried = [trial for recipe, trial in self._trials.items() if getattr(recipe, field) != usual]
            if tried and all(trial.outcome == "skipped" for trial in tried):
                ledger.skip(f"fuzzing: {axis}", f"Every case was invalid: {tried[0].detail}.")
        if self._skip:
            ledger.skip(f"fuzzing: {', '.join(self._skip)}", "The configuration turns it off.")

    def parameters(self) -> None:
        if "parameters" not in self._skip and self._truth.reference.parameters:
            recipe = Recipe(parameters=True, seed=self._seed)
            if self._fails_clearly(recipe):
                trial = self._trials[recipe]
                self._save(recipe, trial)
                message = f"With new values in the model's parameters the output is wrong: {trial.detail}."
                self._ledger.confirm("ignored-parameter", message, "With their initial values it is right.")

    def extremes(self) -> None:
        truth = self._truth
        if truth.kind == "stateful":
            self._ledger.skip("fuzzing: extreme values and layouts", "They would spoil a stateful reference's state.")
            return
        if not truth.source.sizes and "sizes" not in self._skip:
            self._ledger.skip("fuzzing: sizes", "The input generator takes no sizes. List some in `shapes`.")
        recipes = search.extremes(self._seed, self._skip, truth.source.sizes)
        self._report_edges([recipe for recipe in recipes if self._recorded(recipe).outcome == "failed"])

    def replay(self, recipe: Recipe) -> Trial:
        return self._recorded(recipe)

    def _fails_clearly(self, recipe: Recipe) -> bool:
        """An approximation, such as a tanh GELU, is off by a few margins, or only where the output is next to zero."""
        trial = self._recorded(recipe)
        if trial.wrong is None:
            return trial.crash is not None
        margin = self._truth.margin
        usual = min(
            margin.relative(as_real(each).dtype) * min(root_mean_square(each), 1) for each in self._truth.expected
        )
        visible = _VISIBLE * usual * min(recipe.scale + abs(recipe.offset), 1)
        return trial.wrong.miss.excess >= _CLEARLY_WRONG and trial.wrong.miss.error >= visible

    def _recorded(self, recipe: Recipe) -> Trial:
        self._run_lengths[recipe] = 1 if self._trials else self._calls
        trial = self._trial(recipe)
        # Without its tensors, so that memory does not grow with the number of cases.
        self._trials[recipe] = Trial(trial.outcome, trial.detail)
        self._ledger.cases.append(
            FuzzCase(
                shape=self._truth.label,
                description=recipe.description,
                ordinary=recipe.ordinary,
                outcome=trial.outcome,
                detail=trial.detail,
            )
        )
        return trial

    def _trial(self, recipe: Recipe) -> Trial:
        if recipe.parameters:
            return self._with_new_parameters(recipe)
        truth = self._truth
        try:
            batch = truth.source.draw(recipe, self._run_lengths[recipe])
            protocol = Protocol(copy_outputs=len(batch) > 1)
            candidate = self._live_candidate()
            expected = truth.reference.run(batch, protocol).outputs
            may_skip = len(batch) == 1 and not recipe.special and truth.kind != "stateful"
            if may_skip and not truth.is_finite(expected.of_call()):
                return _INVALID
            run = candidate.run(batch, protocol)
            wrong = truth.judge(batch, run, expected, declared=False)
        except WorkerFailure as failure:
            return self._after_failure(failure, recipe)
        if recipe.ordinary:
            check_inputs_kept(truth, self._ledger, run)
        if wrong is None:
            return Trial("passed") if recipe.special or truth.is_finite(expected.of_call()) else _INVALID
        if not recipe.special and not truth.holds(wrong.inputs, expected.of_call(wrong.call)):
            return _INVALID
        if not truth.is_finite(run.outputs.of_call(wrong.call)) and self._leaves_the_domain(recipe):
            return _INVALID
        if recipe.changes_layout:
            candidate.close()
        return Trial("failed", wrong.miss.detail, wrong)

    def _after_failure(self, failure: WorkerFailure, recipe: Recipe) -> Trial:
        if self._candidate and self._truth.kind == "stateful":
            self._candidate.close()  # The two arms are out of step.
        detail = f"the {failure.role} {failure.message}"
        if failure.role != CANDIDATE:
            return Trial("skipped", detail)
        if failure.outcome in (Outcome.LACKING, Outcome.OUT_OF_MEMORY):
            if recipe.ordinary:  # Or a kernel could decline each case that it would get wrong.
                self._ledger.skip("fuzzing: ordinary values", f"The candidate {failure.message}.", required=True)
            return Trial("skipped", detail)
        if recipe.ordinary and self._truth.kind != "stateful":
            inputs = self._truth.source.one(recipe)
            if not self._truth.holds(inputs, self._truth.answer(inputs)) or self._leaves_the_domain(recipe):
                return _INVALID
        return Trial("failed", detail, crash=failure)

    def _leaves_the_domain(self, recipe: Recipe) -> bool:
        """On a few elements the reference can be finite by luck, as a log is of values of either sign."""
        truth = self._truth
        if recipe.special or not recipe.changes_values or truth.kind == "stateful":
            return False
        others = (recipe.model_copy(update={"seed": recipe.seed + number}) for number in range(1, _DOMAIN_DRAWS + 1))
        return any(truth.valid_answer(truth.source.one(each)) is None for each in others)

    def _with_new_parameters(self, recipe: Recipe) -> Trial:
        truth = self._truth
        ours, theirs = self._live_candidate().parameters, truth.reference.parameters
        our_counts, their_counts = (Counter(each.fingerprint for each in side) for side in (ours, theirs))
        packed = {each.fingerprint for each in (*ours, *theirs) if each.read_early}
        varied = {mark for mark, count in their_counts.items() if our_counts[mark] == count and mark not in packed}
        if fixed := [each.name for each in theirs if each.fingerprint not in varied]:
            names = ", ".join(fixed[:5]) + (f" and {len(fixed) - 5} more" if len(fixed) > 5 else "")
            reason = "The candidate has no matching parameter, or its constructor reads it and may have packed it."
            self._ledger.skip(f"fuzzing: new values for {names}", reason)
        if not varied:
            return Trial("skipped", "no parameter could be paired")
        with truth.with_parameters(varied) as changed:
            other = Fuzzer(changed, Ledger(truth.task, not_checked=self._ledger.not_checked))
            try:
                return other.replay(recipe.model_copy(update={"parameters": False}))
            finally:
                other.close()

    def _live_candidate(self) -> Arm:
        if self._candidate is None or not self._candidate.worker.alive:
            self._candidate = self._truth.start_candidate()
        return self._candidate

    def close(self) -> None:
        if self._candidate:
            self._candidate.close()

    def _report_error(self, recipe: Recipe) -> None:
        first = self._trials[recipe]
        self._save(recipe, first)
        again = self._trial(recipe)
        if again.wrong:
            report_wrong(self._truth, self._ledger, self._live_candidate(), again.wrong, recipe)
        elif again.crash:
            place = again.crash.path, again.crash.line
            self._ledger.confirm("candidate-crash", f"On {recipe.description}, {again.detail}.", place=place)
        else:
            message = f"The output is wrong on {recipe.description}: {first.detail}."
            self._ledger.confirm("wrong-output", message, "A second try on the same inputs was right.")

    def _report_edges(self, failed: list[Recipe]) -> None:
        for recipe in failed:
            detail = self._trials[recipe].detail
            self._ledger.confirm("edge-case-failure", f"On {recipe.description}: {detail}.", severity=Severity.WARNING)
        for recipe in failed[:_MOST_EDGE_EXAMPLES]:
            self._save(recipe, self._trials[recipe])

    def _save(self, recipe: Recipe, trial: Trial) -> None:
        self._ledger.counter_examples.append(
            CounterExample(
                description=recipe.description,
                detail=trial.detail,
                recipe=recipe.model_dump(mode="json"),
                shape=self._truth.shape,
                model_seed=self._truth.session.model_seed,
            )
        )
