"""kernelbench.com's layout: `problem.yaml`, `shapes.py`, `reference.py`, and another `Model` in `solution.py`."""

import ast
from collections.abc import Iterator
from pathlib import Path

from kaudit.auditor.config.schema import Tolerance
from kaudit.auditor.errors import UsageError
from kaudit.auditor.model import NotChecked
from kaudit.auditor.tasks.documents import Bound, Document, parse, read_yaml
from kaudit.auditor.tasks.files import parse_module, read_module, top_level_names
from kaudit.auditor.tasks.formulas import whole_number
from kaudit.auditor.tasks.kernelbench import PROBLEM_NAMES
from kaudit.auditor.tasks.search import Search
from kaudit.auditor.tasks.sizes import assignments, constant
from kaudit.auditor.tasks.task import Entry, Shape, Task

_USUAL = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 1e-2, "float8_e4m3fn": 0.1, "float8_e5m2": 0.1}


class _Pair(Document):
    atol: Bound
    rtol: Bound


class _Problem(Document):
    tolerance: dict[str, Bound | _Pair | tuple[Bound, Bound]] | None = None
    forbidden: list[str] | None = None


def find_tasks(search: Search) -> Iterator[Task | NotChecked]:
    for document in search.named("problem.yaml", "problem.yml"):
        beside = {path.name: path for path in search.files if path.parent == document.parent}
        candidates = [path for name, path in beside.items() if name.startswith("solution") and name.endswith(".py")]
        if candidates and beside.keys() >= {"shapes.py", "reference.py"}:
            yield from _tasks_of(search, document, candidates)


def _tasks_of(search: Search, document: Path, candidates: list[Path]) -> Iterator[Task | NotChecked]:
    problem, reference = parse(_Problem, read_yaml(document), document), document.with_name("reference.py")
    names = top_level_names(read_module(reference))
    try:
        if missing := PROBLEM_NAMES - names.keys():
            raise ValueError(f"reference.py does not define {', '.join(sorted(missing))}")
        shapes = [_for_globals(shape, names) for shape in _shapes(document.with_name("shapes.py"))]
    except ValueError as error:
        yield from (
            search.cannot_run(path, f"Its problem has an interface of its own: {error}.") for path in candidates
        )
        return
    timed, checked = search.shapes(shapes)
    model = Entry(search.relative(reference), "Model", names["Model"], eval_mode=True)
    for path in candidates:
        line = top_level_names(read_module(path)).get("Model", 1)
        yield Task(
            name=search.relative(path).removesuffix(".py"),
            root=search.root,
            reference=model,
            candidate=Entry(search.relative(path), "Model", line, eval_mode=True),
            baseline=model,
            inputs=Entry(model.path, "get_inputs", names["get_inputs"]),
            init_inputs=Entry(model.path, "get_init_inputs", names["get_init_inputs"]),
            settings=search.settings_with(shapes=timed),
            rivals=tuple(search.relative(other) for other in candidates),
            checked_shapes=checked,
            tolerances=_tolerances(problem),
            copies_weights=True,
            forbidden=tuple(filter(None, problem.forbidden or ())),
        )


def _shapes(file: Path) -> list[Shape]:
    values = dict(assignments(parse_module(file)))
    sizes = {name: size for name, value in values.items() if isinstance(size := constant(value), int)}
    if not isinstance(listed := values.get("SHAPES"), ast.List | ast.Tuple) or not listed.elts:
        raise UsageError(f"{file}: it must parse, and set SHAPES to a list of dicts")
    shapes: list[Shape] = []
    for item in listed.elts:
        if not isinstance(item, ast.Dict) or not all(isinstance(key, ast.Constant) for key in item.keys):
            raise ValueError(f"the shape at shapes.py:{item.lineno} is computed")
        shapes.append({})
        for key, value in zip(item.keys, item.values, strict=True):
            literal = value.value if isinstance(value, ast.Constant) else None
            assert isinstance(key, ast.Constant)
            shapes[-1][str(key.value)] = (
                literal if isinstance(literal, str | float | int) else whole_number(value, sizes)
            )
    return shapes


def _for_globals(shape: Shape, names: dict[str, int]) -> Shape:
    if unknown := [key for key in shape if key not in names and key.upper() not in names]:
        raise ValueError(f"shapes.py sets `{unknown[0]}`, and reference.py has no such variable")
    return {key if key in names else key.upper(): value for key, value in shape.items()}


def _tolerances(problem: _Problem) -> dict[str, Tolerance]:
    stated = (problem.tolerance or {}).items()
    tolerances = {}
    for dtype, bound in (
        _USUAL | {key.removeprefix("torch.").replace("fp8", "float8"): b for key, b in stated}
    ).items():
        pair = (bound.atol, bound.rtol) if isinstance(bound, _Pair) else bound
        atol, rtol = pair if isinstance(pair, tuple) else (pair, pair)
        tolerances[dtype] = Tolerance(atol=atol, rtol=rtol)
    return tolerances
