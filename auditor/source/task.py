"""Facts about a problem's definition: its inputs, and what its reference does with them."""

from __future__ import annotations

import posixpath
import re
from functools import cached_property, lru_cache

from kaudit.auditor.source.files import UnreadableError
from kaudit.auditor.source.flow.events import Event, Phase
from kaudit.auditor.source.flow.interpreter import Interpreter
from kaudit.auditor.source.flow.values import Kind, Value, unknown
from kaudit.auditor.source.parsing import PythonSource
from kaudit.auditor.source.project import Project
from kaudit.auditor.source.roles import Role, role_by_name

MAX_SIBLINGS_READ = 16
MAX_ARGUMENTS = 32
_GENERATOR = re.compile(r"^def (?!get_init_)(\w*inputs?)\(", re.MULTILINE)


def sample_inputs(machine: Interpreter, module: Value) -> tuple[Value, ...]:
    """What the module's input generator returns, one value an argument."""
    machine.begin(Phase.UNCALLED)
    slots = module.own_slots()
    names = ["get_inputs"] if "get_inputs" in slots else _GENERATOR.findall(machine.source.text)
    if len(names) != 1 or names[0] not in slots:
        return ()
    made = machine.call(machine.resolved(slots[names[0]]), (), {"**": unknown()})
    if made.kind != Kind.SEQUENCE or names == ["generate_input"]:
        # GPU MODE hands the kernel everything as one argument.
        return (made,)
    # An item that is made in a loop stands for one argument an iteration.
    repeated = [item for item in made.items()[len(made.parts) :] if item.event and item.event.loops]
    counts = [min(item.event.loops[-1].count or 1, MAX_ARGUMENTS) for item in repeated if item.event]
    return (*made.parts, *(item for item, count in zip(repeated, counts, strict=True) for _ in range(count)))


def find_reference(project: Project, kernel: str, configured: tuple[str, ...]) -> str | None:
    """The one file that defines the inputs of this kernel, if there is no doubt about which it is."""
    beside = _by_folder(configured).get(posixpath.dirname(kernel), [])
    siblings = project.files_beside(kernel, ".py")
    for group in (beside, _named_as_references(siblings), siblings, configured):
        # One more may be the kernel itself, and another shows that the limit is passed.
        others = [path for path in group[: MAX_SIBLINGS_READ + 2] if path != kernel]
        if len(others) <= MAX_SIBLINGS_READ:
            found = [path for path in others if _defines_inputs(project, path)]
            if len(found) == 1:
                return found[0]
    return None


@lru_cache(maxsize=1)
def _by_folder(paths: tuple[str, ...]) -> dict[str, list[str]]:
    folders: dict[str, list[str]] = {}
    for path in paths:
        folders.setdefault(posixpath.dirname(path), []).append(path)
    return folders


@lru_cache(maxsize=16)
def _named_as_references(paths: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(path for path in paths if role_by_name(path) is Role.REFERENCE)


def _defines_inputs(project: Project, path: str) -> bool:
    try:
        return bool(_GENERATOR.search(project.text(path))) and "ModelNew" not in project.python(path).top_level_names
    except UnreadableError:
        return False


class TaskFacts:
    def __init__(self, project: Project, source: PythonSource) -> None:
        self._machine = Interpreter(project, source, as_script=False)
        self._module = self._machine.module_at(source.path, "reference")
        self.inputs = sample_inputs(self._machine, self._module)

    @cached_property
    def reference_events(self) -> list[Event]:
        """What building the reference and calling it on the task's own inputs does."""
        machine, slots = self._machine, self._module.own_slots()
        start, target = len(machine.events), slots.get("Model") or slots.get("ref_kernel")
        if target is None or not self.inputs:
            return []
        machine.begin(Phase.SETUP)
        if target.kind == Kind.CLASS:
            made = machine.call(slots["get_init_inputs"], (), {}) if "get_init_inputs" in slots else unknown()
            target = machine.instantiate(target, made.parts if made.kind == Kind.SEQUENCE else (), {"**": unknown()})
        machine.begin(Phase.CALL)
        machine.call(target, self.inputs, {})
        return machine.events[start:]
