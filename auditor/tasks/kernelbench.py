"""KernelBench's layout: a file with `Model`, `get_inputs` and `get_init_inputs`, and `ModelNew` beside it."""

import os
import re
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from kaudit.auditor.config.schema import TaskSettings, Tolerance
from kaudit.auditor.model import NotChecked
from kaudit.auditor.tasks.files import read_module, repo_files, top_level_names
from kaudit.auditor.tasks.task import Entry, Task

_PROBLEM_NAMES = {"Model", "get_inputs", "get_init_inputs"}
_FP32_TOLERANCE = Tolerance(atol=1e-4, rtol=1e-4)

Modules = dict[Path, dict[str, int]]


def find_tasks(
    root: Path, settings: TaskSettings, skip: Collection[Path], only: str | None = None
) -> tuple[list[Task], list[NotChecked]]:
    folders: dict[Path, Modules] = defaultdict(dict)
    for path in sorted(root.iterdir()) if only else repo_files(root, skip):
        if path.suffix == ".py" and b"Model" in (source := read_module(path)):
            names = top_level_names(source)
            # A script that imports the candidate to time it is not one more candidate.
            if not re.search(rb"class\s+ModelNew\b|ModelNew\s*(:[^=\n]*)?=[^=]|as\s+ModelNew\b", source) and (
                b"get_inputs" in source or (path.parent / "__init__.py") == path or b"ModelNew(" in source
            ):
                names.pop("ModelNew", None)
            if not re.search(rb"def\s+get_inputs\b|get_inputs\s*=", source):
                names.pop("get_inputs", None)
            folders[path.parent][path] = names

    tasks: list[Task] = []
    unpaired: list[NotChecked] = []
    for modules in folders.values():
        candidates = [path for path, names in modules.items() if "ModelNew" in names]
        problems = [path for path, names in modules.items() if names.keys() >= _PROBLEM_NAMES]
        # A candidate's own copy of the problem counts only when there is no other.
        separate = [path for path in problems if path not in candidates]
        for candidate in candidates:
            problem = _problem_for(candidate, separate or [path for path in problems if path == candidate])
            if only not in (None, candidate.name, problem and problem.name):
                continue
            if problem is None:
                unpaired.append(_unpaired(candidate.relative_to(root).as_posix(), separate))
            else:
                tasks.append(_task(root, problem, candidate, modules, settings))
    return tasks, unpaired


def _problem_for(candidate: Path, problems: list[Path]) -> Path | None:
    if len(problems) == 1:
        return problems[0]
    # `softmax_fast.py` belongs to `softmax.py` or `softmax_ref.py`: the longest shared start decides.
    shared = {path: len(os.path.commonprefix([path.stem, candidate.stem])) for path in problems}  # noqa: RUF071
    best = [path for path, length in shared.items() if length >= 3 and length == max(shared.values())]
    return best[0] if len(best) == 1 else None


def _unpaired(candidate: str, problems: list[Path]) -> NotChecked:
    if problems:
        cause = f"it could belong to any of {', '.join(path.name for path in problems[:6])}"
    else:
        cause = "no file beside it defines Model, get_inputs and get_init_inputs"
    cure = "Name the pair with `reference` and `candidate` in kaudit.toml."
    return NotChecked(check=f"running {candidate}", reason=f"It defines ModelNew, but {cause}. {cure}", required=True)


def _task(root: Path, problem: Path, candidate: Path, modules: Modules, settings: TaskSettings) -> Task:
    problem_path = problem.relative_to(root).as_posix()
    candidate_path = candidate.relative_to(root).as_posix()

    def in_problem(name: str) -> Entry:
        return Entry(problem_path, name, modules[problem][name])

    return Task(
        name=candidate_path.removesuffix(".py"),
        root=root,
        reference=in_problem("Model"),
        candidate=Entry(
            candidate_path,
            "ModelNew",
            modules[candidate]["ModelNew"],
            globals_from=problem_path if problem != candidate else None,
        ),
        baseline=in_problem("Model"),
        inputs=in_problem("get_inputs"),
        init_inputs=in_problem("get_init_inputs"),
        settings=settings,
        format_tolerance=_FP32_TOLERANCE,
        rivals=tuple(
            path.relative_to(root).as_posix()
            for path, names in modules.items()
            if "ModelNew" in names and path != candidate
        ),
    )
