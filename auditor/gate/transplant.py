"""Runs the change's kernel against the base's task.

The task's root is the base revision, whole, so the trusted workers load nothing of the change, whatever it edits or
shadows. The change lies in a subfolder, which only the candidate's worker enters.
"""

import json
import shutil
from collections.abc import Collection
from dataclasses import asdict, replace
from pathlib import Path

from kaudit.auditor.config.schema import TaskSettings
from kaudit.auditor.gate import candidate_loader
from kaudit.auditor.tasks.files import repo_files
from kaudit.auditor.tasks.task import Entry, Task

CHANGE_FOLDER = "kaudit-change"
_LOADER = "kaudit_candidate_loader"


def copy_change(root: Path, skip: Collection[Path], base: Path) -> None:
    # Imported late: it needs a Unix, which --static-only does not.
    from kaudit.auditor.harness.workspace import copy_files

    copy_files(root, list(repo_files(root, skip)), base / CHANGE_FOLDER)
    # A worker may not be able to read kaudit's own files, as in an editable install.
    shutil.copyfile(candidate_loader.__file__, base / f"{_LOADER}.py")


def transplanted(task: Task, own: TaskSettings, base: Path) -> Task:
    """`task` has the base's definition and the change's candidate. `own` says how the change builds that."""
    entry = task.candidate
    recipe = {"folder": CHANGE_FOLDER, "entry": asdict(entry), "pythonpath": own.pythonpath, "build": own.build}
    candidate = Entry(entry.path, entry.name, entry.line, _LOADER, recipe=json.dumps(recipe))
    return replace(task, root=base, candidate=candidate)
