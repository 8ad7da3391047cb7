"""Figures and labels that the page works out from a result."""

import shlex
from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import geometric_mean

from kaudit.auditor.model import (
    Category,
    Comparison,
    CounterExample,
    Finding,
    FuzzCase,
    Result,
    Roofline,
    Script,
    ScriptPair,
    Status,
    Timing,
)
from kaudit.reports.summary import VERDICT_ORDER, as_operand, is_routine, regressed, standing

_LEADING_ERRORS = 3
_OPENED_FINDINGS = 6
LISTED_FINDINGS = 30
_OUTCOME_ORDER = ("failed", "skipped", "passed")
_BASELINES = {"baseline": "", "compiled": ", vs compiled", "matched-precision": ", vs matched precision"}


def failures_first(comparisons: Iterable[Comparison]) -> list[Comparison]:
    return sorted(comparisons, key=lambda each: (each.excused, VERDICT_ORDER.index(each.verdict), not regressed(each)))


def verdict_counts(comparisons: Iterable[Comparison]) -> str:
    counts = Counter("excused" if each.excused else each.verdict.value for each in comparisons)
    return ", ".join(f"{number:,} {verdict}" for verdict, number in counts.items())


def failed_cases_first(cases: Iterable[FuzzCase]) -> list[FuzzCase]:
    return sorted(cases, key=lambda case: (_OUTCOME_ORDER.index(case.outcome), not case.ordinary))


def leading_errors(findings: Iterable[Finding]) -> list[tuple[int, Finding]]:
    """The first error of each of the first few rules, with its number on the page."""
    first_of_rule: dict[str, tuple[int, Finding]] = {}
    for number, finding in enumerate(findings, 1):
        if finding.fails:
            first_of_rule.setdefault(finding.rule, (number, finding))
    return list(first_of_rule.values())[:_LEADING_ERRORS]


def opened_findings(findings: Sequence[Finding]) -> list[int]:
    """The numbers of the findings that start unfolded. Of many, only each rule's first, since the rest read alike."""
    grave = {number: each for number, each in enumerate(findings, 1) if standing(each) in ("error", "warning")}
    if len(grave) <= _OPENED_FINDINGS:
        return list(grave)
    first_of_rule = {each.rule: number for number, each in reversed(grave.items())}
    return sorted(first_of_rule.values())[:_OPENED_FINDINGS]


def first_suppressed(findings: Iterable[Finding]) -> int | None:
    return next((number for number, each in enumerate(findings, 1) if standing(each) == "suppressed"), None)


def numbers_by_rule(findings: Iterable[Finding]) -> dict[str, list[int]]:
    numbers: dict[str, list[int]] = {}
    for number, finding in enumerate(findings, 1):
        numbers.setdefault(finding.rule, []).append(number)
    return numbers


def finding_number(findings: Iterable[Finding], rule: str, script: Script, pair: ScriptPair) -> int | None:
    """The finding that a script's bias gave. It may lie in a helper's file; None if it cannot be told from others."""
    of_rule = {number: each for number, each in enumerate(findings, 1) if each.rule == rule}
    own = [
        (each.status is not Status.CONFIRMED, each.comparison != pair.comparison, number)
        for number, each in of_rule.items()
        if script.path in (each.path, *(place.path for place in each.related))
    ]
    if own:
        return min(own)[-1]
    confirmed = [number for number, each in of_rule.items() if each.status is Status.CONFIRMED]
    return confirmed[0] if len(confirmed) == 1 else None


def waterfall_script(scripts: Iterable[Script], comparison: Comparison) -> int | None:
    """The number on the page of the first script with a waterfall for this comparison."""
    for number, script in enumerate(scripts, 1):
        if any(pair.waterfall and pair.comparison == comparison.name for pair in script.pairs):
            return number
    return None


def is_headline(timing: Timing) -> bool:
    """Whether this timing goes into the comparison's speedup."""
    return (timing.cache, timing.against, timing.launch) == ("cold", "baseline", "eager")


