"""Works out which of the things that a script times are a baseline and its candidate."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kaudit.auditor.config.schema import Benchmark
from kaudit.auditor.ipc.traces import BACKWARD, ELEMENT_LOOP, PYTEST_BENCHMARK, Arm, Place, Trace
from kaudit.auditor.scripts.figures import Figures, Ratio, Statistic
from kaudit.auditor.source.naming import leaning
from kaudit.auditor.tasks.files import read_module
from kaudit.auditor.tasks.task import Entry, Task


@dataclass(frozen=True)
class Pair:
    baseline: Arm
    candidate: Arm
    statistics: tuple[Statistic | None, Statistic | None]
    ratio: Ratio | None
    """Turned so that the baseline is on top."""
    guessed: bool = False
    """Nothing says which is the baseline, so it is the one that was timed first."""

    @property
    def arms(self) -> tuple[Arm, Arm]:
        return self.baseline, self.candidate

    @property
    def shape(self) -> str:
        return describe_inputs(self.baseline)


def describe_inputs(arm: Arm) -> str:
    sizes = ["x".join(map(str, each.shape)) or "scalar" for each in arm.inputs]
    dtypes = "/".join(dict.fromkeys(each.dtype for each in arm.inputs))
    return f"{', '.join(sizes[:4])}{', ...' * (len(sizes) > 4)} {dtypes}" if sizes else "no tensors"


def title(arm: Arm) -> str:
    return f"{arm.label} ({arm.name})" if arm.label and arm.label != arm.name else arm.name


def is_library(arm: Arm) -> bool:
    """Only torch's own ops. With numpy, the library call is as often the improvement as the baseline."""
    return all(call.callee.library for call in arm.program) and not any(each.is_array for each in arm.inputs)


def is_element_loop(arm: Arm) -> bool:
    return arm.marker.callee.name.startswith(ELEMENT_LOOP)


def defines(entry: Entry, arm: Arm) -> bool:
    """Whether the arm calls this entry of a task."""
    callees = (call.callee for call in arm.program)
    return any(each.place and (each.place.path, each.name) == (entry.path, entry.name) for each in callees)


def _passes(arm: Arm) -> Hashable:
    """Forward, backward or both. Sweeps time all three on like inputs, and compare only like with like."""
    return arm.has_backward, not _forward_of(arm)


def _result_size(arm: Arm) -> int | None:
    shapes = [each.shape for each in arm.inputs if each.written]
    if arm.picked and arm.picked.index < len(arm.output_shapes):
        return math.prod(arm.picked.view.shape if arm.picked.view else arm.output_shapes[arm.picked.index])
    return next(map(math.prod, (*arm.output_shapes, *shapes[::-1])), None)


def _forward_of(arm: Arm) -> list[str]:
    return [call.callee.identity for call in arm.program if call.callee.name not in BACKWARD]


def _is_own_backward(one: Arm, other: Arm) -> bool:
    shorter, longer = sorted(map(_forward_of, (one, other)), key=len)
    return longer[: len(shorter)] == shorter


def _way_of_timing(arm: Arm) -> Hashable:
    """pytest-benchmark times alike in every test, and suites often have one test for each size."""
    place = arm.stack[-1].path if arm.clock == PYTEST_BENCHMARK else arm.stack[-1]
    return title(arm), place, arm.clock, arm.unrecoverable, _passes(arm), bool(arm.flush)


def _calls(pair: Pair) -> Hashable:
    return tuple(arm.marker.key for arm in pair.arms)


def _arms_timed_once(pair: Pair) -> int:
    return 0 if pair.ratio else sum(len(arm.samples) * arm.calls == 1 and not arm.budget for arm in pair.arms)


def _unlikeness(one: Arm, other: Arm) -> tuple[object, ...]:
    """Of several runs of the baseline, the one that was measured most alike is the one to compare with."""
    traits = [(describe_inputs(a), a.clock, bool(a.flush), a.graphed, a.settings, a.calls) for a in (one, other)]
    differences = [left != right for left, right in zip(*traits, strict=True)]
    return differences, not is_library(one), abs(one.first - other.first)


def own_place(arm: Arm, other: Arm) -> Place:
    """The line that sets this arm's timing apart from the other's."""
    return next((place for place in arm.stack if place not in other.stack), arm.place)


