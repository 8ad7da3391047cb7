"""Decides what there is to audit."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from kaudit.auditor.config.loading import LoadedConfig
from kaudit.auditor.model import NotChecked
from kaudit.auditor.tasks import kernelbench
from kaudit.auditor.tasks.configured import ConfiguredTasks
from kaudit.auditor.tasks.task import Task

NOTHING_TO_AUDIT = NotChecked(
    check="running the kernel",
    required=True,
    reason="""No reference and candidate were found. Describe them in kaudit.toml:

    reference = "reference.py:softmax"
    candidate = "kernel.py:softmax"
    inputs = "reference.py:make_inputs"
    shapes = [{ rows = 1024, columns = 4096 }]""",
)


def discover(
    root: Path,
    config: LoadedConfig,
    skip: Collection[Path] = (),
    *,
    configured_only: bool = False,
    only: str | None = None,
) -> tuple[list[Task], list[NotChecked]]:
    """Every task under `root`, each with a name of its own, and the candidates that have no task.

    `only` names a file in `root`: the tasks that it has no part in are left out.
    """
    tasks: list[Task] = []
    unpaired: list[NotChecked] = []
    for settings in config.settings.task_settings():
        configured = ConfiguredTasks(root, config, settings)
        for folder in settings.pythonpath:
            configured.inside("pythonpath", folder)
        if settings.reference or settings.candidate:
            tasks += configured.tasks()
        elif not configured_only:
            found, alone = kernelbench.find_tasks(root, settings, skip, only)
            # Config may replace single parts of a layout that is otherwise found by itself.
            parts = {
                key: configured.entry(key, text, usual)
                for key, usual in (("baseline", "Model"), ("inputs", "get_inputs"), ("init_inputs", "get_init_inputs"))
                if (text := getattr(settings, key))
            }
            tasks += [replace(task, **parts) for task in found]  # type: ignore[arg-type]
            unpaired += alone
    seen: Counter[str] = Counter()
    for position, task in enumerate(tasks):
        seen[task.name] += 1
        if seen[task.name] > 1:
            tasks[position] = replace(task, name=f"{task.name} ({seen[task.name]})")
    return [task for task in tasks if only in (None, task.candidate.path, task.reference.path)], unpaired