def headline_timing(comparison: Comparison, shape: str) -> Timing | None:
    return next((timing for timing in comparison.timings if is_headline(timing) and timing.shape == shape), None)


def conditions(timing: Timing) -> str:
    """The cache state, and whatever else sets this timing apart from the usual one."""
    return timing.cache + _BASELINES[timing.against] + (", graph launch" if timing.launch == "graph" else "")


def best_speedup(comparison: Comparison) -> float | None:
    """Averaged over the shapes as the validated figure is. With a shape missing, the two would not compare."""
    limits = [roofline.best_speedup for roofline in comparison.rooflines if roofline.best_speedup > 0]
    shapes = {timing.shape for timing in comparison.timings}
    return geometric_mean(limits) if limits and len(limits) >= len(shapes) else None


def beats_the_roofline(comparison: Comparison) -> bool:
    """The roofline is for the reference's algorithm, so a kernel that needs less work can."""
    best = best_speedup(comparison)
    return bool(best and comparison.speedup and comparison.speedup.estimate > best)


def floor_seconds(roofline: Roofline) -> float | None:
    """The least time in which this device could do the work of one call."""
    if roofline.bound == "compute":
        work, peak = roofline.flops, roofline.peak_flops_per_second
    else:
        work, peak = roofline.least_bytes, roofline.peak_bytes_per_second
    return work / peak if peak > 0 else None


def share_of_peak(roofline: Roofline, comparison: Comparison) -> float | None:
    """How much of the binding peak the candidate reached with a cold cache."""
    floor, timing = floor_seconds(roofline), headline_timing(comparison, roofline.shape)
    return floor / timing.candidate_seconds if floor is not None and timing and timing.candidate_seconds > 0 else None


def exclusions(timing: Timing) -> list[tuple[str, int]]:
    return Counter(sample.excluded for sample in timing.samples if sample.excluded is not None).most_common()


def throttling(timing: Timing) -> list[tuple[str, int]]:
    return Counter(reason for sample in timing.samples for reason in sample.telemetry.throttle_reasons).most_common()


def rerun_command(result: Result) -> str:
    """A report that was stored without its command gets what its other fields tell."""
    if result.environment.command:
        return result.environment.command
    words = ["kaudit", "check", as_operand(result.target)]
    if result.static_only:
        words.append("--static-only")
    if result.quick:
        words.append("--quick")
    if result.environment.device is not None:
        words += ["--device", result.environment.device]
    if result.environment.seed is not None:
        words += ["--seed", str(result.environment.seed)]
    return shlex.join(words)


def reproducing_command(finding: Finding, result: Result) -> str:
    """Of many kernels, it audits only the finding's own. A script's finding needs the whole audit."""
    own = (each.command for each in result.comparisons if each.name == finding.comparison)
    return (finding.category is not Category.BIAS and next(own, None)) or rerun_command(result)


def counter_examples(finding: Finding, result: Result) -> list[CounterExample]:
    """Those that prove a finding. An older report names no rule for them, but its finding quotes their detail."""
    said = " ".join((finding.message, *finding.evidence))
    return [
        example
        for each in result.comparisons
        if each.name == finding.comparison and each.fuzzing and finding.status is Status.CONFIRMED
        for example in each.fuzzing.counter_examples
        if (example.rule == finding.rule if example.rule else example.detail and example.detail in said)
    ]


def listed_and_folded(findings: Sequence[Finding], result: Result) -> tuple[dict[int, Finding], dict[int, Finding]]:
    """By their numbers. No error is folded away, so a link to the errors leads to all of them."""
    listed: dict[int, Finding] = {}
    folded: dict[int, Finding] = {}
    for number, each in enumerate(findings, 1):
        is_listed = each.fails or (number <= LISTED_FINDINGS and not is_routine(each, result))
        (listed if is_listed else folded)[number] = each
    return listed, folded
