"""Finds and reads the configuration, and explains any mistake in it."""

import difflib
import os
import re
import tomllib
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from kaudit.auditor.config.schema import Config, Section, TaskSettings
from kaudit.auditor.errors import UsageError
from kaudit.auditor.files.reading import read_text

_MISNAMED = re.compile(r"\.?kaudit\.toml(\.txt|\.rtf| )?", re.IGNORECASE)
_SLIPS = {
    r"^(<{7}|>{7}) ": "It holds the markers of a merge conflict",
    r"^\s*```": "It holds a Markdown code fence",
    r'^[^#\n]*"[^"\n]*\\[^"\\\n]': "A backslash in double quotes starts an escape; write paths with /",
    r"=\s*(True|False)\b": "Write true and false in lower case",
    r"^\s*[\w.]+:\s": "Write `key = value`, not `key: value`",
    r"^\s*[\w.]+\s*=\s*(?!true|false|inf|nan)[A-Za-z_]": "Text needs quotes",
}


@dataclass(frozen=True)
class LoadedConfig:
    settings: Config
    path: Path | None = None
    text: str = ""

    def line_of(self, key: str) -> int:
        found = re.search(rf"^[^#\n]*\b{re.escape(key)}\b", self.text, re.MULTILINE)
        return self.text.count("\n", 0, found.end()) + 1 if found else 1

    def error(self, key: str, problem: str) -> UsageError:
        return UsageError(f"{self.path}:{self.line_of(key)}: {problem}")


def load_config(root: Path, chosen: Path | None = None) -> LoadedConfig:
    """Read `chosen`, else `kaudit.toml` in `root`, else `[tool.kaudit]` in its `pyproject.toml`."""
    path = chosen or _own_file(root)
    if path is None:
        return LoadedConfig(Config())
    text = read_text(path)
    is_pyproject = path.name == "pyproject.toml"
    if is_pyproject and chosen is None and "kaudit" not in text:
        return LoadedConfig(Config())
    try:
        table = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{path}: not valid TOML: {error}{_hint(text)}") from None
    tools = table.get("tool")
    if isinstance(tools, dict) and "kaudit" in tools and (is_pyproject or len(table) == 1):
        table = tools["kaudit"]
    elif not is_pyproject and list(table) == ["kaudit"]:
        table = table["kaudit"]
    elif is_pyproject:
        if chosen is not None:
            raise UsageError(f"{path}: there is no [tool.kaudit] table")
        return LoadedConfig(Config())
    try:
        return LoadedConfig(Config.model_validate(table), path, text)
    except ValidationError as error:
        problems = error.errors()
        # A misspelt key often causes the other errors.
        first = next((p for p in problems if p["type"] == "extra_forbidden"), problems[0])
        raise LoadedConfig(Config(), path, text).error(*_explain(first)) from None


def with_pythonpath(config: LoadedConfig, root: Path, folders: Sequence[Path]) -> LoadedConfig:
    """`--pythonpath` comes before the configured folders. Each is named from the repo's root, or from here."""
    first = []
    for folder in folders:
        found = [each.resolve() for each in (root / folder, folder) if each.is_dir()]
        if not (inside := [each for each in found if each.is_relative_to(root.resolve())]):
            raise UsageError(f"--pythonpath {folder}: there is no such folder inside {root}")
        first.append(inside[0].relative_to(root.resolve()).as_posix())

    def extended(settings: TaskSettings) -> Any:
        return settings.model_copy(update={"pythonpath": [*first, *settings.pythonpath]})

    tasks = [extended(task) if "pythonpath" in task.model_fields_set else task for task in config.settings.tasks]
    return replace(config, settings=extended(config.settings).model_copy(update={"tasks": tasks})) if first else config


def _own_file(root: Path) -> Path | None:
    """A file that is nearly the configuration is an error, since passing over it would change the policy unseen."""
    if os.path.lexists(path := root / "kaudit.toml"):
        if not path.is_file():
            raise UsageError(f"{path}: it is {'a folder' if path.is_dir() else 'a broken link, or no regular file'}")
        return path
    with suppress(OSError):
        for other in sorted(root.iterdir()):
            if _MISNAMED.fullmatch(other.name):
                raise UsageError(f"{other}: the configuration must be in a file named exactly kaudit.toml")
    return path if (path := root / "pyproject.toml").is_file() else None


def _hint(text: str) -> str:
    """The likely cause of a syntax error."""
    if text.startswith("{\\rtf"):
        return ". It was saved as rich text; save it as plain text"
    if pasted := re.search(r"[\u00a0\u200b\u2018\u2019\u201c\u201d\ufeff]", re.sub(r"#.*", "", text)):
        return f". It holds a {unicodedata.name(pasted[0]).lower()}, as pasted text often does"
    return next((f". {hint}" for pattern, hint in _SLIPS.items() if re.search(pattern, text, re.MULTILINE)), "")


def _explain(problem: ErrorDetails) -> tuple[str, str]:
    """The key to point at, and what is wrong with it."""
    names = [part for part in problem["loc"] if isinstance(part, str)]
    key = names[-1] if names else "kaudit"
    dotted = ".".join(names) or "tool.kaudit"
    if problem["type"] != "extra_forbidden":
        cause = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "model_type":
            cause = "must be a table, such as { atol = 1e-4 }" if key == "tolerance" else "must be a table"
        elif problem["type"] == "list_type" and key in ("tasks", "suppress"):
            cause = f"each needs a header in double brackets, [[{key}]]"
        elif problem["type"] == "missing":
            key, cause = names[0], "it is missing"
        elif problem["type"] in ("bool_type", "float_type") and isinstance(problem["input"], str):
            cause += ", without quotes"
        shown = "" if isinstance(problem["input"], dict) else f" (got {problem['input']!r:.60})"
        return key, f"`{dotted}`: {cause[0].lower()}{cause[1:]}{shown}"
    known = list(_keys(Config))
    section = ".".join(name for name in names[:-1] if name != "tasks")
    spellings = {path.replace(".", "_"): path for path in known} | {path.rpartition(".")[2]: path for path in known}
    close = difflib.get_close_matches(key.lower().replace("-", "_"), spellings, n=1)
    if close:
        meant = spellings[close[0]]
        hint = f"did you mean `{meant}`?"
        if section and "." not in meant:
            hint += f" It belongs above the [{section}] header."
        return key, f"unknown key `{dotted}`; {hint}"
    beside = [path.rpartition(".")[2] for path in known if path.rpartition(".")[0] == section]
    return key, f"unknown key `{dotted}`; the keys here are {', '.join(beside)}"


def _keys(section: type[Section], prefix: str = "") -> Iterator[str]:
    for name, field in section.model_fields.items():
        yield prefix + name
        kinds: tuple[Any, ...] = (field.annotation, *get_args(field.annotation))
        for kind in kinds if name != "tasks" else ():
            if isinstance(kind, type) and issubclass(kind, Section):
                yield from _keys(kind, f"{name}.")


def config_path(root: Path, config: LoadedConfig) -> str:
    return Path(os.path.relpath(config.path.resolve(), root)).as_posix() if config.path else "kaudit.toml"
