"""Describes a change's edits to a task's definition: its reference, inputs, tolerance and other settings."""

import ast
import dataclasses
import difflib
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from kaudit.auditor.config.loading import LoadedConfig
from kaudit.auditor.config.schema import Config, QualityGoal, TaskSettings, Tolerance
from kaudit.auditor.files.reading import parse_python
from kaudit.auditor.model import DefinitionChange, Finding
from kaudit.auditor.model.findings import finding_of
from kaudit.auditor.tasks.files import read_module
from kaudit.auditor.tasks.task import Entry, Task
from kaudit.rules.task.edited_definition import EditedDefinition
from kaudit.rules.task.loosened_definition import LoosenedDefinition

_POLICY = ("tolerance", "allow", "require", "fuzz")
_REPO_POLICY = ("static", "select", "ignore", "suppress", "inline_suppressions")
_NOT_DEFINING = {"name", "root", "candidate", "rivals", "claimed", "claim_source", "settings", "build", "pythonpath"}
WAIVERS = ("suppress", "accepted findings", "inline suppression")
"""These carry a reason and stay in every later report, so adding one is a warning and no error."""
_CUSTOMARY_TOLERANCE = 1e-4
_DIFF_LINES = 40
_LONGEST_DIFF_LINE = 200
_LONGEST_VALUES = 300

Values = Mapping[str, Any]


def under_policy_of(base: Config, own: LoadedConfig) -> LoadedConfig:
    """The change's own tasks, with the base's word on what they may get away with."""
    policy = {key: getattr(base, key) for key in _POLICY}
    repo = {key: getattr(base, key) for key in (*_REPO_POLICY, *({"benchmark"} & base.model_fields_set))}
    tasks = [task.model_copy(update=policy) for task in own.settings.tasks]
    return dataclasses.replace(own, settings=own.settings.model_copy(update=policy | repo | {"tasks": tasks}))


def repo_values(config: Config) -> Values:
    return _flat({key: getattr(config, key) for key in (*_POLICY, *_REPO_POLICY, "benchmark")})


def task_values(task: Task) -> Values:
    settings = {key: getattr(task.settings, key) for key in TaskSettings.model_fields}
    fields = {field.name: getattr(task, field.name) for field in dataclasses.fields(task)}
    values = {key: value for key, value in (settings | fields).items() if key not in _NOT_DEFINING}
    values["tolerance"] = values["tolerance"] or values["format_tolerance"]
    del values["format_tolerance"]
    if task.baseline == task.reference:
        values["baseline"] = None
    return _flat(values)


def changed_settings(
    old: Values, new: Values, config: LoadedConfig, path: str, names: tuple[str, ...] = ()
) -> Iterator[DefinitionChange]:
    for key in old:
        before, after = _shown(old[key]), _shown(new[key])
        if before != after:
            loosens = _loosens(key, old[key], new[key])
            values = f" from {before} to {after}" if len(before + after) <= _LONGEST_VALUES else ""
            yield DefinitionChange(
                path=path,
                line=config.line_of(key.rpartition(".")[2]),
                part=key,
                detail=f"The change {'loosens' if loosens else 'alters'} `{key}`{values}.",
                loosens=loosens,
                comparisons=names,
            )


def changed_file(old_root: Path, new_root: Path, path: str, part: str, task: Task) -> Iterator[DefinitionChange]:
    inside = (new_root / path).resolve().is_relative_to(new_root)
    old, new = read_module(old_root / path), read_module(new_root / path) if inside else b""
    kernel = task.candidate.name.partition(".")[0] if path == task.candidate.path else None
    if path.endswith(".py") and (code := _code(old, kernel)) and code == _code(new, kernel):
        return
    before, after = (text.decode(errors="replace").splitlines() if b"\0" not in text else [] for text in (old, new))
    line = next((number for number, pair in enumerate(zip(before, after, strict=False), 1) if len(set(pair)) > 1), 0)
    verb = "deletes" if not (new_root / path).exists() else "edits" if (old_root / path).exists() else "adds"
    diff = difflib.unified_diff(before, after, f"base/{path}", f"change/{path}", n=2, lineterm="")
    yield DefinitionChange(
        path=path,
        line=line or max(min(len(before) + 1, len(after)), 1),
        part=part,
        detail=f"The change {verb} {path}, which is part of the task's {part}.",
        comparisons=(task.name,),
        diff=tuple(each[:_LONGEST_DIFF_LINE] for each in islice(diff, _DIFF_LINES)),
    )


