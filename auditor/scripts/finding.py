"""Decides which benchmark scripts to run. Executes nothing."""

import ast
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from kaudit.auditor.config.loading import LoadedConfig
from kaudit.auditor.errors import UsageError
from kaudit.auditor.model import Finding
from kaudit.auditor.options import Options
from kaudit.auditor.scripts.commands import Command, parse_command
from kaudit.auditor.scripts.launchers import BLOCKING, Launchers
from kaudit.auditor.source.cells import code_cells
from kaudit.auditor.source.roles import Role, configured_role, matches
from kaudit.auditor.tasks.files import parse_module, read_module, repo_files
from kaudit.rules.bias.missing_sync import MissingSync

_TIMES = re.compile(
    rb"perf_counter|elapsed_time|do_bench|timeit|utils\.benchmark|import benchmark|monotonic|process_time|time_ns"
    rb"|time\.time\(|from time import|profiler|perf_report"
)
_USES_TENSORS = re.compile(rb"\b(torch|triton|numpy)\b")
_BENCHMARK_TEST = re.compile(rb"def test\w*\([^)]*\bbenchmark\b")
_TIMING_MAGIC = re.compile(rb"%time")
_NEVER = re.compile(r"test_.*|.*_test|conftest|setup|conf|__init__")
_LOOKS_LIKE_ONE = re.compile(r"bench|perf|speed|timing", re.IGNORECASE)
_IMPORTED = re.compile(rb"^[ \t]*(?:from|import)[ \t]+([\w.]+)", re.MULTILINE)


def is_chosen(options: Options, *names: str) -> bool:
    return not options.only or any(matches(name, glob) for name in names for glob in options.only)


def find_scripts(target: Path, config: LoadedConfig, options: Options) -> list[Command]:
    if not options.scripts:
        return []
    root = (target if target.is_dir() else target.parent).resolve()
    if _are_given(config, options):
        given = [replace(each, position=number) for number, each in enumerate(_given(root, config, options))]
        found = [replace(each, peers=tuple(peer for peer in given if peer != each)) for each in given]
    else:
        files = _files_beside(target, options)
        launchers = Launchers(files)
        found = [replace(each, env=launchers.env_for(each.path)) for each in _by_content(root, config, files)]
    return [each for each in found if is_chosen(options, each.path) and (target.is_dir() or each.path == target.name)]


def _are_given(config: LoadedConfig, options: Options) -> bool:
    return bool(options.run) or config.settings.benchmark.run is not None


def _files_beside(target: Path, options: Options) -> list[Path]:
    skip = [options.output.resolve()] if options.output else []
    return list(repo_files(target.resolve(), skip) if target.is_dir() else target.parent.resolve().glob("*"))


def without_blocked_launches(
    findings: Iterable[Finding], target: Path, config: LoadedConfig, options: Options
) -> tuple[Finding, ...]:
    """The scan reads one file at a time, so it does not know that a script's command makes each launch wait."""
    findings = tuple(findings)
    if all(each.rule != MissingSync.id for each in findings):
        return findings
    # Finding the scripts reads every file again, and only their commands matter here.
    may_block = _are_given(config, options) or Launchers(_files_beside(target, options)).may_block
    commands = find_scripts(target, config, replace(options, scripts=True, only=())) if may_block else []

    def is_blocked(path: str) -> bool:
        # A file that is no script holds helpers, which any of them may call.
        callers = [each for each in commands if each.path == path] or commands
        envs = [config.settings.env | each.env for each in callers] or [config.settings.env]
        return path.endswith((".py", ".ipynb")) and all(env.get(BLOCKING) == "1" for env in envs)

    return tuple(each for each in findings if each.rule != MissingSync.id or not is_blocked(each.path))


def _given(root: Path, config: LoadedConfig, options: Options) -> Iterator[Command]:
    for text in dict.fromkeys(options.run or config.settings.benchmark.run or ()):
        try:
            yield parse_command(text, root, config.settings.pythonpath)
        except ValueError as error:
            cause = f"{str(error)[0].lower()}{str(error)[1:]} (in {text!r})"
            refusal = UsageError(f"--run: {cause}") if options.run else config.error("run", f"`benchmark.run`: {cause}")
            raise refusal from None


def _by_content(root: Path, config: LoadedConfig, files: Sequence[Path]) -> Iterator[Command]:
    static = config.settings.static
    sources = {file: read_module(file) for file in files if file.suffix == ".py" and not file.is_symlink()}
    for file in (each for each in files if each.suffix == ".ipynb" and not each.is_symlink()):
        sources[file] = "\n".join(cell.code for cell in code_cells(read_module(file))).encode(errors="replace")
    timers = {file.stem.encode() for file, source in sources.items() if _TIMES.search(source)}
    for file, source in sources.items():
        path = file.relative_to(root).as_posix()
        role = configured_role(path, static.roles)
        if role is Role.OTHER or (role is not Role.BENCHMARK and any(matches(path, glob) for glob in static.exclude)):
            continue
        if file.suffix == ".ipynb":
            times = _TIMES.search(source) or _TIMING_MAGIC.search(source)
            if role is Role.BENCHMARK or (times and _USES_TENSORS.search(source) and "train" not in file.stem.lower()):
                yield Command(path, (path,))
            continue
        if _BENCHMARK_TEST.search(source):
            yield Command(path, ("-m", "pytest", path))
            continue
        if role is not Role.BENCHMARK:
            named = _LOOKS_LIKE_ONE.search(path)
            # A training script reads a clock to log its progress.
            if _NEVER.fullmatch(file.stem) or (not named and "train" in file.stem.lower()):
                continue
            imports_timer = any(name.rpartition(b".")[2] in timers for name in _IMPORTED.findall(source))
            if not ((_TIMES.search(source) and (named or _USES_TENSORS.search(source))) or (named and imports_timer)):
                continue
        if _does_something(file):
            yield Command(path, (path,))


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
