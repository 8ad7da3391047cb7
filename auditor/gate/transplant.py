"""Runs the change's kernel against the base's task.

The task's root is the base revision, whole, so the trusted workers load nothing of the change, whatever it edits or
shadows. The change lies in a subfolder, which only the candidate's worker enters.
"""

import json
from collections.abc import Collection
from dataclasses import asdict, replace
from pathlib import Path

from kaudit.auditor.compare.records import ComparisonRun
from kaudit.auditor.tasks.files import repo_files
from kaudit.auditor.tasks.task import Task

CHANGE_FOLDER = "kaudit-change"
_LOADER = "kaudit.auditor.worker.change_loader"
"""By name, since it imports torch."""


def copy_change(root: Path, skip: Collection[Path], base: Path) -> None:
    # Imported late: it needs a Unix, which --static-only does not.
    from kaudit.auditor.sandbox.workspace import copy_files

    copy_files(root, list(repo_files(root, skip)), base / CHANGE_FOLDER)


def transplanted(task: Task, own: Task, base: Path) -> Task:
    """`task` has the base's definition and the change's candidate. `own` says how the change builds and loads that."""
    entry, settings = task.candidate, own.settings
    recipe = {
        "folder": CHANGE_FOLDER,
        "entry": asdict(entry),
        "pythonpath": settings.pythonpath,
        "build": settings.build,
    }
    candidate = replace(entry, module=_LOADER, recipe=json.dumps(recipe), wrapper=None)
    placed = {f"{CHANGE_FOLDER}/{path}": f"{CHANGE_FOLDER}/{source}" for path, source in own.placed.items()}
    # The harness would look for forbidden calls in the base's kernel. `with_forbidden_calls` reads the change's.
    return replace(
        task,
        root=base,
        candidate=candidate,
        placed={**task.placed, **placed},
        forbidden=(),
        candidate_folder=CHANGE_FOLDER,
    )


def with_forbidden_calls(run: ComparisonRun, task: Task) -> ComparisonRun:
    if not task.forbidden:
        return run
    from kaudit.auditor.checks.library_use import check_forbidden_calls
    from kaudit.auditor.compare.recorder import Recorder

    recorder = Recorder(task)
    recorder.take(check_forbidden_calls(task))
    return replace(run, findings=(*recorder.findings.values(), *run.findings))
