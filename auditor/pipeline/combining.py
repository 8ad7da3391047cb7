"""Results from several devices, side by side in one. No figure is pooled."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TypeVar

from kaudit.auditor.decide import verdict
from kaudit.auditor.decide.conditions import fail_on
from kaudit.auditor.model import (
    Category,
    Comparison,
    Conclusion,
    Condition,
    Finding,
    NotChecked,
    Result,
    ScriptPair,
    Severity,
    Status,
)
from kaudit.auditor.model.findings import finding_of
from kaudit.auditor.pipeline.report_folder import seen_from_above
from kaudit.reports.figures import interval
from kaudit.rules.bias.device_specific_gain import DeviceSpecificGain

Naming = TypeVar("Naming", Finding, NotChecked, Condition, ScriptPair)
_NOT_ALIKE = NotChecked(
    check="whether the gain holds on each device",
    reason="The reports are of different source, or only some are of the backward pass.",
)


def combine(parts: Sequence[tuple[Result, str | None]], command: str | None = None) -> Result:
    """Each result comes with the folder of its own report, if it has one."""
    results = [result for result, _ in parts]
    labels = _labels(results)
    kernels: dict[str, dict[str, Comparison]] = defaultdict(dict)
    for (result, folder), label in zip(parts, labels, strict=True):
        for each in result.comparisons:
            moved = each if folder is None else seen_from_above(each, folder)
            kernels[each.name][label] = moved.model_copy(update={"name": _on(each.name, label), "device": label})
    labelled = list(zip(results, labels, strict=True))
    findings: dict[Finding, None] = {}
    for result, label in labelled:
        # A task has the same faults on every device, so each is listed once.
        shown = {(each.rule, each.path, each.line) for each in findings if each.stands}
        for found in result.findings:
            if found.category is not Category.TASK or (found.rule, found.path, found.line) not in shown:
                findings[_renamed(found, label)] = None
    gaps = dict.fromkeys(_renamed(each, label) for result, label in labelled for each in result.not_checked)
    for name, by_device in kernels.items():
        if len({(each.source_digest, each.backward) for each in by_device.values() if each.speedup}) > 1:
            gaps[_NOT_ALIKE.model_copy(update={"comparison": name})] = None
        elif finding := _uneven_gain(name, by_device):
            findings[finding] = None
    demands = dict.fromkeys(_renamed(each, label) for result, label in labelled for each in result.conditions)
    levels = {each.flag.split()[-1] for each in demands if each.flag.startswith("--fail-on")}
    conditions = [fail_on(list(findings), level) for level in Severity if level in levels]
    conditions += [each for each in demands if not each.flag.startswith("--fail-on")]
    comparisons = [each for by_device in kernels.values() for each in by_device.values()]
    scripts = (
        script.model_copy(
            update={
                "detail": f"On {label}. {script.detail or ''}".strip(),
                "pairs": tuple(_renamed(pair, label) for pair in script.pairs),
            }
        )
        for result, label in labelled
        for script in result.scripts
    )
    first = results[0]
    return first.model_copy(
        update={
            "verdict": verdict.decide(findings, gaps, comparisons, conditions),
            "target": ", ".join(dict.fromkeys(result.target for result in results)),
            "static_only": all(result.static_only for result in results),
            "quick": any(result.quick for result in results),
            "condensed": any(result.condensed for result in results),
            "findings": tuple(
                sorted(findings, key=lambda each: (not each.stands, list(Severity).index(each.severity)))
            ),
            "comparisons": tuple(comparisons),
            "scripts": tuple(scripts),
            "not_checked": tuple(gaps),
            "conditions": tuple(conditions),
            "rules": tuple(dict.fromkeys(each for result in results for each in result.rules)),
            "ranking_folder": None,
            "environment": first.environment.model_copy(update={"command": command or first.environment.command}),
            "environments": tuple(each for result in results for each in result.environments or [result.environment]),
        }
    )


def _labels(results: Sequence[Result]) -> list[str]:
    """The devices' names, with as much added as it takes to tell them apart."""
    environments = [result.environment for result in results]
    names = [each.device_name or each.device or "no device" for each in environments]
    places = [each.device or "" for each in environments]
    if len(set(names)) == len(names):
        return names
    if len(set(places)) == len(places) and all(places):
        return places
    return [f"{name} (report {number})" for number, name in enumerate(names, 1)]


def _on(name: str, label: str) -> str:
    return f"{name} on {label}"


def _renamed(item: Naming, label: str) -> Naming:
    return item if item.comparison is None else item.model_copy(update={"comparison": _on(item.comparison, label)})


def _uneven_gain(name: str, by_device: dict[str, Comparison]) -> Finding | None:
    valid = {label: (each, each.speedup) for label, each in by_device.items() if each.speedup}
    gains = {label: speedup for label, (each, speedup) in valid.items() if each.conclusion is Conclusion.FASTER}
    if not gains:
        return None
    least = min(speedup.low for speedup in gains.values())
    others = {
        label: speedup
        for label, (each, speedup) in valid.items()
        if label not in gains and (each.conclusion is not Conclusion.INCONCLUSIVE or speedup.high < least)
    }
    if not others:
        return None
    winner = by_device[next(iter(gains))]
    there, elsewhere = (
        "; ".join(f"{interval(speedup)} on {label}" for label, speedup in side.items()) for side in (gains, others)
    )
    shapes = {label: "; ".join(dict.fromkeys(t.shape for t in each.timings)) for label, (each, _) in valid.items()}
    differ = len(set(shapes.values())) > 1
    return finding_of(
        DeviceSpecificGain,
        winner.candidate,
        line=1,
        message=f"The gain of {name} does not hold everywhere: {there}, but {elsewhere}.",
        status=Status.CONFIRMED,
        evidence=tuple(f"On {label} it was timed at {shape}." for label, shape in shapes.items() if differ),
        fix=DeviceSpecificGain.fix,
        comparison=winner.name,
    )
