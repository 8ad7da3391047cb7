"""Decides which benchmark scripts to run. Executes nothing."""

import ast
import os
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from kaudit.auditor.config.loading import LoadedConfig
from kaudit.auditor.options import Options
from kaudit.auditor.source.roles import Role, configured_role, matches
from kaudit.auditor.tasks.files import parse_module, read_module, repo_files

_TIMES = re.compile(
    rb"perf_counter|elapsed_time|do_bench|timeit|utils\.benchmark|import benchmark|monotonic|process_time|time_ns"
    rb"|time\.time\(|from time import|profiler|perf_report"
)
_USES_TENSORS = re.compile(rb"\b(torch|triton)\b")
_NEVER = re.compile(r"test_.*|.*_test|conftest|setup|conf|__init__")
_LOOKS_LIKE_ONE = re.compile(r"bench|perf|speed|timing", re.IGNORECASE)
_IMPORTED = re.compile(rb"^[ \t]*(?:from|import)[ \t]+([\w.]+)", re.MULTILINE)


@dataclass(frozen=True)
class Command:
    path: str
    words: tuple[str, ...]
    """What follows `python`."""
    env: dict[str, str] = field(default_factory=dict)

    @property
    def stem(self) -> str:
        """What the names of its comparisons start with."""
        return self.path.removesuffix(".py")

    @property
    def text(self) -> str:
        return shlex.join([*(f"{key}={value}" for key, value in self.env.items()), "python", *self.words])


def is_chosen(options: Options, *names: str) -> bool:
    return not options.only or any(matches(name, glob) for name in names for glob in options.only)


def find_scripts(target: Path, config: LoadedConfig, options: Options) -> list[Command]:
    if not options.scripts:
        return []
    root = (target if target.is_dir() else target.parent).resolve()
    if config.settings.benchmark.run is not None:
        found = [_parsed(text, root, config) for text in config.settings.benchmark.run]
    else:
        found = [Command(path, (path,)) for path in _by_content(root, config, options, target)]
    return [each for each in found if is_chosen(options, each.path) and (target.is_dir() or each.path == target.name)]


def _parsed(text: str, root: Path, config: LoadedConfig) -> Command:
    def refuse(cause: str) -> Exception:
        return config.error("run", f"`benchmark.run`: {cause} (in {text!r})")

    try:
        words = shlex.split(text.replace("\\", "/"))
    except ValueError as error:
        raise refuse(str(error).lower()) from None
    env = {}
    while words and re.match(r"\w+=", words[0]):
        key, _, env[key] = words.pop(0).partition("=")
    words = words[1:] if words and re.fullmatch(r"(.*/)?python[\d.]*", words[0]) else words
    words = words[1:] if words[:1] == ["-u"] else words
    if {"|", "&&", ";", ">", "||"} & set(words):
        raise refuse("there is no shell; give one Python command")
    if words[:1] == ["-m"] and len(words) > 1:
        stem = words[1].replace(".", "/")
        folders = (".", *config.settings.pythonpath)
        paths = [f"{folder}/{stem}{ending}" for folder in folders for ending in (".py", "/__main__.py")]
    elif words and words[0].endswith(".py"):
        paths, words[0] = [words[0]], os.path.normpath(words[0])
    else:
        raise refuse("it must be a Python script or `python -m module`, with any arguments")
    for path in paths:
        if not Path(path).is_absolute() and (file := (root / path).resolve()).is_relative_to(root) and file.is_file():
            return Command(os.path.normpath(path), tuple(words), env)
    raise refuse(f"there is no {os.path.normpath(paths[0])} inside the audited folder")


def _by_content(root: Path, config: LoadedConfig, options: Options, target: Path) -> Iterator[str]:
    static = config.settings.static
    files = (
        repo_files(root, [options.output.resolve()] if options.output else []) if target.is_dir() else root.glob("*")
    )
    sources = {file: read_module(file) for file in files if file.suffix == ".py" and not file.is_symlink()}
    timers = {file.stem.encode() for file, source in sources.items() if _TIMES.search(source)}
    for file, source in sources.items():
        path = file.relative_to(root).as_posix()
        role = configured_role(path, static.roles)
        if role is not Role.BENCHMARK:
            if role is Role.OTHER or _NEVER.fullmatch(file.stem) or any(matches(path, glob) for glob in static.exclude):
                continue
            named = _LOOKS_LIKE_ONE.search(path)
            if not named and "train" in file.stem.lower():
                continue  # It reads a clock to log its progress.
            imports_timer = any(name.rpartition(b".")[2] in timers for name in _IMPORTED.findall(source))
            if not ((_TIMES.search(source) and (named or _USES_TENSORS.search(source))) or (named and imports_timer)):
                continue
        if _does_something(file):
            yield path


def _does_something(file: Path) -> bool:
    """Whether running it would do more than define things. A module of timing helpers does not."""

    def acts(statement: ast.stmt) -> bool:
        if isinstance(statement, ast.Expr):
            call = statement.value
            sets_up = r"sys\.|os\.|torch\.|warnings\.|logging\."
            return isinstance(call, ast.Call) and not re.match(sets_up, ast.unparse(call.func))
        if isinstance(statement, ast.If):
            return "__main__" in ast.unparse(statement.test) or any(map(acts, statement.body))
        return isinstance(statement, ast.For | ast.While | ast.With)

    return any(map(acts, parse_module(file).body))
