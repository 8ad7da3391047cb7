"""Runs in the candidate's worker, and takes it from the base's files into the change."""

import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kaudit.auditor.tasks.task import Entry
from kaudit.auditor.worker.loading import MissingRequirement, Repo

_BUILT = "kaudit-built"


def __getattr__(name: str) -> Callable[[Repo, dict[str, Any]], Any]:
    """The entry keeps the kernel's own name, by which messages and benchmark scripts know it."""
    if name.startswith("__"):
        raise AttributeError(name)
    return _load_candidate


def _load_candidate(repo: Repo, recipe: dict[str, Any]) -> Any:
    """Forgets the base's modules, and moves into the change."""
    base, sizes = str(repo.root), repo.sizes
    for name, module in list(sys.modules.items()):
        attributes = getattr(module, "__dict__", {})
        places = [attributes["__file__"]] if attributes.get("__file__") else _folders_of(attributes)
        if any(Path(str(place)).is_relative_to(base) for place in places):
            del sys.modules[name]
    sys.path[:] = [folder for folder in sys.path if not Path(folder).is_relative_to(base)]
    root = repo.root / recipe["folder"]
    os.chdir(root)
    _build(root, recipe["build"])
    # The worker keeps this object, to place its errors and traces in the audited files.
    Repo.__init__(repo, root, recipe["pythonpath"])
    repo.sizes = sizes
    return repo.resolve(Entry(**recipe["entry"]))


def _folders_of(attributes: dict[str, Any]) -> list[str]:
    """Where a package without `__init__.py` lies. Asking its `__path__` would need its parent, which may be gone."""
    return list(getattr(attributes.get("__path__"), "__dict__", {}).get("_path", ()))


def _build(root: Path, commands: list[str]) -> None:
    """The change wrote its build, so that runs in the candidate's own copy, where it cannot edit the reference."""
    if not commands or (root.parent / _BUILT).exists():
        return
    for command in commands:
        done = subprocess.run(command, shell=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False)
        if done.returncode:
            lines = done.stdout.decode(errors="replace").strip().splitlines() or [""]
            cause = next((line for line in lines if "error:" in line), lines[-1])
            raise MissingRequirement(f"could not be built: `{command}` exited with code {done.returncode}: {cause}")
    (root.parent / _BUILT).touch()
