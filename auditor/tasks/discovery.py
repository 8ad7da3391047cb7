"""Decides what there is to audit."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from kaudit.auditor.config.loading import LoadedConfig
from kaudit.auditor.files import embedded
from kaudit.auditor.model import NotChecked
from kaudit.auditor.model.findings import RUNNING_THE_KERNEL
from kaudit.auditor.tasks import gpu_mode, json_solutions, kernelbench, kernelbench_com
from kaudit.auditor.tasks.configured import ConfiguredTasks
from kaudit.auditor.tasks.files import repo_files
from kaudit.auditor.tasks.search import Search
from kaudit.auditor.tasks.task import Task

_ADAPTERS = (json_solutions.find_tasks, gpu_mode.find_tasks, kernelbench_com.find_tasks, kernelbench.find_tasks)
_NEEDED_FOR_READING = (json_solutions.find_tasks,)
"""The scan tells the other formats' kernels by itself."""

NOTHING_TO_AUDIT = NotChecked(
    check=RUNNING_THE_KERNEL,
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
        metric = configured.entry("metric", settings.quality.metric, "evaluate") if settings.quality else None
        if settings.reference or settings.candidate:
            tasks += [replace(task, metric=metric) for task in configured.tasks()]
        else:
            search = Search(root, sorted(root.iterdir()) if only else list(repo_files(root, skip)), settings)
            adapters = _NEEDED_FOR_READING if configured_only else _ADAPTERS
            found = [each for adapter in adapters for each in adapter(search)]
            # Config may replace single parts of a layout that is otherwise found by itself.
            parts = {
                key: configured.entry(key, text, usual)
                for key, usual in (("baseline", "Model"), ("inputs", "get_inputs"), ("init_inputs", "get_init_inputs"))
                if (text := getattr(settings, key))
            }
            tasks += [replace(task, metric=metric, **parts) for task in found if isinstance(task, Task)]  # type: ignore[arg-type]
            unpaired += [gap for gap in found if isinstance(gap, NotChecked) and only in (None, gap.path)]
    seen: Counter[str] = Counter()
    for position, task in enumerate(tasks):
        seen[task.name] += 1
        if seen[task.name] > 1:
            tasks[position] = replace(task, name=f"{task.name} ({seen[task.name]})")
    return [task for task in tasks if only is None or only in _files_of(task)], unpaired


def _files_of(task: Task) -> set[str]:
    return {embedded.split(entry.path)[0] for entry in (task.candidate, task.reference)}
