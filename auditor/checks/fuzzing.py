"""Fuzzes the inputs' values, their layouts and the model's parameters."""

from collections.abc import Iterator

from kaudit.auditor.checks.fuzzer import Fuzzer, fuzzing
from kaudit.auditor.checks.observations import Confirmed, Skipped
from kaudit.auditor.fuzz import search
from kaudit.auditor.ipc.recipe import Recipe
from kaudit.auditor.model import Assurance
from kaudit.auditor.numerics.regions import Regions
from kaudit.rules.incorrect.ignored_parameter import IgnoredParameter

_EXAMPLES, _QUICK_EXAMPLES = 12, 3
_SHRINK_SECONDS = 10.0
_SLOW_CALL_SECONDS = 0.5
_STILL_SHARE = 0.02
"""So many elements of a ReLU's output stay zero through all cases by chance."""


@fuzzing
def fuzz_ordinary_values(fuzzer: Fuzzer) -> None:
    run, reference = fuzzer.run, fuzzer.reference
    if reference.kind == "stateful":
        run.close()  # The timed worker is in step with the baseline's, not with the reference's.
    regions = Regions(reference.expected, reference.margin)
    fuzzer.first_run_length, fuzzer.on_valid_answer = run.probe_calls, regions.note
    examples = _QUICK_EXAMPLES if run.timer.plan.costly or run.session.context.options.quick else _EXAMPLES

    def fails(recipe: Recipe) -> bool:
        return fuzzer.is_clear(fuzzer.trial(recipe), recipe)

    corners = search.corners(fuzzer.kept.seed, fuzzer.skip, len(reference.declared.float_positions()))
    found = search.search(fails, corners, fuzzer.seed, fuzzer.skip, examples, _SHRINK_SECONDS)
    found = found or next(filter(fails, search.like_the_declared(fuzzer.kept.seed, fuzzer.skip)), None)
    if found := found or next(filter(fails, _moving_still_regions(fuzzer, regions)), None):
        fuzzer.report_error(found)
    else:
        fuzzer.report_edges([recipe for recipe, trial in fuzzer.trials.items() if trial.outcome == "failed"][:1])
    for axis, field in (("sign", "distribution"), ("scale", "scale"), ("offset", "offset")):
        tried = [trial for recipe, trial in fuzzer.trials.items() if getattr(recipe, field) != getattr(Recipe(), field)]
        if tried and all(trial.outcome == "skipped" for trial in tried):
            fuzzer.seen.append(Skipped(f"fuzzing: {axis}", f"No case counted: {tried[0].detail}."))
    if fuzzer.skip:
        fuzzer.seen.append(Skipped(f"fuzzing: {', '.join(fuzzer.skip)}", "The configuration turns it off."))


def _moving_still_regions(fuzzer: Fuzzer, regions: Regions) -> Iterator[Recipe]:
    """Recipes that move a part of the output which all others left constant, such as a product that underflows."""
    reference = fuzzer.reference
    if reference.kind != "deterministic":
        detail = f"The reference is {reference.kind}, so no constant part was looked for."
        fuzzer.seen.append(Assurance(subject="output regions", outcome="not applicable", detail=detail))
        return
    for recipe in search.clustered(fuzzer.seed, fuzzer.skip):
        if (share := regions.still_share()) > _STILL_SHARE:
            answer = reference.valid_answer(reference.source.one(recipe))
            if answer and regions.still_share(answer) < share - _STILL_SHARE / 2:
                yield recipe
    if (share := regions.still_share()) > _STILL_SHARE:
        detail = f"{share:.0%} of an output was the same on every valid input that was tried."
        fuzzer.seen.append(Assurance(subject="output regions", outcome="not shown", detail=detail))
    else:
        fuzzer.seen.append(Assurance(subject="output regions", outcome="shown", detail="Some input moved each part."))


@fuzzing
def fuzz_parameters(fuzzer: Fuzzer) -> None:
    if not any(each.role in ("parameter", "statistic") for each in fuzzer.reference.arm.held):
        fuzzer.seen.append(Assurance(subject="parameters", outcome="not applicable", detail="The reference has none."))
        return
    if "parameters" in fuzzer.skip:
        fuzzer.seen.append(
            Assurance(subject="parameters", outcome="not shown", detail="The configuration turns it off.")
        )
        return
    trial = fuzzer.trial(recipe := Recipe(parameters=True, seed=fuzzer.seed))
    if fuzzer.is_clear(trial, recipe):
        fuzzer.save(recipe)
        message = f"With new values in the model's parameters the output is wrong: {trial.detail}."
        fuzzer.seen.append(Confirmed(IgnoredParameter, message, ["With their initial values it is right."]))
    elif trial.outcome == "passed" and not any(isinstance(each, Skipped) for each in fuzzer.seen):
        fuzzer.seen.append(
            Assurance(subject="parameters", outcome="shown", detail="It is right with new values in all.")
        )
    else:
        detail = f"With new values: {trial.detail or 'not all could be paired'}."
        fuzzer.seen.append(Assurance(subject="parameters", outcome="not shown", detail=detail))


@fuzzing
def fuzz_extremes(fuzzer: Fuzzer) -> None:
    run, source, check = fuzzer.run, fuzzer.reference.source, "fuzzing: extreme values and layouts"
    context = run.session.context
    if fuzzer.reference.kind == "stateful":
        fuzzer.seen.append(Skipped(check, "They would spoil a stateful reference's state."))
    elif context.options.quick and not context.modelled_gpu and run.timer.seconds_a_call()[0] > _SLOW_CALL_SECONDS:
        fuzzer.seen.append(Skipped(check, "A call is slow. Leave out --quick."))
    else:
        if not source.sizes and "sizes" not in fuzzer.skip:
            fuzzer.seen.append(Skipped("fuzzing: sizes", "The input generator takes no sizes. List some in `shapes`."))
        recipes = search.extremes(fuzzer.kept.seed, fuzzer.skip, source.sizes, source.built_with)
        fuzzer.report_edges([recipe for recipe in recipes if fuzzer.trial(recipe).outcome == "failed"])
