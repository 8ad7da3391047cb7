"""Audits real tasks of any format, each at its first timed shape and its first checked one.

python benchmarks/task_folders.py CHECKOUT RESULTS.jsonl [NAME ...]

A checkout may hold cheats for testing its own harness. Name the tasks to run if you do not want those.
"""

from dataclasses import replace

import sweeping

from kaudit.auditor import audit
from kaudit.auditor.options import Options


def main() -> None:
    arguments = sweeping.parser(__doc__, timeout=90).parse_intermixed_args()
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
    sweeping.run(list(tasks), lambda runner, name: sweeping.audit_task(runner, config, tasks[name]), arguments)


if __name__ == "__main__":
    main()
