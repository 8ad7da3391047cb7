"""Facts about a benchmark script: its timed regions, their arms, and its checks."""

from __future__ import annotations

import ast
from collections.abc import Callable, Collection
from functools import cached_property

from kaudit.auditor.source.flow.events import WORK, Action, Event
from kaudit.auditor.source.flow.interpreter import Interpreter
from kaudit.auditor.source.flow.tensors import is_tensor
from kaudit.auditor.source.flow.values import Value
from kaudit.auditor.source.parsing import PythonSource
from kaudit.auditor.source.project import Project
from kaudit.auditor.source.settings import Setting, settings_changed
from kaudit.auditor.source.streams import reads_back
from kaudit.auditor.source.timing.arms import Figure, Pair, figures_in, find_pairs
from kaudit.auditor.source.timing.autotuners import without_autotuners
from kaudit.auditor.source.timing.checks import Check, find_checks
from kaudit.auditor.source.timing.flushes import assign_flushes, find_flushes
from kaudit.auditor.source.timing.regions import Region, find_regions, innermost
from kaudit.auditor.source.timing.rotation import captured_work


class BenchmarkFacts:
    def __init__(
        self,
        project: Project,
        source: PythonSource,
        cache_size: Callable[[bool], int | None],
        kernel_code: Collection[ast.AST] = (),
    ) -> None:
        """`kernel_code` holds the functions that a kernel in the same file runs. A timer in them is an autotuner."""
        self.source = source
        machine = self._machine = Interpreter(project, source, as_script=True)
        machine.cache_bytes = cache_size(True)
        machine.followed.update(kernel_code)
        machine.module_at(source.path, "__main__")
        machine.follow_the_rest({source.path})
        self.events = machine.events

        found = {(region.start, region.end): region for region in find_regions(self.events)}
        timed = [region for region in found.values() if any(event.action in WORK for event in region.inside)]
        regions = innermost(without_autotuners(timed, self.events, kernel_code))
        for position, region in enumerate(regions):
            region.before = self._leading_up_to(region, regions[:position])
            region.captured = captured_work(self.events, region)
        self.flushes = find_flushes(self.events, regions) if regions else []
        assign_flushes(regions, self.flushes)
        self.regions = [region for region in regions if region.work]
        self.profiles = list(filter(_reads_profile, self.events))

    def _leading_up_to(self, region: Region, earlier: list[Region]) -> list[Event]:
        start = region.start
        on_same_path = (other for other in reversed(earlier) if not other.start.conflicts_with(start))
        first = next((other.end.index + 1 for other in on_same_path), 0)
        return [
            each
            for each in self.events[first : start.index]
            if each.run == start.run and not each.conflicts_with(start)
        ]

    @cached_property
    def pairs(self) -> list[Pair]:
        return find_pairs(self.events, self.regions)

    @property
    def ratios(self) -> list[Pair]:
        return [pair for pair in self.pairs if pair.ratio]

    @cached_property
    def checks(self) -> list[Check]:
        timed = {event for region in self.regions for event in region.inside}
        return [check for check in find_checks(self.events) if check.event not in timed]

    @cached_property
    def arithmetic(self) -> list[Event]:
        return [event for event in self.events if event.action is Action.ARITHMETIC]

    @property
    def timed_functions(self) -> dict[str, list[str]]:
        """For each file of the repo, its top-level functions and classes that are timed on tensors."""
        found: dict[str, dict[str, None]] = {}
        for region in self.regions:
            for call in region.entered:
                if call.receiver and any(map(is_tensor, call.args)):
                    function = call.receiver.data
                    name = function.owner.name if function.owner else call.name
                    if name in function.scope.source.top_level_names:
                        found.setdefault(function.scope.source.path, {})[name] = None
                        break
        return {path: list(names) for path, names in found.items()}

    def figures(self, value: Value) -> list[Figure]:
        return figures_in(value, {region.time: region for region in self.regions})

    def kernel_text_mentions(self, word: str) -> bool:
        return any(word in value.data for value in self._machine.code_strings)

    @cached_property
    def _settings(self) -> list[Setting]:
        return list(settings_changed(self.events))

    def settings_at(self, point: Event) -> dict[str, Setting]:
        """The last change to each setting before this point."""
        earlier = (each for each in self._settings if each.event.index < point.index)
        reaching = (each for each in earlier if each.event.run in (0, point.run))
        return {each.name: each for each in reaching if not each.event.conflicts_with(point)}

    def ran_before(self, region: Region) -> bool:
        """The region's work has run at least once before its clock starts."""
        earlier = (event for event in self.events[: region.start.index] if event.action in WORK)
        done = {_callee(event) for event in earlier if not event.conflicts_with(region.start)}
        timed = [event for event in region.work if not reads_back(event)]
        in_calls = [event for event in timed if len(event.stack) > len(region.start.stack)]
        return all(_callee(event) in done for event in in_calls or timed)


def _callee(event: Event) -> object:
    return event.receiver if event.name == "()" else event.name


def _reads_profile(event: Event) -> bool:
    owners = event.receiver.options if event.receiver and event.op in ("key_averages", "events") else ()
    return any("profile" in owner.name for owner in owners)
