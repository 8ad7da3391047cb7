"""Every argument that matters to the reference must matter to the kernel, also one that the generator never varies."""

from collections.abc import Iterator

from kaudit.auditor.checks.argument_edits import Option, options_for_scalar, options_for_tensor, scalars_in, stored_part
from kaudit.auditor.checks.fuzzer import Fuzzer, fuzzing
from kaudit.auditor.checks.observations import Confirmed
from kaudit.auditor.ipc.recipe import Recipe
from kaudit.auditor.ipc.recovery_plans import RECOVERY_MODULE
from kaudit.auditor.judge.reference import Reference
from kaudit.auditor.model import Assurance, Severity
from kaudit.auditor.numerics.distance import same_bits
from kaudit.rules.incorrect.ignored_argument import IgnoredArgument

_MOST_ARGUMENTS = 12
_UNREACHED = [Option("negated", True), Option("much larger", False)]
"""For fresh values that no recipe reaches, such as those from Python's `random`."""


@fuzzing
def check_arguments(fuzzer: Fuzzer) -> None:
    reference = fuzzer.reference
    if "arguments" in fuzzer.skip:
        fuzzer.seen.append(
            Assurance(subject="arguments", outcome="not shown", detail="The configuration turns it off.")
        )
        return
    found = reference.once(_variable_arguments)
    if found and reference.kind != "deterministic":
        detail = f"The reference is {reference.kind}, so {', '.join(name for name, _ in found)} kept their values."
        fuzzer.seen.append(Assurance(subject="arguments", outcome="not shown", detail=detail))
        return
    tried = {name: _try(fuzzer, name, options) for name, options in found[:_MOST_ARGUMENTS]}
    detail = "The generator and the fuzzer vary every argument."
    if tried:
        parts = (("were given other values", True), ("had no effect on the reference at any value tried", False))
        names = {words: [name for name in tried if tried[name] is moved] for words, moved in parts}
        detail = " ".join(f"These {words}: {', '.join(listed)}." for words, listed in names.items() if listed)
    if left := len(found) - len(tried):
        detail += f" {left} more were not tried."
    fuzzer.seen.append(Assurance(subject="arguments", outcome="not shown" if left else "shown", detail=detail))


def _variable_arguments(reference: Reference) -> list[tuple[str, list[Option]]]:
    return [(name, options) for name, options in _unvaried_arguments(reference) if options]


def _unvaried_arguments(reference: Reference) -> Iterator[tuple[str, list[Option]]]:
    declared, layout = reference.declared, reference.declared.layout
    seed = reference.session.seeds.fresh()
    other = reference.source.one(Recipe(seed=seed))
    if other.layout.names != layout.names:
        return
    scaled = None
    for position, (name, tensor, again) in enumerate(
        zip(layout.names, declared.tensors(), other.tensors(), strict=True)
    ):
        if position in (*layout.outputs, *layout.constants) or name in reference.buffers or not tensor.numel():
            continue
        if same_bits([tensor], [again]):
            yield name, options_for_tensor(stored_part(tensor))
        elif position in other.float_positions() and not (again.float() == again.float().round()).all():
            scaled = scaled or reference.source.one(Recipe(seed=seed, scale=3.0, offset=1.0))
            if not reference.source.was_varied or same_bits([again], scaled.tensors()[position : position + 1]):
                yield (
                    name,
                    [
                        each
                        for each in _UNREACHED
                        if ("sign" if each.is_safe else "scale") not in reference.task.settings.fuzz.skip
                    ],
                )
    # A size of the task's shapes is fuzzed as one, and a kernel may be written for just those.
    sizes = {size for size in reference.shape.values() if type(size) is int}
    others = {name: holder[position] for name, holder, position in scalars_in(other.layout.tree)}
    for name, holder, position in scalars_in(layout.tree):
        if others.get(name) == (value := holder[position]) and not (type(value) is int and value in sizes):
            yield name, options_for_scalar(value)


def _try(fuzzer: Fuzzer, name: str, options: list[Option]) -> bool:
    """Whether any new value mattered to the reference."""
    task, has_mattered = fuzzer.reference.task, False
    for option in options:
        recipe = Recipe(seed=fuzzer.seed, argument=(name, option.variation))
        trial = fuzzer.trial(recipe)
        if trial.outcome == "failed":
            # Floats that were a mask at the first try may be one. And a kernel that refuses a value hides nothing.
            is_ignored = trial.is_ignored and not (has_mattered and option.variation in ("fractions", "negated"))
            is_fault = is_ignored or (
                option.is_safe and not has_mattered and fuzzer.is_clear(trial, recipe) and not trial.crash
            )
            # A script only claims that its arms agree on its own inputs.
            if not is_fault or task.reference.module == RECOVERY_MODULE:
                fuzzer.report_edges([recipe])
                return True
            fuzzer.save(recipe)
            evidence = (
                f"Its output is that for the declared {name}."
                if trial.is_ignored
                else "On the declared inputs it is right."
            )
            message = f"The output is wrong on {recipe.description}: {trial.detail}."
            fuzzer.seen.append(Confirmed(IgnoredArgument, message, [evidence], severity=Severity.ERROR))
            return True
        if trial.outcome == "passed" and has_mattered:
            return True
        has_mattered |= trial.outcome == "passed"
    return has_mattered
