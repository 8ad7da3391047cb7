"""`--list` and `kaudit init`: what a repo holds that could be audited."""

import json
import re
import textwrap
from collections.abc import Iterable
from pathlib import Path

from kaudit.auditor.audit import find_tasks
from kaudit.auditor.config.loading import LoadedConfig
from kaudit.auditor.errors import UsageError
from kaudit.auditor.execution import chosen_tasks, open_tracer
from kaudit.auditor.harness.failures import CannotCheck
from kaudit.auditor.options import Options
from kaudit.auditor.stages.observed import Progress
from kaudit.auditor.stages.scripts.finding import Command, find_scripts
from kaudit.auditor.stages.scripts.from_tests import Proposal, proposals

_CONFIG, _GENERATORS = "kaudit.toml", "kaudit_inputs.py"


def listing(target: Path, options: Options) -> list[str]:
    if options.base is not None:
        raise UsageError(
            "--list does not go with --base; --base with --static-only names the tasks that a change spares"
        )
    _, config, tasks, _ = find_tasks(target, options)
    lines = [f"task    {task.name}" for task in chosen_tasks(tasks, options)]
    lines += [
        f"script  {each.path}" + f"  ({each.text})" * (each.line != (each.path,))
        for each in find_scripts(target, config, options)
    ]
    return lines or ["There is no task and no benchmark script."]


def initialise(target: Path, options: Options, progress: Progress) -> list[str]:
    """Writes the configuration, unless there is one. Returns what to tell the user."""
    if not target.is_dir():
        raise UsageError(f"{target}: no such folder")
    root, config, tasks, _ = find_tasks(target, options)
    proposed = [] if tasks else proposals(root)
    tables, generators = _task_tables(proposed)
    said: list[str] = []
    if commands := find_scripts(target, config, options):
        tables.append(_benchmark_table(root, config, commands, options, progress, said))
    if not tables:
        found = (
            f"{len(tasks):,} tasks are found without one"
            if tasks
            else "No benchmark script or comparing test was found"
        )
        return [f"{found}, so no {_CONFIG} was written."]
    files = {_CONFIG: "\n\n".join(tables) + "\n"}
    if generators:
        files[_GENERATORS] = (
            "\n\n\n".join(['"""Inputs for kaudit, as the tests make them."""\n\nimport torch', *generators]) + "\n"
        )
        files[_GENERATORS] = files[_GENERATORS].replace(
            "import torch", "import math\n\nimport torch", "math." in files[_GENERATORS]
        )
    if config.path or any((root / name).exists() or (root / name).is_symlink() for name in files):
        shown = [line for name, text in files.items() for line in ("", f"# {name}", *text.splitlines())]
        return [*said, "A configuration exists and was left as it is. This is what would have been written:", *shown]
    try:
        for name, text in files.items():
            (root / name).write_text(text, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"{error.filename}: cannot be written: {error.strerror}") from None
    return [
        *said,
        f"Wrote {' and '.join(str(target / name) for name in files)}. Read before use:",
        "",
        *files[_CONFIG].splitlines(),
    ]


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
        ]
        lines.append(f'inputs = "{_GENERATORS}:{function}"')
        if each.outputs:
            lines.append(f"outputs = {list(each.outputs)}")
        elif each.in_place:
            lines.append("allow = { inplace_inputs = true }")
        if each.generator is None:
            lines = ["# Write the `inputs` function, then remove the comment marks.", *(f"# {line}" for line in lines)]
        else:
            generators.append(f"def {function}():\n{textwrap.indent(each.generator, '    ')}")
        tables.append("\n".join([_comment(f"From {each.source}"), *lines]))
    return tables, generators


def _benchmark_table(
    root: Path, config: LoadedConfig, commands: list[Command], options: Options, progress: Progress, said: list[str]
) -> str:
    baselines, candidates, guesses = dict[str, None](), dict[str, None](), []
    if not options.static_only:
        try:
            with open_tracer(root, config, [], options) as (_, scripts):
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
