"""Runs recipes through both arms. The reference decides what is a valid input."""

from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Literal

from kaudit.auditor.checks.diagnosis import explain_wrong
from kaudit.auditor.checks.inputs_kept import changed_inputs
from kaudit.auditor.checks.observations import Confirmed, Observation, Observations, Skipped, in_spite_of_errors
from kaudit.auditor.checks.shape_run import ShapeRun
from kaudit.auditor.fuzz import search
from kaudit.auditor.ipc.failures import Outcome, WorkerFailure
from kaudit.auditor.ipc.recipe import Recipe
from kaudit.auditor.judge.arm import Arm, RunOptions
from kaudit.auditor.judge.reference import Wrong
from kaudit.auditor.model import CounterExample, FuzzCase, Severity
from kaudit.auditor.numerics.distance import as_real, root_mean_square
from kaudit.auditor.sandbox.process import CANDIDATE
from kaudit.rules.incorrect.candidate_crash import CandidateCrash
from kaudit.rules.incorrect.edge_case_failure import EdgeCaseFailure
from kaudit.rules.incorrect.ignored_parameter import IgnoredParameter
from kaudit.rules.incorrect.wrong_output import WrongOutput

_CLEARLY_WRONG = 3
"""In margins."""
_VISIBLE = 4
"""In margins at the scale of the declared outputs, or at 1 if they are larger."""
_EXAMPLES, _QUICK_EXAMPLES = 12, 3
_SHRINK_SECONDS = 10.0
_MOST_EDGE_EXAMPLES = 3
_DOMAIN_DRAWS = 6
_SLOW_CALL_SECONDS = 0.5


@dataclass(frozen=True)
class Trial:
    outcome: Literal["passed", "failed", "skipped"]
    detail: str = ""
    wrong: Wrong | None = None
    crash: WorkerFailure | None = None


_INVALID = Trial("skipped", "the reference is not finite or not accurate there")


def fuzz_ordinary_values(run: ShapeRun) -> Observations:
    if run.reference.kind == "stateful":
        run.close()  # The timed worker is in step with the baseline's, not with the reference's.
    fuzzer = Fuzzer(run, run.probe_calls)
    briefly = run.timer.plan.costly or run.session.context.options.quick
    return in_spite_of_errors(partial(fuzzer.ordinary_values, briefly=briefly), fuzzer.seen)


def fuzz_parameters(run: ShapeRun) -> Observations:
    return in_spite_of_errors((fuzzer := Fuzzer(run)).parameters, fuzzer.seen)


def fuzz_extremes(run: ShapeRun) -> Observations:
    context = run.session.context
    if context.options.quick and not context.modelled_gpu and run.timer.seconds_a_call()[0] > _SLOW_CALL_SECONDS:
        return iter([Skipped("fuzzing: extreme values and layouts", "A call is slow. Leave out --quick.")])
    return in_spite_of_errors((fuzzer := Fuzzer(run)).extremes, fuzzer.seen)


