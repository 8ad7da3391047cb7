"""Audits real tasks of any format, each at its first timed shape and its first checked one.

python benchmarks/task_folders.py CHECKOUT RESULTS.jsonl [--untimed] [NAME ...]

--untimed only checks outputs, at the first checked shape, which takes seconds.
A checkout may hold cheats for testing its own harness. Name the tasks to run if you do not want those.
"""

from dataclasses import replace

import sweeping

from kaudit.auditor.compare.running import replay_case
from kaudit.auditor.fuzz.saved_case import SavedCase
from kaudit.auditor.ipc.recipe import Recipe
from kaudit.auditor.judge.context import AuditContext
from kaudit.auditor.options import Options
from kaudit.auditor.pipeline import audit
from kaudit.auditor.tasks.task import Task, shape_label


def check_outputs(context: AuditContext, task: Task) -> sweeping.Record:
    shape = (*task.checked_shapes, *task.settings.shapes)[0]
    case = SavedCase(target=".", comparison=task.name, shape=shape, model_seed=1, recipe=Recipe())
    verdict, detail = replay_case(context, task, case, modelled=not context.device.runs_gpu_code)
    return {"verdict": verdict, "shape": shape_label(shape), "findings": [], "gaps": [detail]}


def main() -> None:
    parser = sweeping.parser(__doc__, timeout=90)
    parser.add_argument("--untimed", action="store_true")
    arguments = parser.parse_intermixed_args()
    _, config, found, gaps = audit.find_tasks(arguments.checkout, Options())
    print(f"{len(found)} tasks load; {len(gaps)} kernels have no task that can run.")
    tasks = {
        task.name: replace(
            task,
            settings=task.settings.model_copy(update={"shapes": task.settings.shapes[:1]}),
            checked_shapes=task.checked_shapes[:1],
        )
        for task in found
    }

    def audit_one(context: AuditContext, name: str) -> sweeping.Record:
        task = tasks[name]
        return check_outputs(context, task) if arguments.untimed else sweeping.audit_task(context, config, task)

    sweeping.run(list(tasks), audit_one, arguments)


if __name__ == "__main__":
    main()
