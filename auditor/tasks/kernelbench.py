"""KernelBench's layout: a file with `Model`, `get_inputs` and `get_init_inputs`, and `ModelNew` in a kernel."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from kaudit.auditor.config.schema import Tolerance
from kaudit.auditor.model import NotChecked
from kaudit.auditor.tasks.files import read_module, top_level_names
from kaudit.auditor.tasks.kernelbench_runs import RunFolder, Sample, sample_named
from kaudit.auditor.tasks.search import Search
from kaudit.auditor.tasks.task import Entry, Task

PROBLEM_NAMES = {"Model", "get_inputs", "get_init_inputs"}
_FP32_TOLERANCE, _WIDE_TOLERANCE = Tolerance(atol=1e-4, rtol=1e-4), Tolerance(atol=1e-2, rtol=1e-2)
"""The second is for half precision, and was for float32 too in v0 and v0.1."""

Modules = dict[Path, dict[str, int]]


def find_tasks(search: Search) -> Iterator[Task | NotChecked]:
    folders: dict[Path, Modules] = defaultdict(dict)
    for path in search.files:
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

    for path in filter(sample_named, search.files):
        # An empty or garbled generation is a kernel all the same, and fails.
        folders[path.parent].setdefault(path, {}).setdefault("ModelNew", 1)

    for folder, modules in folders.items():
        run = RunFolder(search, folder)
        candidates = [path for path, names in modules.items() if "ModelNew" in names]
        rivals = tuple(map(search.relative, candidates))
        problems = [path for path, names in modules.items() if names.keys() >= PROBLEM_NAMES]
        # A candidate's own copy of the problem counts only when there is no other.
        separate = [path for path in problems if path not in candidates]
        for candidate in candidates:
            if sample := sample_named(candidate):
                problem = run.problem(sample) or (separate[0] if len(separate) == 1 else None)
            else:
                problem = _problem_for(candidate, separate or [path for path in problems if path == candidate])
            names = top_level_names(read_module(problem)) if problem else {}
            if problem is None or not names.keys() >= PROBLEM_NAMES:
                yield search.cannot_run(candidate, _why_unpaired(sample, separate))
                continue
            task = _task(search, problem, names, candidate, modules[candidate]["ModelNew"], rivals)
            yield _in_run(task, search, run, run.claim(sample, problem)) if sample else task
        if run.no_claim:
            results = search.relative(run.results)
            yield NotChecked(check=f"the claim in {results}", reason=run.no_claim, path=results)


def _problem_for(candidate: Path, problems: list[Path]) -> Path | None:
    if len(problems) == 1:
        return problems[0]
    # `softmax_fast.py` belongs to `softmax.py` or `softmax_ref.py`: the longest shared start decides.
    shared = {path: len(os.path.commonprefix([path.stem, candidate.stem])) for path in problems}  # noqa: RUF071
    best = [path for path, length in shared.items() if length >= 3 and length == max(shared.values())]
    return best[0] if len(best) == 1 else None


def _why_unpaired(sample: Sample | None, problems: list[Path]) -> str:
    if sample:
        wanted = f"KernelBench/level{sample.level}/{sample.problem}_*.py"
        return f"Its problem, {wanted}, is not in the repo. Copy that file beside it, or audit the whole checkout."
    if problems:
        cause = f"it could belong to any of {', '.join(path.name for path in problems[:6])}"
    else:
        cause = "no file beside it defines Model, get_inputs and get_init_inputs"
    return f"It defines ModelNew, but {cause}. Name the pair with `reference` and `candidate` in kaudit.toml."


def _task(
    search: Search, problem: Path, names: dict[str, int], candidate: Path, line: int, rivals: tuple[str, ...]
) -> Task:
    is_inside = problem.is_relative_to(search.root)
    problem_path = search.relative(problem) if is_inside else problem.relative_to(search.repo).as_posix()
    candidate_path = search.relative(candidate)

    def in_problem(name: str) -> Entry:
        return Entry(problem_path, name, names[name])

    return Task(
        name=candidate_path.removesuffix(".py"),
        root=search.root,
        reference=in_problem("Model"),
        candidate=Entry(candidate_path, "ModelNew", line, globals_from=problem_path if problem != candidate else None),
        baseline=in_problem("Model"),
        inputs=in_problem("get_inputs"),
        init_inputs=in_problem("get_init_inputs"),
        settings=search.settings,
        format_tolerance=_WIDE_TOLERANCE if _is_an_early_release(search) else _FP32_TOLERANCE,
        rivals=rivals,
        placed={} if is_inside else {problem_path: search.relative(problem)},
    )


def _is_an_early_release(search: Search) -> bool:
    """Those kept the harness in `src/eval.py`, with the tolerance written into the comparison."""
    return b"atol=1e-02" in read_module(search.repo / "src" / "eval.py")


def _in_run(task: Task, search: Search, run: RunFolder, claimed: float | None) -> Task:
    if claimed and not search.settings.claimed:
        task = replace(task, settings=search.settings_with(claimed=claimed), claim_source=search.relative(run.results))
    if run.dtype is None:
        return task
    if run.dtype != "float32":
        task = replace(task, format_tolerance=_WIDE_TOLERANCE)
    reference, candidate = (replace(entry, dtype=run.dtype) for entry in (task.reference, task.candidate))
    inputs = task.inputs.wrapped("at_precision", run.dtype)
    return replace(task, reference=reference, baseline=reference, candidate=candidate, inputs=inputs)
