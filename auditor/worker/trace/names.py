"""Names for arms whose callee's own name says too little, as `torch.Sequential` does."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from kaudit.auditor.ipc.traces import Arm, Call
from kaudit.auditor.worker.trace.stacks import Stacks

_LARGEST_TABLE = 100


def variable_holding(value: Any, stacks: Stacks) -> str | None:
    """Its key in a table, or else its outermost variable, since a helper calls every arm `f`."""
    scopes = [scope for frame, _ in reversed(list(stacks.frames())) for scope in (frame.f_globals, frame.f_locals)]
    named = [(name, each) for scope in scopes for name, each in list(scope.items()) if not name.startswith("_")]
    tables = (each for _, each in named if type(each) is dict and len(each) <= _LARGEST_TABLE)
    found = (name for name, each in (*(item for table in tables for item in table.items()), *named) if each is value)
    return next((name[:100] for name in found if isinstance(name, str)), None)


def told_apart(arms: Sequence[Arm], variables: Mapping[str, str | None]) -> Iterator[Arm]:
    """Arms of one name on like inputs are given their variables' names, or else the switches that differ."""
    namesakes: dict[object, dict[str, Arm]] = defaultdict(dict)
    for arm in arms:
        namesakes[_look(arm)].setdefault(_subject(arm).key, arm)
    namers: tuple[Callable[[Arm, list[Arm]], str | None], ...] = (
        lambda arm, _: variables.get(_subject(arm).key),
        _with_arguments,
        lambda arm, group: f"{arm.name} #{[_subject(each).key for each in group].index(_subject(arm).key) + 1}",
    )
    for arm in arms:
        group = list(namesakes[_look(arm)].values())
        name = variables.get(arm.marker.key) if arm.is_model and arm.marker.callee.library else None
        if len(group) > 1:
            namer = next(each for each in namers if len({each(one, group) for one in group} - {None}) == len(group))
            name = namer(arm, group)
        yield arm.model_copy(update={"name": name}) if name else arm


def _subject(arm: Arm) -> Call:
    """The call that names it. An arm may begin with torch's own, such as a `clone` of its input."""
    return next((call for call in arm.program if not call.callee.library), arm.marker)


def _look(arm: Arm) -> object:
    """Calls that differ in a number, such as a `k` or a `dim`, are points of a sweep and do different work."""
    template: Any = _subject(arm).template
    if template is None:
        numbers = [_subject(arm).key.rpartition("(")[2]]
    else:
        numbers = [value for _, value in template if type(value) in (int, float)]
    return arm.name, arm.label, arm.point, *numbers, *((each.shape, each.dtype) for each in arm.inputs)


def _with_arguments(arm: Arm, group: list[Arm]) -> str:
    templates: list[Any] = [_subject(each).template or [] for each in (arm, *group)]
    own = [entry for entry in templates[0] if not all(entry in other for other in templates)]
    return f"{arm.name}({', '.join(f'{key}={value!r}' if key else repr(value) for key, value in own)})"[:200]
