"""Finds and reads the configuration, and words its errors."""

import codecs
import difflib
import re
import tomllib
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from kaudit.auditor.config.schema import Config, Section
from kaudit.auditor.errors import UsageError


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
    path = chosen or next((p for p in (root / "kaudit.toml", root / "pyproject.toml") if p.is_file()), None)
    if path is None:
        return LoadedConfig(Config())
    text = _read(path)
    is_pyproject = path.name == "pyproject.toml"
    if is_pyproject and chosen is None and "kaudit" not in text:
        return LoadedConfig(Config())
    try:
        table = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        pasted = re.search(r"[\u00a0\u200b\u2018\u2019\u201c\u201d]", text)
        hint = f". It holds a {unicodedata.name(pasted[0]).lower()}, as pasted text often does" if pasted else ""
        raise UsageError(f"{path}: not valid TOML: {error}{hint}") from None
    tools = table.get("tool")
    if isinstance(tools, dict) and "kaudit" in tools and (is_pyproject or len(table) == 1):
        table = tools["kaudit"]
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


def _read(path: Path) -> str:
    try:
        data = path.read_bytes()
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return re.sub(r"\r\n?", "\n", data.decode("utf-16" if wide else "utf-8-sig"))
    except OSError as error:
        raise UsageError(f"{path}: cannot be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise UsageError(f"{path}: not UTF-8 at byte {error.start}; save it as UTF-8") from None


def _explain(problem: ErrorDetails) -> tuple[str, str]:
    """The key to point at, and what is wrong with it."""
    names = [part for part in problem["loc"] if isinstance(part, str)]
    key = names[-1] if names else "kaudit"
    dotted = ".".join(names) or "tool.kaudit"
    if problem["type"] != "extra_forbidden":
        cause = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "model_type":
            cause = "must be a table, such as { atol = 1e-4 }" if key == "tolerance" else "must be a table"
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
