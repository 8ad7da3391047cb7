"""kernelbench.com's layout: `problem.yaml`, `shapes.py`, `reference.py`, and another `Model` in `solution.py`."""

import ast
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import JsonValue

from kaudit.auditor.config.schema import Allow, Tolerance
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
_DECODE_NAMES = {"Model", "build_config", "init_state", "init_token"}
_ROLLOUT_SHARE = 0.99
"""A rollout acts on its own largest logit, so an honest near tie changes all that follows in that row."""
_ROLLOUT_REMARK = "Each call is the whole of `run`, with any prefill that the problem's benchmark leaves off the clock."


class _Pair(Document):
    atol: Bound
    rtol: Bound


class _Problem(Document):
    tolerance: dict[str, Bound | _Pair | tuple[Bound, Bound]] | None = None
    logit_tolerance: dict[str, Bound] | None = None
    forbidden: list[str] | None = None


@dataclass(frozen=True)
class _Interface:
    model: Entry
    """The reference's. A solution's differs only in its file."""
    inputs: Entry
    init_inputs: Entry
    shapes: list[Shape]
    remark: str | None = None


def find_tasks(search: Search) -> Iterator[Task | NotChecked]:
    for document in search.named("problem.yaml", "problem.yml"):
        beside = {path.name: path for path in search.files if path.parent == document.parent}
        candidates = [path for name, path in beside.items() if name.startswith("solution") and name.endswith(".py")]
        if candidates and beside.keys() >= {"shapes.py", "reference.py"}:
            yield from _tasks_of(search, document, candidates)


def _tasks_of(search: Search, document: Path, candidates: list[Path]) -> Iterator[Task | NotChecked]:
    problem, reference = parse(_Problem, read_yaml(document), document), document.with_name("reference.py")
    try:
        interface = _interface(reference, search.relative(reference))
    except ValueError as error:
        reason = f"Its problem has an interface of its own: {error}. Describe it in kaudit.toml."
        yield from (search.cannot_run(path, reason) for path in candidates)
        return
    timed, checked = search.shapes(interface.shapes)
    model, rivals = interface.model, tuple(map(search.relative, candidates))
    # A cosine is the format's way to allow any precision, and each arm gets a state of its own to update.
    lenient = Allow(lower_precision=True, inplace_inputs=True) if "cos_sim" in (problem.tolerance or {}) else Allow()
    for path, relative in zip(candidates, rivals, strict=True):
        yield Task(
            name=relative.removesuffix(".py"),
            root=search.root,
            reference=model,
            candidate=replace(model, path=relative, line=top_level_names(read_module(path)).get(model.name, 1)),
            baseline=model,
            inputs=interface.inputs,
            init_inputs=interface.init_inputs,
            settings=search.settings_with(shapes=timed, allow=lenient),
            rivals=rivals,
            checked_shapes=checked,
            tolerances=_tolerances(problem),
            copies_weights=True,
            forbidden=tuple(filter(None, problem.forbidden or ())),
            remark=interface.remark,
        )


def _interface(reference: Path, relative: str) -> _Interface:
    """Raises ValueError for one that kaudit does not know."""
    names = top_level_names(read_module(reference))
    is_decode = names.keys() >= _DECODE_NAMES and "get_inputs" not in names
    if not is_decode and (missing := PROBLEM_NAMES - names.keys()):
        raise ValueError(f"reference.py does not define {', '.join(sorted(missing))}")
    shapes = _shapes(reference.with_name("shapes.py"))

    def entry(name: str) -> Entry:
        return Entry(relative, name, names[name], eval_mode=name in ("Model", "run"))

    if is_decode:
        model = entry("Model").wrapped("as_decode_step", _checked_keys(reference))
        inputs = entry("init_state").wrapped("decode_inputs")
        initial = entry("build_config").wrapped("decode_init_inputs")
        return _Interface(model, inputs, initial, shapes, "Each call is one decode step, on a fresh state.")
    if "run" in names and _gives_no_inputs(reference):
        model = entry("run").wrapped("as_rollout", _checked_keys(reference))
        inputs = entry("run").wrapped("rollout_inputs")
        initial = entry("get_init_inputs").wrapped("rollout_init_inputs")
        return _Interface(model, inputs, initial, shapes, _ROLLOUT_REMARK)
    for_globals = [_for_globals(shape, names) for shape in shapes]
    return _Interface(entry("Model"), entry("get_inputs"), entry("get_init_inputs"), for_globals)


def _gives_no_inputs(reference: Path) -> bool:
    for statement in parse_module(reference).body:
        match statement:
            case ast.FunctionDef(name="get_inputs", body=[*_, ast.Return(value=ast.List(elts=[]))]):
                return True
    return False


def _checked_keys(reference: Path) -> list[JsonValue]:
    """Those by which check.py looks into a result."""
    nodes = ast.walk(parse_module(reference.with_name("check.py")))
    keys = {
        node.slice.value for node in nodes if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant)
    }
    if not (names := sorted(key for key in keys if isinstance(key, str))):
        raise ValueError("no check.py says which entries of a result count")
    return [*names]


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
    stated = {**(problem.tolerance or {}), **(problem.logit_tolerance or {})}
    if isinstance(cosine := stated.get("cos_sim"), float):
        # The distance between two vectors of length 1 at that angle.
        return dict.fromkeys(_USUAL, Tolerance(relative_l2=math.sqrt(2 * max(1 - cosine, 0))))
    share = _ROLLOUT_SHARE if problem.logit_tolerance else 1.0
    tolerances = {}
    named = {key.removeprefix("torch.").replace("fp8", "float8"): bound for key, bound in stated.items()}
    for dtype, bound in (_USUAL | named).items():
        pair = (bound.atol, bound.rtol) if isinstance(bound, _Pair) else bound
        atol, rtol = pair if isinstance(pair, tuple) else (pair, pair)
        tolerances[dtype] = Tolerance(atol=atol, rtol=rtol, share=share)
    return tolerances