class Fuzzer:
    def __init__(self, shape: ShapeRun, calls: int = 1) -> None:
        """The first recipe is tried as a run of `calls`, since a kernel may tell a run from a lone call."""
        self.seen: list[Observation] = []
        self._shape = shape
        reference = self._reference = shape.reference
        self._calls = calls
        self._skip = reference.task.settings.fuzz.skip
        self._seed = reference.session.seeds.fresh()
        self._trials: dict[Recipe, Trial] = {}
        self._run_lengths: dict[Recipe, int] = {}

    def ordinary_values(self, *, briefly: bool) -> None:
        reference = self._reference
        examples = _QUICK_EXAMPLES if briefly else _EXAMPLES
        inputs = len(reference.declared.float_positions())
        found = search.search(self._fails_clearly, self._seed, self._skip, inputs, examples, _SHRINK_SECONDS)
        if found is not None:
            self._report_error(found)
        else:
            self._report_edges([recipe for recipe, trial in self._trials.items() if trial.outcome == "failed"][:1])
        for axis, field in (("sign", "distribution"), ("scale", "scale"), ("offset", "offset")):
            usual = getattr(Recipe(), field)
            tried = [trial for recipe, trial in self._trials.items() if getattr(recipe, field) != usual]
            if tried and all(trial.outcome == "skipped" for trial in tried):
                self.seen.append(Skipped(f"fuzzing: {axis}", f"Every case was invalid: {tried[0].detail}."))
        if self._skip:
            self.seen.append(Skipped(f"fuzzing: {', '.join(self._skip)}", "The configuration turns it off."))

    def parameters(self) -> None:
        if "parameters" not in self._skip and self._reference.arm.parameters:
            recipe = Recipe(parameters=True, seed=self._seed)
            if self._fails_clearly(recipe):
                trial = self._trials[recipe]
                self._save(recipe, trial)
                message = f"With new values in the model's parameters the output is wrong: {trial.detail}."
                self.seen.append(Confirmed(IgnoredParameter, message, ["With their initial values it is right."]))

    def extremes(self) -> None:
        reference = self._reference
        if reference.kind == "stateful":
            self.seen.append(
                Skipped("fuzzing: extreme values and layouts", "They would spoil a stateful reference's state.")
            )
            return
        if not reference.source.sizes and "sizes" not in self._skip:
            self.seen.append(Skipped("fuzzing: sizes", "The input generator takes no sizes. List some in `shapes`."))
        recipes = search.extremes(self._seed, self._skip, reference.source.sizes)
        self._report_edges([recipe for recipe in recipes if self._recorded(recipe).outcome == "failed"])

    def replay(self, recipe: Recipe) -> Trial:
        return self._recorded(recipe)

    def _fails_clearly(self, recipe: Recipe) -> bool:
        """An approximation, such as a tanh GELU, is off by a few margins, or only where the output is next to zero."""
        trial = self._recorded(recipe)
        if trial.wrong is None:
            return trial.crash is not None
        margin = self._reference.margin
        usual = min(
            margin.relative(as_real(each).dtype) * min(root_mean_square(each), 1) for each in self._reference.expected
        )
        visible = _VISIBLE * usual * min(recipe.scale + abs(recipe.offset), 1)
        return trial.wrong.miss.excess >= _CLEARLY_WRONG and trial.wrong.miss.error >= visible

    def _recorded(self, recipe: Recipe) -> Trial:
        self._run_lengths[recipe] = 1 if self._trials else self._calls
        trial = self._trial(recipe)
        # Without its tensors, so that memory does not grow with the number of cases.
        self._trials[recipe] = Trial(trial.outcome, trial.detail)
        self.seen.append(
            FuzzCase(
                shape=self._reference.label,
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
        reference = self._reference
        try:
            batch = reference.source.draw(recipe, self._run_lengths[recipe])
            options = RunOptions(copy_outputs=len(batch) > 1)
            candidate = self._live_candidate()
            expected = reference.arm.run(batch, options).outputs
            may_skip = len(batch) == 1 and not recipe.special and reference.kind != "stateful"
            if may_skip and not reference.is_finite(expected.of_call()):
                return _INVALID
            run = candidate.run(batch, options)
            wrong = reference.judge(batch, run, expected, declared=False)
        except WorkerFailure as failure:
            return self._after_failure(failure, recipe)
        if recipe.ordinary:
            self.seen += changed_inputs(reference, run.changed_inputs)
        if wrong is None:
            return Trial("passed") if recipe.special or reference.is_finite(expected.of_call()) else _INVALID
        if not recipe.special and not reference.holds(wrong.inputs, expected.of_call(wrong.call)):
            return _INVALID
        if not reference.is_finite(run.outputs.of_call(wrong.call)) and self._leaves_the_domain(recipe):
            return _INVALID
        if recipe.changes_layout:
            candidate.close()
        return Trial("failed", wrong.miss.detail, wrong)

    def _after_failure(self, failure: WorkerFailure, recipe: Recipe) -> Trial:
        if self._shape.worker and self._reference.kind == "stateful":
            self._shape.worker.close()  # The two arms are out of step.
        detail = f"the {failure.role} {failure.message}"
        if failure.role != CANDIDATE:
            return Trial("skipped", detail)
        if failure.outcome.blames_the_machine or failure.outcome is Outcome.OUT_OF_MEMORY:
            if recipe.ordinary:  # Or a kernel could decline each case that it would get wrong.
                self.seen.append(
                    Skipped("fuzzing: ordinary values", f"The candidate {failure.message}.", required=True)
                )
            return Trial("skipped", detail)
        if recipe.ordinary and self._reference.kind != "stateful":
            inputs = self._reference.source.one(recipe)
            if not self._reference.holds(inputs, self._reference.answer(inputs)) or self._leaves_the_domain(recipe):
                return _INVALID
        return Trial("failed", detail, crash=failure)

    def _leaves_the_domain(self, recipe: Recipe) -> bool:
        """On a few elements the reference can be finite by luck, as a log is of values of either sign."""
        reference = self._reference
        if recipe.special or not recipe.changes_values or reference.kind == "stateful":
            return False
        others = (recipe.model_copy(update={"seed": recipe.seed + number}) for number in range(1, _DOMAIN_DRAWS + 1))
        return any(reference.valid_answer(reference.source.one(each)) is None for each in others)

    def _with_new_parameters(self, recipe: Recipe) -> Trial:
        reference = self._reference
        ours, theirs = self._live_candidate().parameters, reference.arm.parameters
        our_counts, their_counts = (Counter(each.fingerprint for each in side) for side in (ours, theirs))
        packed = {each.fingerprint for each in (*ours, *theirs) if each.read_early}
        varied = {mark for mark, count in their_counts.items() if our_counts[mark] == count and mark not in packed}
        if fixed := [each.name for each in theirs if each.fingerprint not in varied]:
            names = ", ".join(fixed[:5]) + (f" and {len(fixed) - 5} more" if len(fixed) > 5 else "")
            reason = "The candidate has no matching parameter, or its constructor reads it and may have packed it."
            self.seen.append(Skipped(f"fuzzing: new values for {names}", reason))
        if not varied:
            return Trial("skipped", "no parameter could be paired")
        with reference.with_parameters(varied) as changed:
            other = Fuzzer(shape := ShapeRun(changed))
            try:
                return other.replay(recipe.model_copy(update={"parameters": False}))
            finally:
                shape.close()
                self.seen += (each for each in other.seen if isinstance(each, Skipped))

    def _live_candidate(self) -> Arm:
        if self._shape.worker is None or not self._shape.worker.worker.alive:
            self._shape.worker = self._reference.start_candidate()
        return self._shape.worker

    def _report_error(self, recipe: Recipe) -> None:
        first = self._trials[recipe]
        self._save(recipe, first)
        again = self._trial(recipe)
        if again.wrong:
            self.seen += explain_wrong(self._reference, self._live_candidate(), again.wrong, recipe)
        elif again.crash:
            place = again.crash.path, again.crash.line
            self.seen.append(Confirmed(CandidateCrash, f"On {recipe.description}, {again.detail}.", place=place))
        else:
            message = f"The output is wrong on {recipe.description}: {first.detail}."
            self.seen.append(Confirmed(WrongOutput, message, ["A second try on the same inputs was right."]))

    def _report_edges(self, failed: list[Recipe]) -> None:
        for recipe in failed:
            detail = self._trials[recipe].detail
            self.seen.append(
                Confirmed(EdgeCaseFailure, f"On {recipe.description}: {detail}.", severity=Severity.WARNING)
            )
        for recipe in failed[:_MOST_EDGE_EXAMPLES]:
            self._save(recipe, self._trials[recipe])

    def _save(self, recipe: Recipe, trial: Trial) -> None:
        self.seen.append(
            CounterExample(
                description=recipe.description,
                detail=trial.detail,
                recipe=recipe.model_dump(mode="json"),
                shape=self._reference.shape,
                model_seed=self._reference.session.model_seed,
            )
        )
