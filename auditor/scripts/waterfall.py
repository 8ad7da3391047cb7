"""Reruns a script with each bias removed in turn, and measures what it then reads."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median

from kaudit.auditor.ipc.traces import Remedies, Repeat
from kaudit.auditor.judge.intervals import ratio_interval
from kaudit.auditor.model import Interval, WaterfallStep
from kaudit.auditor.scripts.biases import Remedy
from kaudit.auditor.scripts.figures import MEDIAN
from kaudit.auditor.scripts.launching import ScriptRunner
from kaudit.auditor.scripts.pairing import Pair

MATERIAL = 1.10
_ROUNDS, _QUICK_ROUNDS, _FEWEST_ROUNDS = 7, 4, 3


@dataclass(frozen=True)
class Level:
    """The script's reading in each round, as a log ratio, with the remedies so far."""

    label: str
    rules: tuple[str, ...]
    readings: tuple[float, ...]

    @property
    def interval(self) -> Interval:
        return ratio_interval([self.readings])

    def is_materially_below(self, before: "Level") -> bool:
        drops = [earlier - later for earlier, later in zip(before.readings, self.readings, strict=True)]
        return median(drops) >= math.log(MATERIAL) and 4 * sum(drop > 0 for drop in drops) >= 3 * len(drops)


def reading(pairs: Sequence[Pair], run: Repeat, same: frozenset[str | None] = frozenset()) -> float | None:
    """The script's own formula on one run's samples: a log ratio, as the mean over the shapes."""
    logs = []
    for pair in pairs:
        theirs, ours = (run.samples.get(arm.key) for arm in pair.arms)
        if not (theirs and ours):
            return None
        top, bottom = pair.statistics if all(pair.statistics) and "statistic" not in same else (None, None)
        factor = pair.ratio.factor if pair.ratio and "units" not in same else 1.0
        logs.append(math.log(factor * (top or MEDIAN).of(theirs) / (bottom or MEDIAN).of(ours)))
    return fmean(logs)


def combined(first: Remedies, second: Remedies) -> Remedies:
    return Remedies(
        flush_bytes=max(first.flush_bytes, second.flush_bytes),
        warm_up=first.warm_up or second.warm_up,
        synchronize=first.synchronize or second.synchronize,
        unclocked_sites=tuple(dict.fromkeys((*first.unclocked_sites, *second.unclocked_sites))),
        settings=first.settings | second.settings,
        inputs=first.inputs | second.inputs,
    )


def measure_levels(
    runner: ScriptRunner, pairs: Sequence[Pair], remedies: Sequence[tuple[str, Remedy]], *, quick: bool, brief: bool
) -> list[Level]:
    """The first is the script as it is. Levels take turns, so that a drift of the machine falls on all alike."""
    plans: dict[str, tuple[tuple[str, ...], Remedies, frozenset[str | None]]] = {
        "the script": ((), Remedies(), frozenset())
    }
    for label in dict.fromkeys(remedy.label for _, remedy in remedies):
        _, in_run, same = list(plans.values())[-1]
        alike = [(rule, remedy) for rule, remedy in remedies if remedy.label == label]
        for _, remedy in alike:
            in_run, same = combined(in_run, remedy.in_run), same | {remedy.in_arithmetic}
        plans[label] = tuple(dict.fromkeys(rule for rule, _ in alike)), in_run, same
    arms = [arm for pair in pairs for arm in pair.arms]
    readings: dict[str, list[float]] = {label: [] for label in plans}
    most = _QUICK_ROUNDS if quick else _ROUNDS
    for number in range(min(most, _FEWEST_ROUNDS) if brief else most):
        # Half of the time is left for the controls.
        if number >= _FEWEST_ROUNDS and runner.remaining() < 4 * len(plans) * runner.expected_seconds:
            break
        runs: dict[str, Repeat] = {}
        for label, (_, in_run, same) in plans.items():
            if len(readings[label]) < number:
                break  # This level failed before, and the later ones build on it.
            if (key := in_run.model_dump_json()) not in runs:
                runs[key] = runner.repeat(arms, in_run)
            if (value := reading(pairs, runs[key], same)) is None:
                break
            readings[label].append(value)
    enough = [label for label in plans if len(readings[label]) >= 2]
    rounds = min((len(readings[label]) for label in enough), default=0)
    return [Level(label, plans[label][0], tuple(readings[label][:rounds])) for label in enough]


def draw(levels: Sequence[Level], stated: float | None, validated: Interval | None) -> tuple[WaterfallStep, ...]:
    steps = [WaterfallStep(kind="script", label="the script as it is", speedup=each.interval) for each in levels[:1]]
    steps += [
        WaterfallStep(kind="bias", label=each.label, speedup=each.interval, rule=each.rules[0]) for each in levels[1:]
    ]
    if stated is not None:
        exact = Interval(estimate=stated, low=stated, high=stated)
        steps.insert(0, WaterfallStep(kind="claimed", label="claimed", speedup=exact))
    if validated is not None:
        steps.append(WaterfallStep(kind="validated", label="validated", speedup=validated))
    logs = [math.log(step.speedup.estimate) for step in steps]
    if not levels or len(steps) < 2:
        return ()
    if logs[0] - logs[-1] < math.log(MATERIAL):
        return tuple(steps)  # Shares of a drop that is mostly noise would mean nothing.
    shares = [None, *((logs[n - 1] - logs[n]) / (logs[0] - logs[-1]) for n in range(1, len(steps)))]
    return tuple(step.model_copy(update={"share": share}) for step, share in zip(steps, shares, strict=True))
