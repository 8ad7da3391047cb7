"""One list of all checks: what was done, what did not apply, and what was skipped. Only evidence makes one done."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Literal, NamedTuple, get_args

from kaudit.auditor.model import Comparison, Result, Subject, Verdict
from kaudit.reports import scope, summary
from kaudit.reports.figures import count

State = Literal["skipped", "not shown", "partly done", "not recorded", "done", "not applicable"]
"""`not shown` was tried without an answer. `not recorded` is for a report that is older than the check."""
OPEN_STATES = ("skipped", "not shown", "partly done", "not recorded")


class Outcome(NamedTuple):
    state: State
    detail: str = ""


class Check(NamedTuple):
    name: str
    state: State
    """Whether it ran. What it found is among the findings."""
    details: tuple[tuple[str, tuple[str, ...]], ...]
    """Each sentence, with the kernels of which it holds where there are several."""
    required: bool = False


class _Step(NamedTuple):
    name: str
    outcome: Callable[[Comparison], Outcome | None]
    """None where the comparison holds no evidence of it."""
    gaps: tuple[str, ...] = ()
    """The names under which an audit reports that it skipped this."""
    needs_raw_data: bool = False


_NOT_RECORDED = Outcome("not recorded", "The release that wrote this report did not record it.")
_STOPPED = "The audit of a kernel may stop at its first error."


def _done_if(evidence: object, detail: str = "") -> Outcome | None:
    return Outcome("done", detail) if evidence else None


def _timed(cache: str, comparison: Comparison) -> Outcome | None:
    return _done_if(any(timing.cache == cache for timing in comparison.timings))


def _in_both_orders(comparison: Comparison) -> Outcome | None:
    samples = [sample for timing in comparison.timings for sample in timing.samples]
    pairs = len({each.worker_pair for each in samples})
    return _done_if(len({each.baseline_first for each in samples}) > 1 and pairs > 1, f"{pairs} pairs of workers.")


def _against_oracle(comparison: Comparison) -> Outcome | None:
    accuracy = comparison.numerics.accuracy if comparison.numerics else ()
    return _done_if(accuracy and all(each.reference for each in accuracy))


def _repeated(comparison: Comparison) -> Outcome | None:
    if (numerics := comparison.numerics) is None:
        return None
    if numerics.repeats_bitwise is None and numerics.reference_kind != "deterministic":
        return Outcome("not applicable", f"The reference is {numerics.reference_kind}.")
    said = "The bits were the same." if numerics.repeats_bitwise else "The bits differed."
    return _done_if(numerics.repeats_bitwise is not None, said)


def _fuzzed(comparison: Comparison, *, ordinary: bool) -> Outcome | None:
    cases = [case for case in scope.fuzz_cases(comparison) if case.ordinary == ordinary]
    return _done_if(cases, f"{count(len(cases), 'case')}.")


def _gradients(comparison: Comparison) -> Outcome | None:
    if not comparison.backward:
        return Outcome("not applicable", "The audit ran without `--backward`.")
    return _done_if(comparison.timed_calls_checked or scope.fuzz_cases(comparison))


def _quality(comparison: Comparison) -> Outcome | None:
    unasked = Outcome("not applicable", "No whole model was run. A task asks for that with `metric`.")
    return _done_if(comparison.quality) or unasked


def _predates_assurances(comparison: Comparison) -> bool:
    return comparison.verdict is Verdict.PASS and not comparison.assurances


def _assured(subject: Subject, comparison: Comparison) -> Outcome | None:
    for each in comparison.assurances:
        if each.subject == subject:
            return Outcome("done" if each.outcome == "shown" else each.outcome, each.detail)
    return _NOT_RECORDED if _predates_assurances(comparison) else None


def _lines(comparison: Comparison) -> Outcome | None:
    if comparison.coverage is None and comparison.verdict is Verdict.PASS:
        unwatched = Outcome("not shown", "Its lines could not be watched.")
        return _NOT_RECORDED if _predates_assurances(comparison) else unwatched
    if unrun := scope.unrun_line([comparison]):
        return Outcome("partly done", f"Not seen to run: {unrun}.")
    return _done_if(comparison.coverage, "Of its Python and Triton. Native code cannot be watched.")


_PROMISES: dict[Subject, str] = {
    "arguments": "Use of every argument",
    "parameters": "Use of every parameter",
    "output regions": "Every part of the output",
    "timed path": "Tests on the timed path",
    "randomness": "Fresh random draws",
    "state": "Updates to buffers",
    "ownership": "Ownership of the outputs",
}
_STEPS = (
    _Step(
        "Outputs of the timed calls",
        lambda each: _done_if(each.timed_calls_checked, f"{count(each.timed_calls_checked, 'call')}."),
    ),
    _Step("Timing with a cold cache", partial(_timed, "cold")),
    _Step("Timing with a hot cache", partial(_timed, "hot"), ("timing with a hot cache",)),
    _Step("Both orders, in fresh workers", _in_both_orders, needs_raw_data=True),
    _Step("The roofline", lambda each: _done_if(each.rooflines), ("the roofline",)),
    _Step("Error against fp64", _against_oracle, ("the fp64 oracle", "precision against the fp64 oracle")),
    _Step("Repeating a call", _repeated, ("repeating bit for bit",)),
    _Step("Fuzzing with ordinary inputs", partial(_fuzzed, ordinary=True), ("fuzzing: ordinary values",), True),
    _Step(
        "Fuzzing with extreme inputs", partial(_fuzzed, ordinary=False), ("fuzzing: extreme values and layouts",), True
    ),
    *(_Step(name, partial(_assured, subject)) for subject, name in _PROMISES.items()),
    _Step("Every line of the kernel", _lines, ("the kernel's lines",)),
    _Step("Gradients", _gradients),
    _Step("The whole model's quality", _quality),
)


def checks(result: Result) -> list[Check]:
    """What is open comes first."""
    several = len(result.comparisons) > 1
    reported = [
        Check(gap.check, "skipped", ((gap.reason, gap.comparisons if several else ()),), gap.required)
        for gap in summary.gaps(result.not_checked)
    ]
    of_the_audit = {"Reading the source": _read, "Benchmark scripts": _traced, "The sandbox": _sandboxed}
    outcomes = {name: outcome(result) for name, outcome in of_the_audit.items()}
    whole = [Check(name, state, ((detail, ()),)) for name, (state, detail) in outcomes.items()]
    return sorted([*reported, *whole, *_of_the_kernels(result)], key=lambda each: get_args(State).index(each.state))


def tally(listed: Iterable[Check]) -> str:
    counts: Counter[str] = Counter(check.state for check in listed)
    return ", ".join(
        f"{counts[state]:,} {state}" for state in ("done", "not applicable", *OPEN_STATES) if counts[state]
    )


def still_open(listed: Iterable[Check]) -> list[Check]:
    return [check for check in listed if check.state in OPEN_STATES]


def unshown(listed: Iterable[Check]) -> list[Check]:
    """What is open besides the gaps that the audit reported, although it was tried."""
    return [check for check in listed if check.state == "not shown"]


def rows(listed: Iterable[Check]) -> list[list[Check]]:
    """Checks that are open for one reason share a row, as all do of a kernel that never ran."""
    groups: dict[object, list[Check]] = defaultdict(list)
    for check in listed:
        groups[(check.state, check.details, check.required) if check.state in OPEN_STATES else check].append(check)
    return list(groups.values())


def _read(result: Result) -> Outcome:
    return Outcome("done" if result.files_scanned else "skipped", f"{count(result.files_scanned, 'file')}.")


def _traced(result: Result) -> Outcome:
    if result.scripts:
        ran = [each for each in result.scripts if each.outcome != "not-run"]
        finished = sum(each.outcome == "finished" for each in ran)
        state: State = "done" if finished == len(result.scripts) else "partly done" if ran else "skipped"
        return Outcome(state, f"{finished:,} of {count(len(result.scripts), 'script')} ran to the end.")
    if result.static_only:
        return Outcome("skipped", "Nothing was run.")
    if result.scripts_sought:
        return Outcome("not applicable", f"The {'change reaches' if result.change else 'audit found'} none to run.")
    if result.ranking_folder == "../..":
        return Outcome("not applicable", "They belong to the whole audit's report.")
    if result.scripts_sought is None:
        return Outcome("not recorded", "None was run. This report does not say whether there was one.")
    return Outcome("skipped", "`--no-scripts`, `--only` or an interruption left out any that there are.")


def _sandboxed(result: Result) -> Outcome:
    layers = [layer for each in result.environments or [result.environment] for layer in each.sandbox]
    if not layers:
        return Outcome("not applicable", "No worker was started.")
    if off := [layer.name for layer in layers if not layer.active]:
        state: State = "skipped" if len(off) == len(layers) else "partly done"
        return Outcome(state, f"These layers were off: {', '.join(dict.fromkeys(off))}.")
    return Outcome("done", f"{count(len(layers), 'layer')}.")


def _of_the_kernels(result: Result) -> Iterator[Check]:
    if not result.comparisons:
        yield Check("Outputs and speed", "skipped", (("No kernel was audited.", ()),))
        return
    reported = {(gap.comparison, gap.check) for gap in result.not_checked}
    # Or one failure among many kernels would leave every check open.
    failed = [each.name for each in result.comparisons if each.verdict is Verdict.FAIL]
    apart = set(failed) if len(failed) < len(result.comparisons) else set()
    cut_short: dict[str, None] = {}
    for step in (step for step in _STEPS if not (result.condensed and step.needs_raw_data)):
        kernels: dict[Outcome, list[str]] = defaultdict(list)
        for each in result.comparisons:
            outcome = step.outcome(each)
            if outcome is None and each.name in apart:
                cut_short[each.name] = None
            elif outcome or not any((each.name, gap) in reported for gap in step.gaps):
                kernels[outcome or _without_evidence(each)].append(each.name)
        if kernels:
            yield _together(step.name, kernels, len(result.comparisons))
    if cut_short:
        yield Check("The later checks of a kernel that failed", "skipped", ((_STOPPED, tuple(cut_short)),))


def _without_evidence(comparison: Comparison) -> Outcome:
    reasons = {
        Verdict.FAIL: _STOPPED,
        Verdict.INCOMPLETE: "The kernel could not be audited in full.",
        Verdict.PASS: "The audit holds no result of it.",
    }
    return Outcome("skipped", reasons[comparison.verdict])


def _together(name: str, kernels: dict[Outcome, list[str]], total: int) -> Check:
    def named(outcomes: Sequence[Outcome]) -> tuple[tuple[str, tuple[str, ...]], ...]:
        return tuple((each.detail, tuple(kernels[each]) if len(kernels[each]) < total else ()) for each in outcomes)

    done = sum(len(names) for outcome, names in kernels.items() if outcome.state == "done")
    extent = (f"Done for {done:,} of {count(total, 'kernel')}.", ())
    if left := [each for each in kernels if each.state in OPEN_STATES]:
        worst = min((each.state for each in left), key=OPEN_STATES.index)
        state: State = "partly done" if done and worst == "skipped" else worst
        return Check(name, state, (*[extent] * bool(done), *named(left)))
    if done:
        return Check(name, "done", (extent,) if total > 1 else named(list(kernels)))
    return Check(name, "not applicable", tuple((each.detail, ()) for each in kernels))
