"""An audit from start to end: find the tasks, read the source, run the comparisons, decide."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from kaudit.auditor.compare.harness import fresh_seed
from kaudit.auditor.compare.records import UNFINISHED, Progress
from kaudit.auditor.config.loading import LoadedConfig, config_path, load_config, with_pythonpath
from kaudit.auditor.errors import UsageError
from kaudit.auditor.gate.accepted import suppressions_in
from kaudit.auditor.gate.fingerprints import Fingerprints
from kaudit.auditor.gate.proposal import open_proposal
from kaudit.auditor.gate.waivers import Waivers, check_suppressions
from kaudit.auditor.model import NotChecked, Result
from kaudit.auditor.options import Options
from kaudit.auditor.pipeline import reading
from kaudit.auditor.pipeline.combining import combine
from kaudit.auditor.pipeline.conclusion import conclude
from kaudit.auditor.pipeline.examination import Examination
from kaudit.auditor.pipeline.execution import Execution, chosen_tasks, labelled
from kaudit.auditor.pipeline.journal import Journal, Unfinished
from kaudit.auditor.pipeline.report_folder import owning, subfolder, write_report
from kaudit.auditor.pipeline.review import Review
from kaudit.auditor.repair.patches import with_patches
from kaudit.auditor.tasks.discovery import discover
from kaudit.auditor.tasks.task import Task


class _Output(NamedTuple):
    folder: Path
    unfinished: Unfinished
    ranking_folder: str | None = None
    """Set for one device of several."""


def audit(target: Path, options: Options, progress: Progress, *, patches: bool = True) -> Result:
    """With `options.output`, also writes the report, even of an audit that is interrupted."""
    output = _Output(options.output, Unfinished(options.output)) if options.output else None
    several = len(options.devices) > 1 and not options.static_only
    _check_target(target, options)
    with owning(output.folder) if output else nullcontext():
        result = (_on_each_device if several else _on_one_device)(target, options, output, progress, patches)
    if UNFINISHED in result.not_checked:
        raise KeyboardInterrupt
    if output:
        output.unfinished.end()
    return result


def _on_each_device(
    target: Path, options: Options, output: _Output | None, progress: Progress, patches: bool
) -> Result:
    options = replace(options, seed=fresh_seed(options))
    parts = []
    for device in options.devices:
        name = device.replace(":", "-")
        own = output._replace(folder=subfolder(output.folder, name), ranking_folder="..") if output else None
        with owning(own.folder) if own else nullcontext():
            result = _on_one_device(target, replace(options, device=device), own, labelled(progress, device), patches)
        parts.append((result, name if output else None))
        if UNFINISHED in result.not_checked:
            break
    result = combine(parts, command=options.command(target))
    return write_report(result, output.folder) if output else result


def _on_one_device(target: Path, options: Options, output: _Output | None, progress: Progress, patches: bool) -> Result:
    started = time.time()
    seen = None
    try:
        with _examine(target, options, output, progress) as seen:
            result = conclude(seen, target, options, started)
        if output and result.comparisons:
            result = result.model_copy(update={"ranking_folder": output.ranking_folder})
        if patches and seen.config and not seen.done.interrupted:
            for_scripts = reading.options_for_scripts(seen.config, options)
            result = with_patches(result, seen.root, for_scripts, reading.selected_rules(seen.config, options))
        return write_report(result, output.folder, options.config) if output else result
    except KeyboardInterrupt:
        # Outside the runs, which keep their own results. An earlier audit's report must not stand for this one.
        if output is None or (seen and seen.done.interrupted):
            raise
        seen = seen or Examination(_check_target(target, options).resolve())
        result = conclude(replace(seen, done=replace(seen.done, interrupted=True)), target, options, started)
        return write_report(result, output.folder, options.config)


@contextmanager
def runnable_tasks(target: Path, options: Options) -> Iterator[list[Task]]:
    """All the tasks, as an audit with these options would run them."""
    if options.base is None:
        yield find_tasks(target, options)[2]
        return
    _check_target(target, options)
    with open_proposal(target, options) as proposal:
        yield list(map(proposal.runnable, proposal.tasks))


def find_tasks(target: Path, options: Options) -> tuple[Path, LoadedConfig, list[Task], list[NotChecked]]:
    """The repo's root, its config, its tasks, and the candidates that have none. A file stands for its own tasks."""
    folder = _check_target(target, options)
    root = folder.resolve()
    config = with_pythonpath(load_config(folder, options.config), folder, options.pythonpath)
    skip = [options.output.resolve()] if options.output else []
    tasks, unpaired = discover(
        root, config, skip, configured_only=options.static_only, only=None if target.is_dir() else target.name
    )
    return root, config, tasks, unpaired


def _check_target(target: Path, options: Options) -> Path:
    """Returns its folder."""
    if not (target.is_dir() or target.is_file()):
        raise UsageError(f"{target}: no such file or folder")
    folder = target if target.is_dir() else target.parent
    if options.output and folder.resolve().is_relative_to(options.output.resolve()):
        raise UsageError(f"--output {options.output} holds the audited code; name a folder of its own")
    return folder


@contextmanager
def _examine(target: Path, options: Options, output: _Output | None, progress: Progress) -> Iterator[Examination]:
    if options.base is not None:
        progress(f"reading {options.base} and the change")
        with open_proposal(target, options) as proposal:
            yield Review(proposal, target, options).examine(progress)
        return
    root, config, tasks, gaps = find_tasks(target, options)
    check_suppressions(config, options)
    trusted = options.config is not None
    accepted = suppressions_in(options.baseline, options.baseline) if options.baseline else {}
    progress("reading the source")
    scan = reading.read_source(target, config, tasks, options)
    read = Examination(
        root=root,
        files_scanned=scan.files_scanned,
        static=[*scan.findings, *reading.loosened_policy(root, config, trusted=trusted)],
        unpaired=gaps,
        unread=scan.not_checked,
        waivers=Waivers(config if trusted else None, config_path(root, config), Fingerprints(root), accepted, options),
        config=config,
    )
    chosen = chosen_tasks(tasks, options)
    if options.static_only:
        yield read
    elif output is None or len(chosen) < 2:
        yield replace(read, done=Execution(target, config, tasks, scan, options, progress).run())
    else:
        candidates = [reading.as_candidate(task, scan) for task in chosen]
        with Journal(output.folder, target, options, read, candidates, output.unfinished.token) as journal:
            done = Execution(target, config, tasks, scan, options, progress, journal).run()
            yield replace(read, done=done, condensed=journal.condenses)