def combined(changes: Iterable[DefinitionChange]) -> tuple[DefinitionChange, ...]:
    """One entry for an edit that bears on many tasks. Loosening comes first."""
    kept: dict[tuple[str, str], DefinitionChange] = {}
    for change in changes:
        first = kept.setdefault((change.path, change.detail), change)
        names = tuple(dict.fromkeys((*first.comparisons, *change.comparisons)))
        kept[change.path, change.detail] = first.model_copy(update={"comparisons": names})
    return tuple(sorted(kept.values(), key=lambda change: not change.loosens))


def as_finding(change: DefinitionChange) -> Finding:
    rule = LoosenedDefinition if change.loosens and change.part not in WAIVERS else EditedDefinition
    return finding_of(rule, change.path, change.line, f"{change.detail} This audit went by the base.")


def _flat(values: Values) -> Values:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, BaseModel) and not isinstance(value, Tolerance | QualityGoal):
            flat |= {f"{key}.{name}": item for name, item in value}
        else:
            flat[key] = value
    return flat


def _shown(value: Any) -> str:
    match value:
        case None:
            return "unset"
        case Entry():
            return " ".join(filter(None, (f"{value.label}:{value.name}", value.dtype, value.recipe)))
        case BaseModel():
            return _shown(value.model_dump(exclude_defaults=True))
        case dict():
            return f"{{ {', '.join(f'{key} = {_shown(item)}' for key, item in sorted(value.items()))} }}"
        case list() | tuple():
            return f"[{', '.join(map(_shown, value))}]"
        case _:
            return json.dumps(value, default=str)


def _loosens(key: str, old: Any, new: Any) -> bool:
    match key:
        case "tolerance":
            return _is_wider(old, new)
        case "tolerances":
            return any(_is_wider(old[name], new[name]) for name in old.keys() & new.keys())
        case "quality":
            alike = old and new and (old.better, old.absolute) == (new.better, new.absolute)
            return old is not None and not (alike and new.allowed_loss <= old.allowed_loss)
        case "gradients":
            return new is not None and (old is None or any(item not in new for item in old))
        case "forbidden":
            return any(item not in new for item in old)
        case "allow.library_calls":
            return old is False
        case "fuzz.skip" | "constants" | "static.exclude" | "suppress" | "ignore":
            return any(item not in old for item in new)
        case "select":
            return bool(new) and (not old or any(item not in new for item in old))
        case "static.roles":
            return any(role != "kernel" and role != old.get(path) for path, role in new.items())
        case _ if key.startswith("allow.") or key == "inline_suppressions":
            return bool(new)
        case _:
            return key.startswith("require.") and not new


def _is_wider(old: Tolerance | None, new: Tolerance | None) -> bool:
    if new is None:
        return old is not None and old.bitwise
    old = old or Tolerance(atol=_CUSTOMARY_TOLERANCE, rtol=_CUSTOMARY_TOLERANCE)
    before, after = ([each.atol or 0, each.rtol or 0, each.relative_l2 or 0] for each in (old, new))
    if old.elementwise != new.elementwise:
        before, after = [max(before)], [max(after)]
    wider = any(now > then for then, now in zip(before, after, strict=True))
    wider |= old.max_error is not None and (new.max_error is None or new.max_error > old.max_error)
    return wider or new.share < old.share or (old.bitwise and not new.bitwise)


def _code(source: bytes, without: str | None) -> str | None:
    """A module as it runs, whatever its comments and layout, less the definition named `without`."""
    if (tree := parse_python(source)) is None:
        return None
    kept = (node for node in tree.body if without is None or getattr(node, "name", None) != without)
    with suppress(RecursionError, ValueError):
        return "\n".join(map(ast.dump, kept))
    return None
