"""Facts about a kernel file: what importing it and calling its entry points would do."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import groupby

from kaudit.auditor.source.entries import Call, call_repeatedly, find_entries
from kaudit.auditor.source.files import NATIVE_SUFFIXES
from kaudit.auditor.source.flow.events import Action, Event, Phase
from kaudit.auditor.source.flow.interpreter import Interpreter
from kaudit.auditor.source.flow.values import Kind, Origin, Value, ancestors, leaves, texts
from kaudit.auditor.source.native.program import NativeSource
from kaudit.auditor.source.native.syntax import NativeFunction, Piece, Step
from kaudit.auditor.source.parsing import PythonSource
from kaudit.auditor.source.project import Project
from kaudit.auditor.source.roles import Role, configured_role, role_by_name
from kaudit.auditor.source.settings import Setting, settings_changed
from kaudit.auditor.source.task import TaskFacts, find_reference, sample_inputs


class KernelFacts:
    def __init__(
        self,
        project: Project,
        source: PythonSource,
        is_candidate: bool,
        roles: Mapping[str, str],
        entry_names: Sequence[str] = (),
        references: tuple[str, ...] = (),
    ) -> None:
        self.project, self.source, self._roles = project, source, roles
        self.is_candidate = is_candidate
        machine = self._machine = Interpreter(project, source, as_script=False, eager_imports=is_candidate)
        module = machine.module_at(source.path, "candidate")
        for shadow in project.shadowed_modules(source) if is_candidate else ():
            machine.module_at(shadow, "shadow")

        # The candidate's own generator is the last resort, since its author could have changed it.
        self.reference = find_reference(project, source.path, references) if is_candidate else None
        own_samples = sample_inputs(machine, module)
        samples = TaskFacts(project, project.python(self.reference)).inputs if self.reference else own_samples
        self.samples, self.own_samples = samples, own_samples
        self.input_dtypes = {leaf.dtype for sample in samples for leaf in leaves(sample) if leaf.tensor}

        self.calls: list[Call] = []
        self._spare_runs: set[int] = set()
        for entry, target in find_entries(machine, module, entry_names):
            first_run = machine.run + 1
            self.calls += call_repeatedly(machine, entry, target, samples)
            if self.calls[0].entry.declared and not entry.declared:
                self._spare_runs.update(range(first_run, machine.run + 1))
        own_files = {path for path in machine.modules if is_candidate and not self.is_harness(path)}
        self._handed_over = machine.follow_the_rest(own_files | {source.path})
        self.events, self.cut_short = machine.events, machine.cut_short

        self._native_files: set[str] = set()
        self._strings = list(self._used_code())
        self._native_files.update(self._built_sources() if is_candidate else ())
        starts = [source.path, *self._native_files, *(machine.modules if is_candidate else ())]
        self.reach, self.unreadable = project.reach(starts) if is_candidate else ({source.path}, {})

    @property
    def is_fp32_task(self) -> bool:
        floats = {dtype for dtype in self.input_dtypes if dtype is None or "float" in dtype}
        return bool(floats) and floats <= {"float32", "float64"}

    @property
    def first_calls(self) -> list[Call]:
        return [call for call in self.calls if call.number == 0]

    @property
    def later_calls(self) -> list[Call]:
        return [call for call in self.calls if call.number > 0]

    @property
    def kernel_code(self) -> set[ast.AST]:
        """The functions that a declared entry point runs."""
        events = (event for call in self.calls if call.entry.declared for event in call.events)
        return {event.receiver.data.node for event in events if event.action is Action.ENTER and event.receiver}

    def is_dormant(self, place: object) -> bool:
        """It lies in a function that no entry point was seen to call or to hand on."""
        if isinstance(place, Step):
            return (place.piece, place.row) in self._dormant_rows
        if not isinstance(place, Event):
            return False
        return place.run in self._spare_runs or (place.phase is Phase.UNCALLED and place.run not in self._handed_over)

    @cached_property
    def _dormant_rows(self) -> set[tuple[Piece, int]]:
        calls = [event for event in self.of(Action.CUSTOM, Action.OPAQUE) if not self.is_dormant(event)]
        called = {function for event in calls if (function := self.native_callee(event))}
        if not called:
            return set()

        def rows(functions: Iterable[NativeFunction]) -> set[tuple[Piece, int]]:
            return {(step.piece, step.row) for function in functions for step in self.native.inlined(function)}

        return rows(filter(self.native.is_exported, self.native.entry_points)) - rows(called)

    def is_harness(self, path: str) -> bool:
        """The file is the task's or the benchmark's, not the kernel's."""
        role = configured_role(path, self._roles) or role_by_name(path)
        return path != self.source.path and (path == self.reference or role in (Role.REFERENCE, Role.BENCHMARK))

    def settings_in(self, events: Iterable[Event]) -> list[Setting]:
        """The process-wide settings that the kernel's own files change."""
        return [setting for setting in settings_changed(events) if not self.is_harness(setting.event.path)]

    @cached_property
    def _by_action(self) -> dict[Action, list[Event]]:
        found = defaultdict(list)
        for event in self.events:
            found[event.action].append(event)
        return found

    def of(self, *actions: Action) -> list[Event]:
        return [event for action in actions for event in self._by_action[action]]

    @cached_property
    def outside_calls(self) -> list[Event]:
        """Calls that leave the repo's Python, other than tensor ops."""
        return self.of(Action.HOST, Action.OPAQUE, Action.CUSTOM)

    @cached_property
    def runs(self) -> list[list[Event]]:
        """The events of each top-level run."""
        return [list(events) for _, events in groupby(self.events, lambda event: event.run)]

    @property
    def device_functions(self) -> list[Value]:
        definitions = self._machine.definitions.values()
        return [value for value in definitions if value.kind == Kind.FUNCTION and value.data.device]

    def _built_sources(self) -> Iterator[str]:
        for event in self.outside_calls:
            if event.name.endswith(("CDLL", "LoadLibrary", "load_library")) and event.args:
                names = [text for text in texts(event.args[0], limit=20) if text.endswith(".so")]
            elif event.receiver and event.receiver.kind == Kind.EXTERNAL and event.origin & Origin.INPUT:
                names = [event.name.rpartition(".")[0]]
            else:
                continue
            for name in filter(None, names):
                yield from self.project.sources_of_binary(event.path, name)

    def _used_code(self) -> Iterator[Piece]:
        """Strings of C++ that are handed to something. One that is only defined is inert."""
        seen: set[Value] = set()
        for event in self.outside_calls:
            if not event.origin & Origin.CODE or event.op == "print":
                continue
            for value in (found for operand in event.operands for found in ancestors(operand, Origin.CODE)):
                place = self._machine.code_strings.get(value.root)
                if place is None or value.root in seen:
                    continue
                seen.add(value.root)
                site, last_line = place
                if value.data.endswith(NATIVE_SUFFIXES) and "\n" not in value.data:
                    self._native_files.update(self.project.find_sources(site.path, value.data))
                else:
                    written = self.project.python(site.path).lines[site.line - 1 : last_line]
                    self._native_files.update(self.project.included(site.path, value.data))
                    yield Piece(site.path, value.data, site.line, written)

    @cached_property
    def native(self) -> NativeSource:
        files = sorted(path for path in self.reach - set(self.unreadable) if path.endswith(NATIVE_SUFFIXES))
        attached = [Piece(self.source.path, part.text, part.first_line) for part in self.source.attachments]
        return NativeSource([*self._strings, *attached, *(Piece(path, self.project.text(path)) for path in files)])

    def native_callee(self, event: Event) -> NativeFunction | None:
        return self.native.exported_as(event.op) if event.action in (Action.CUSTOM, Action.OPAQUE) else None