class Pairing:
    def __init__(self, trace: Trace, root: Path, settings: Benchmark, tasks: Sequence[Task]) -> None:
        self._arms = trace.arms
        self._figures = Figures(trace)
        self._was_cut = trace.skipped_seconds > 0
        self._root = root
        self._settings = settings
        self._tasks = tasks
        self._lines: dict[str, list[str]] = {}

    def families(self) -> list[list[Pair]]:
        """Each is the same two callables, at one shape or several."""
        families: dict[Hashable, dict[str, Pair]] = defaultdict(dict)
        for pair in self._pairs():
            families[tuple(map(_way_of_timing, pair.arms))].setdefault(pair.shape, pair)
        found = [list(family.values()) for family in families.values()]
        # A helper may time one call first, to choose how many to make.
        leads = [family[0] for family in found]
        return [
            family
            for family, lead in zip(found, leads, strict=True)
            if _arms_timed_once(lead) == min(_arms_timed_once(each) for each in leads if _calls(each) == _calls(lead))
        ]

    def _pairs(self) -> Iterator[Pair]:
        linked = dict.fromkeys(tuple(sorted((each.top, each.bottom))) for each in self._figures.ratios)
        links = [(one, other) for one, other in linked if self._may_be_a_speedup(one, other)]
        for one, other in links:
            lead = self._lead(one, other)
            yield self._pair(*((one, other) if lead >= 0 else (other, one)))
        rest = [number for number in range(len(self._arms)) if not any(number in link for link in links)]
        for group in self._groups(rest):
            yield from self._within(group)

    def _may_be_a_speedup(self, one: int, other: int) -> bool:
        """Scripts also divide times to show what a backward pass costs, or how one callable scales."""
        a, b = self._arms[one], self._arms[other]
        if _passes(a) != _passes(b):
            return self._is_called_a_speedup(self._figures.ratio(one, other)) and not _is_own_backward(a, b)
        return not (title(a) == title(b) and a.stack == b.stack and describe_inputs(a) != describe_inputs(b))

    def _is_called_a_speedup(self, ratio: Ratio | None) -> bool:
        return bool(ratio and re.search(r"speed|faster|gain", self._line(ratio.place), re.IGNORECASE))

    def _groups(self, numbers: list[int]) -> Iterator[list[int]]:
        keys: list[Callable[[Arm], Hashable]] = [
            lambda arm: arm.point,
            lambda arm: arm.inputs and (max(arm.inputs, key=lambda each: each.bytes).storage,),
            lambda arm: (tuple(each.shape for each in arm.inputs),),
            lambda arm: len(self._arms) == 2 and self._arms[0].run == self._arms[1].run,
        ]
        for key in keys:
            groups: dict[Hashable, list[int]] = defaultdict(list)
            for number in numbers:
                if shared := key(self._arms[number]):
                    groups[shared, _passes(self._arms[number])].append(number)
            varied = [group for group in groups.values() if len({title(self._arms[each]) for each in group}) > 1]
            for group in varied:
                yield from self._by_result(group)
            numbers = [number for number in numbers if not any(number in group for group in varied)]

    def _by_result(self, group: list[int]) -> list[list[int]]:
        """A script may time several jobs on one input. The sizes of their results tell those apart."""
        jobs: dict[int | None, list[int]] = defaultdict(list)
        for number in group:
            jobs[_result_size(self._arms[number])].append(number)
        return [job for job in jobs.values() if len({title(self._arms[each]) for each in job}) > 1] or [group]

    def _within(self, group: list[int]) -> Iterator[Pair]:
        def most_alike(numbers: list[int], arm: Arm) -> int:
            return min(numbers, key=lambda each: _unlikeness(self._arms[each], arm))

        pairs = []
        for number in [each for each in group if leaning(title(self._arms[each])) <= 0] or group:
            arm = self._arms[number]
            others = [each for each in group if title(self._arms[each]) != title(arm)]
            leads = {each: self._lead(each, number) for each in others}
            above = [each for each in others if leads[each] > 0]
            if above and not (is_library(arm) and any(lead < 0 for lead in leads.values())):
                best = [each for each in above if not any(self._lead(rival, each) > 0 for rival in above)] or above
                pairs.append(self._pair(most_alike(best, arm), number))
        yield from pairs
        # The rest of a table is set against the same baseline, or else against what was timed first.
        chosen = title(pairs[0].baseline if pairs else min((self._arms[n] for n in group), key=lambda arm: arm.first))
        baselines = [each for each in group if title(self._arms[each]) == chosen]
        paired = {chosen, *(title(arm) for pair in pairs for arm in pair.arms)}
        for number in (each for each in group if title(self._arms[each]) not in paired):
            baseline = most_alike(baselines, self._arms[number])
            yield replace(self._pair(baseline, number), guessed=self._lead(baseline, number) <= 0)

    def _lead(self, one: int, other: int) -> int:
        """Positive if `one` is the baseline of the two, by the strongest evidence that tells them apart."""
        ratio = self._figures.ratio(one, other)
        stated = self._is_called_a_speedup(ratio)

        def evidence(number: int, rival: int) -> tuple[int, ...]:
            arm, settings = self._arms[number], self._settings
            on_top = bool(ratio and ratio.top == number)
            names = {arm.name, arm.label, title(arm), arm.marker.callee.name}
            files = " ".join(Path(call.callee.place.path).stem for call in arm.program if call.callee.place)
            return (
                bool(names & set(settings.baseline)) - bool(names & set(settings.candidate)),
                -any(defines(task.candidate, arm) for task in self._tasks),
                leaning(arm.label),
                stated and on_top,
                is_element_loop(arm),
                is_library(arm),
                leaning(arm.name),
                leaning(files),
                leaning(self._line(own_place(arm, self._arms[rival])).partition("#")[0]),
                on_top,
            )

        ours, theirs = evidence(one, other), evidence(other, one)
        return (ours > theirs) - (ours < theirs)

    def _pair(self, baseline: int, candidate: int) -> Pair:
        ratio = self._figures.ratio(baseline, candidate)
        if ratio and ratio.top != baseline:
            turned = ratio.statistics[::-1]
            ratio = replace(ratio, top=baseline, bottom=candidate, statistics=turned, factor=1 / ratio.factor)
        if ratio and self._was_cut and any(each and each.adds_up for each in ratio.statistics):
            ratio = replace(ratio, factor=1.0)  # The script divided its sum by more samples than it was let take.
        summary = self._figures.statistic
        statistics = ratio.statistics if ratio else (summary(baseline), summary(candidate))
        return Pair(self._arms[baseline], self._arms[candidate], statistics, ratio)

    def _line(self, place: Place) -> str:
        if place.path not in self._lines:
            file = (self._root / place.path.replace("\0", "")).resolve()
            source = read_module(file) if file.is_relative_to(self._root) else b""
            self._lines[place.path] = source.decode(errors="replace").split("\n")
        return "".join(self._lines[place.path][place.line - 1 : place.line])
