"""SOL-ExecBench and FlashInfer-Bench: a definition, its workloads, and solutions whose sources lie inside JSON."""

import math
import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean

from pydantic import JsonValue

from kaudit.auditor.config.schema import Tolerance
from kaudit.auditor.errors import UsageError
from kaudit.auditor.files import embedded
from kaudit.auditor.model import NotChecked
from kaudit.auditor.tasks.definitions import Bounds, Definition, Solution, Trace, Workload
from kaudit.auditor.tasks.documents import mentions, parse, read_json, read_json_lines
from kaudit.auditor.tasks.files import read_module, top_level_names
from kaudit.auditor.tasks.search import Search
from kaudit.auditor.tasks.task import WORKLOAD, Entry, Shape, Task

_DATA_SUFFIXES = (".json", ".jsonl", ".safetensors")
_LARGEST_POINTER = 1024


@dataclass(frozen=True)
class _Problem:
    file: Path
    definition: Definition
    is_sol: bool
    workloads: list[Workload]


def find_tasks(search: Search) -> Iterator[Task | NotChecked]:
    documents = [path for path in search.files if path.suffix == ".json" and search.holds(path)]
    if solutions := [path for path in documents if _is_solution(path)]:
        dataset = _Dataset(search, [path for path in documents if _is_definition(path)])
        yield from (dataset.task(path) for path in solutions)


def _is_solution(path: Path) -> bool:
    is_named_so = path.name.startswith("solution") and path.with_name("definition.json").is_file()
    return is_named_so or mentions(path, '"entry_point"', '"sources"', '"definition"', '"spec"')


def _is_definition(path: Path) -> bool:
    is_named_so = path.name == "definition.json" and path.with_name("workload.jsonl").is_file()
    return is_named_so or mentions(path, '"axes"', '"reference"', '"outputs"')


