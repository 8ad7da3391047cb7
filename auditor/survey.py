"""`--list` and `kaudit init`: what a repo holds that could be audited."""

from pathlib import Path

from kaudit.auditor.audit import find_tasks
from kaudit.auditor.options import Options
from kaudit.auditor.stages.observed import Progress


def listing(target: Path, options: Options) -> list[str]:
    return [f"task    {task.name}" for task in find_tasks(target, options)[2]]


def initialise(target: Path, options: Options, progress: Progress) -> list[str]:
    return listing(target, options)
