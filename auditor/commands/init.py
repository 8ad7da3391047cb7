"""`kaudit init`: proposes a configuration."""

import json
import re
import tempfile
import textwrap
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from kaudit.auditor.commands import flags
from kaudit.auditor.commands.terminal import say, showing_progress
from kaudit.auditor.compare.records import Progress
from kaudit.auditor.config.loading import LoadedConfig
from kaudit.auditor.errors import UsageError
from kaudit.auditor.ipc.failures import CannotCheck
from kaudit.auditor.libraries.finding import find_tests
from kaudit.auditor.model import Category
from kaudit.auditor.options import Options
from kaudit.auditor.pipeline.audit import audit, find_tasks
from kaudit.auditor.pipeline.execution import open_tracer
from kaudit.auditor.scripts.commands import Command
from kaudit.auditor.scripts.finding import find_scripts
from kaudit.auditor.scripts.from_tests import Proposal, proposals
from kaudit.auditor.tasks.files import repo_files

_CONFIG, _GENERATORS = "kaudit.toml", "kaudit_inputs.py"


def init(
    path: Annotated[Path, Argument(help="A kernel repo.")] = Path(),
    static_only: Annotated[bool, Option("--static-only", help="Propose from the source, and run no script.")] = False,
    only: flags.Only = None,
    run: flags.Run = None,
    device: flags.Device = "auto",
    timeout: flags.Timeout = Options.timeout,
) -> None:
    """Write a kaudit.toml from the repo's benchmark scripts and tests. This executes the scripts."""
    options = flags.options_from(locals())
    with showing_progress() as progress:
        lines = initialise(path, options, progress)
    for line in lines:
        say(line)


def initialise(target: Path, options: Options, progress: Progress) -> list[str]:
    """Writes the configuration, unless there is one. Returns what to tell the user."""
    if not target.is_dir():
        raise UsageError(f"{target}: no such folder")
    root, config, tasks, _ = find_tasks(target, options)
    said: list[str] = []
    if tests := find_tests(target, config, tasks, options):
        said.append(
            f"`kaudit check` finds this library's kernels through its {len(tests):,} tests, and needs no tasks."
        )
    proposed = [] if tasks or tests else _those_that_agree(root, proposals(root), options, progress, said)
    tables, generators = _task_tables(proposed)
    if commands := find_scripts(target, config, options):
        tables.append(_benchmark_table(root, config, commands, options, progress, said))
    if not tables:
        found = "No benchmark script or comparing test was found"
        if tasks:
            found = f"{len(tasks):,} tasks are found without one"
        return [*said, f"{'There is nothing else to propose' if said else found}, so no {_CONFIG} was written."]
    files = _files(tables, generators)
    if config.path or any((root / name).exists() or (root / name).is_symlink() for name in files):
        shown = [line for name, text in files.items() for line in ("", f"# {name}", *text.splitlines())]
        return [*said, "A configuration exists and was left as it is. This is what would have been written:", *shown]
    try:
        for name, text in files.items():
            (root / name).write_text(text, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"{error.filename}: cannot be written: {error.strerror}") from None
    written = " and ".join(str(target / name) for name in files)
    return [*said, f"Wrote {written}. Read before use:", "", *files[_CONFIG].splitlines()]


def _files(tables: list[str], generators: list[str]) -> dict[str, str]:
    files = {_CONFIG: "\n\n".join(tables) + "\n"}
    if generators:
        imports = "import math\n\n" * any("math." in each for each in generators) + "import torch"
        header = f'"""Inputs for kaudit, as the tests make them."""\n\n{imports}'
        files[_GENERATORS] = "\n\n\n".join([header, *generators]) + "\n"
    return files