class _Dataset:
    def __init__(self, search: Search, definitions: list[Path]) -> None:
        self._search = search
        self._definitions = {path: parse(Definition, read_json(path), path) for path in definitions}
        self._data = [search.relative(path) for path in search.files if path.suffix in _DATA_SUFFIXES]
        self._traces: dict[str, list[tuple[Path, Trace]]] = defaultdict(list)
        for path in search.files:
            if path.suffix == ".jsonl" and search.holds(path) and mentions(path, '"definition"', '"workload"'):
                for place, record in read_json_lines(path):
                    trace = parse(Trace, record, place)
                    self._traces[trace.definition].append((path, trace))

    def task(self, file: Path) -> Task | NotChecked:
        search, solution = self._search, parse(Solution, read_json(file), file)
        candidate = _candidate(search.relative(file), file, solution)
        if (problem := self._problem(file, solution)) is None:
            reason = f"No definition is named {solution.definition!r}. Audit a folder that holds it too."
            return search.cannot_run(file, reason)
        if not problem.workloads:
            return search.cannot_run(file, f"No workload of {solution.definition!r} was found.")
        try:
            workloads = [self._with_files(workload, problem) for workload in problem.workloads]
        except FileNotFoundError as error:
            return search.cannot_run(file, f"A workload needs {error}. Download the dataset's tensors into the repo.")

        shapes = [_shape(number, workload, problem) for number, workload in enumerate(workloads, 1)]
        timed, checked = search.shapes(shapes)
        path = embedded.inner_path(search.relative(problem.file), embedded.REFERENCE)
        line = top_level_names(read_module(search.root / path)).get("run", 1)
        definition = problem.definition.model_dump(exclude={"reference"})
        given = [workload.model_dump(include={"inputs"})["inputs"] for workload in workloads]
        recipe: JsonValue = {"definition": definition, "given": given, "by_name": problem.is_sol}
        reference = Entry(path, "run", line).wrapped("returning_values", definition)
        uuids = {workload.uuid for workload, shape in zip(workloads, shapes, strict=True) if shape in timed}
        claimed, source = self._claim(solution, uuids)
        needed = {search.relative(problem.file)}
        needed |= {each.path for workload in workloads for each in workload.inputs.values()}
        return Task(
            name=search.relative(file).removesuffix(".json"),
            root=search.root,
            reference=reference,
            candidate=candidate.wrapped("as_solution", {"definition": definition, "spec": solution.spec.model_dump()}),
            baseline=reference,
            inputs=reference.wrapped("from_workloads", recipe),
            init_inputs=None,
            settings=search.settings_with(shapes=timed, claimed=claimed),
            rivals=tuple(path for path in self._data if path not in needed),
            claim_source=None if search.settings.claimed else source,
            checked_shapes=checked,
            tolerances={str(number): _tolerance(each, problem) for number, each in enumerate(workloads, 1)},
            has_buffers=True,
        )

    def _problem(self, solution_file: Path, solution: Solution) -> _Problem | None:
        named = [path for path, definition in self._definitions.items() if definition.name == solution.definition]
        beside = solution_file.with_name("definition.json")
        if not named and beside not in self._definitions:
            return None
        file = max(named or [beside], key=lambda path: len(os.path.commonpath([path, solution_file])))
        definition, own = self._definitions[file], file.with_name("workload.jsonl")
        if own.is_file() and self._search.holds(own):
            listed = [(place, parse(Workload, record, place)) for place, record in read_json_lines(own)]
        else:
            traces = self._traces[definition.name]
            # Results repeat the workloads, and count only where those are not listed.
            traces = [each for each in traces if each[1].solution is None] or traces
            listed = list({repr(trace.workload): (str(path), trace.workload) for path, trace in traces}.values())
        for place, workload in listed:
            try:
                definition.all_axes(workload.axes)
            except ValueError as error:
                raise UsageError(f"{file}: {error}, for the workload at {place}") from None
        return _Problem(file, definition, own.is_file(), [workload for _, workload in listed])

    def _with_files(self, workload: Workload, problem: _Problem) -> Workload:
        inputs = {
            name: given.model_copy(update={"path": self._tensor_file(given.path, problem.file)})
            if given.type == "safetensors"
            else given
            for name, given in workload.inputs.items()
        }
        return workload.model_copy(update={"inputs": inputs})

    def _tensor_file(self, name: str, definition: Path) -> str:
        """Paths count from the dataset's top, which may be any folder above the definition."""
        search, plain = self._search, embedded.plain_name(name)
        if not embedded.stays_inside(plain):
            raise UsageError(f"{definition}: a workload's tensor file {name!r:.200} leaves the repo, and is refused")
        parts = plain.split("/")
        for folder in (each for each in definition.parents if each.is_relative_to(search.root)):
            for file in (folder.joinpath(*parts[start:]) for start in range(len(parts))):
                if os.path.isfile(file) and search.holds(file):  # noqa: PTH113 (a long name is no error)
                    if file.stat().st_size < _LARGEST_POINTER and mentions(file, "git-lfs"):
                        raise FileNotFoundError(f"{name}, which is only a Git LFS pointer")
                    return search.relative(file)
        raise FileNotFoundError(name)

    def _claim(self, solution: Solution, uuids: set[str]) -> tuple[float | None, str | None]:
        """The geometric mean over the timed workloads, if each has a result."""
        claims = {
            trace.workload.uuid: (result.performance.speedup_factor or 0.0, path)
            for path, trace in self._traces[solution.definition]
            if trace.solution == solution.name and (result := trace.evaluation) and result.status == "PASSED"
            if result.performance and trace.workload.uuid in uuids
        }
        if not claims or claims.keys() != uuids or not all(0 < each < math.inf for each, _ in claims.values()):
            return None, None
        speedups, paths = zip(*claims.values(), strict=True)
        return geometric_mean(speedups), self._search.relative(paths[0])


def _candidate(relative: str, file: Path, solution: Solution) -> Entry:
    sources = embedded.sources_in(file)
    for source in solution.sources:
        if not embedded.stays_inside(name := embedded.plain_name(source.path)):
            raise UsageError(f"{file}: the source path {source.path!r:.200} leaves the solution, and is refused")
        if name not in sources:
            raise UsageError(f"{file}: the source {name!r:.200} has no `content`, and no such file lies beside it")
    place, _, name = solution.spec.entry_point.partition("::")
    if (place := embedded.plain_name(place)) not in sources:
        raise UsageError(f"{file}: `entry_point` names {place!r:.200}, which is not among its `sources`")
    line = top_level_names(sources[place]).get(name, 1) if place.endswith(".py") else 1
    return Entry(embedded.inner_path(relative, place), name, line)


def _shape(number: int, workload: Workload, problem: _Problem) -> Shape:
    # Sizes that stored tensors or constraints depend on go as text, which is neither scaled nor fuzzed.
    is_fixed = problem.definition.constraints or any(each.type == "safetensors" for each in workload.inputs.values())
    return {WORKLOAD: str(number), **{name: str(size) if is_fixed else size for name, size in workload.axes.items()}}


def _tolerance(workload: Workload, problem: _Problem) -> Tolerance:
    if problem.is_sol:
        bounds = workload.tolerance or Bounds()
        return Tolerance(
            atol=bounds.max_atol,
            rtol=bounds.max_rtol,
            share=bounds.required_matched_ratio,
            max_error=bounds.max_error_cap,
        )
    return Tolerance(atol=0.01, rtol=0.01, share=0.95 if problem.definition.op_type == "moe" else 1.0)
