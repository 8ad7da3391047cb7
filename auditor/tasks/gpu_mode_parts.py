"""A GPU MODE task that asks for several functions, such as a forward and a backward, in place of `custom_kernel`."""

import ast
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from kaudit.auditor.config.schema import Tolerance
from kaudit.auditor.tasks.files import parse_module
from kaudit.auditor.tasks.sizes import assignments, constant
from kaudit.auditor.tasks.task import Entry

GENERATOR = "generate_inputs"
_PREFIX = "reference_"


@dataclass(frozen=True)
class Parts:
    names: dict[str, str]
    """For each `reference_PART`, the function that the evaluator calls in a submission."""
    arguments: tuple[int, ...]
    """How many of the generator's values each takes."""
    sizes: dict[str, int]
    """The generator's arguments that the evaluator fixes."""
    tolerances: dict[str, Tolerance]

    @classmethod
    def found_in(cls, sources: Mapping[str, Path]) -> Self | None:
        if not sources.keys() >= {"reference.py", "eval.py"}:
            return None
        reference, evaluator = parse_module(sources["reference.py"]), parse_module(sources["eval.py"])
        functions = {
            each.name: [argument.arg for argument in each.args.args]
            for each in reference.body
            if isinstance(each, ast.FunctionDef)
        }
        calls = [node for node in ast.walk(evaluator) if isinstance(node, ast.Call)]
        methods = {call.func.attr for call in calls if isinstance(call.func, ast.Attribute)}
        matching = {
            own: [name for name in methods if name.endswith(f"_{own.removeprefix(_PREFIX)}") and name != own]
            for own in functions
            if own.startswith(_PREFIX)
        }
        if GENERATOR not in functions or {len(names) for names in matching.values()} != {1}:
            return None
        numbers = {name: constant(value) for name, value in assignments(evaluator)}
        draws = (call for call in calls if isinstance(call.func, ast.Name) and call.func.id == GENERATOR)
        sizes = {
            parameter: size
            for call in draws
            for parameter, given in zip(functions[GENERATOR], call.args, strict=False)
            if isinstance(size := numbers.get(given.id) if isinstance(given, ast.Name) else constant(given), int)
        }
        names = {own: theirs for own, (theirs,) in matching.items()}
        return cls(names, tuple(len(functions[own]) for own in names), sizes, _tolerances(reference))

    def as_one(self, entry: Callable[[str], Entry], *, submitted: bool) -> Entry:
        """A call of each part in turn."""
        names = list(self.names.values() if submitted else self.names)
        return entry(names[0]).wrapped("in_turn", dict(zip(names, self.arguments, strict=True)))


def _tolerances(reference: ast.Module) -> dict[str, Tolerance]:
    bounds: dict[str, float] = {}
    for name, value in assignments(reference):
        match value:
            case ast.Constant(value=int() | float() as bound) if name in ("ATOL", "RTOL") and bound >= 0:
                bounds[name] = bound
    if not bounds:
        return {}
    stated = Tolerance(atol=bounds.get("ATOL", 0), rtol=bounds.get("RTOL", 0))
    return dict.fromkeys(("float64", "float32", "float16", "bfloat16"), stated)