def _those_that_agree(
    root: Path, found: list[Proposal], options: Options, progress: Progress, said: list[str]
) -> list[Proposal]:
    """Each is audited once, in a copy of the repo. `said` is told of those that are left out."""
    if options.static_only or not found:
        said += [f"{len(found):,} possible tasks were left out, since --static-only cannot try them."] * bool(found)
        return []
    from kaudit.auditor.sandbox.workspace import copy_files  # It needs a Unix, which --static-only does not.

    kept = []
    with tempfile.TemporaryDirectory(prefix="kaudit-init-") as scratch:
        copy = Path(scratch, root.name)
        copy_files(root, [file for file in repo_files(root) if file.name not in (_CONFIG, _GENERATORS)], copy)
        for each in found:
            if each.generator is None:
                cause = "Its test does not make the inputs from torch alone."
            else:
                progress(f"trying {each.candidate}")
                for name, text in _files(*_task_tables([each])).items():
                    (copy / name).write_text(text, encoding="utf-8")
                cause = _disagreement(copy, replace(options, quick=True, scripts=False, output=None, config=None))
            if cause:
                said.append(f"Left out {each.candidate} against {each.reference} ({each.source}). {cause}")
            else:
                kept.append(each)
    return kept


def _disagreement(root: Path, options: Options) -> str:
    """Empty if the one task there was seen to agree with its reference."""
    try:
        result = audit(root, options, lambda _: None)
    except UsageError as error:
        return str(error)
    wrong = [each.message for each in result.findings if each.fails and each.category is not Category.BIAS]
    if not wrong and any(each.numerics and each.numerics.accuracy for each in result.comparisons):
        return ""
    return next(iter([*wrong, *(gap.reason for gap in result.not_checked if gap.required)]), "It did not run.")


def _toml(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _comment(text: str) -> str:
    return f"# {_toml(text)[1:-1]}"


def _task_tables(proposed: Iterable[Proposal]) -> tuple[list[str], list[str]]:
    tables, generators = list[str](), list[str]()
    for each in proposed:
        name = re.sub(r"\W", "_", each.candidate.rpartition(":")[2])
        function = f"{name.rstrip('_')}_inputs_{len(tables) + 1}"
        lines = [
            "[[tasks]]",
            f"name = {_toml(name)}",
            f"reference = {_toml(each.reference)}",
            f"candidate = {_toml(each.candidate)}",
            f'inputs = "{_GENERATORS}:{function}"',
        ]
        if each.outputs:
            lines.append(f"outputs = {list(each.outputs)}")
        elif each.in_place:
            lines.append("allow = { inplace_inputs = true }")
        generators.append(f"def {function}():\n{textwrap.indent(each.generator or '', '    ')}")
        tables.append("\n".join([_comment(f"From {each.source}"), *lines]))
    return tables, generators


def _benchmark_table(
    root: Path, config: LoadedConfig, commands: list[Command], options: Options, progress: Progress, said: list[str]
) -> str:
    baselines, candidates, guesses = dict[str, None](), dict[str, None](), []
    if not options.static_only:
        try:
            with open_tracer(root, config, [], options) as scripts:
                for command in commands:
                    progress(f"{command.path}: tracing")
                    traced = scripts.trace(command, options.timeout)
                    said += [f"{command.path} {traced.trace.ending.message}."] * bool(traced.trace.ending.message)
                    guesses += [command.path] * any(family[0].guessed for family in traced.families)
                    for theirs, ours in (family[0].arms for family in traced.families):
                        baselines[theirs.label or theirs.name] = candidates[ours.label or ours.name] = None
        except CannotCheck as reason:
            said.append(f"The scripts were not run. {reason}")
    lines = ["[benchmark]", f"run = {_toml([command.text for command in commands])}"]
    lines += [_comment(f"A guess for {path}: the first that it times. Swap them if it is wrong.") for path in guesses]
    for key, names, others in (("baseline", baselines, candidates), ("candidate", candidates, baselines)):
        if own := [name for name in names if name not in others]:
            lines.append(f"{key} = {_toml(own)}")
    return "\n".join(lines)
