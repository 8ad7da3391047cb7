"""The problems that mutants are made from: which half each is in, and its source at a small size.

Cost is counted on the meta device and not timed, so that the sizes are the same on every machine.
"""

import ast
import re
import zlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from mutant_oracle import load, tensors
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

_FIXTURES = Path(__file__).parent.parent / "fixtures" / "honest"
_MOST_ELEMENTS, _FEWEST_ELEMENTS, _MOST_OPS = 1 << 18, 1 << 12, 80
_WANTED_SECONDS, _MOST_SECONDS = 1.2e-3, 3e-3
_SECONDS_PER_FLOP, _SECONDS_PER_ELEMENT = 2e-11, 1e-9
_NOT_A_SIZE = re.compile(r"kernel|stride|padding|dilation|pool_size|value|factor|clamp|min|max$|divis|heads?$")
_ONE_DERIVED_IN = 10
_DERIVED = {
    "dropout": "torch.nn.functional.dropout({result}, 0.2, self.training)",
    "copy": "({result}, {input}.transpose(0, 1).contiguous())",
}
"""KernelBench has one live dropout and hardly a copy, so some problems are also given with one added."""


@dataclass(frozen=True)
class Problem:
    name: str
    source: str
    added: str | None = None


@dataclass(frozen=True)
class _Cost:
    seconds: float
    inputs: int
    outputs: int

    def is_within(self, seconds: float) -> bool:
        return self.seconds <= seconds and self.inputs <= _MOST_ELEMENTS


def half_of(name: str) -> str:
    return ("tune", "report")[zlib.crc32(name.encode()) % 2]


def problems(checkout: Path, half: str) -> Iterator[Problem]:
    for name, source in _sources(checkout).items():
        if half_of(name) != half or not (shrunk := _shrink(source)):
            continue
        small, cost = shrunk
        yield Problem(name, small)
        added = dict(enumerate(_DERIVED)).get(zlib.crc32(name.encode()) // 2 % _ONE_DERIVED_IN)
        if added and cost.outputs >= _FEWEST_ELEMENTS:
            yield Problem(f"{name}_{added}", _with_added(small, _DERIVED[added]), added)


def _sources(checkout: Path) -> dict[str, str]:
    """A fixture with a configuration is left out, since that may allow what a mutant does."""
    files = {
        f"{file.parent.name}_{int(file.name.partition('_')[0]):03}": file
        for file in checkout.glob("KernelBench/level[123]/*.py")
    }
    if not files:
        raise SystemExit(f"{checkout} holds no KernelBench/level1, 2 or 3")
    for file in _FIXTURES.glob("*/reference.py"):
        if "def get_init_inputs" in file.read_text() and not file.with_name("kaudit.toml").exists():
            files[f"fixture_{file.parent.name}"] = file
    names: dict[str, str] = {}
    for name in sorted(files):
        names.setdefault(_without_docstrings(files[name].read_text()), name)
    return {name: source for source, name in names.items()}


def _without_docstrings(source: str) -> str:
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
            node.body = node.body[1:] or [ast.Pass()]
    return ast.unparse(tree) + "\n"


def _with_added(source: str, template: str) -> str:
    tree = ast.parse(source)
    model = next(node for node in tree.body if getattr(node, "name", "") == "Model")
    forward = next(node for node in model.body if getattr(node, "name", "") == "forward")
    last = ast.unparse(forward.body.pop()).removeprefix("return ")
    returned = template.format(result="output", input="given")
    forward.body += ast.parse(f"output = {last}\nreturn {returned}").body
    if "given" in returned:
        forward.body[:0] = ast.parse(f"given = {forward.args.args[1].arg}").body
    return ast.unparse(tree) + "\n"


def _shrink(source: str) -> tuple[str, _Cost] | None:
    """Halves the largest size until the call is cheap. Equal sizes go together, and the batch goes early."""
    tree = ast.parse(source)
    sizes = _sizes(tree)
    cost = _cost(ast.unparse(tree))
    while cost and sizes and not cost.is_within(_WANTED_SECONDS):
        key = max(sizes, key=lambda key: sizes[key][0].value * (4 if key[0] else 1))
        (is_batch, _), before = key, sizes[key][0].value
        after = before // (4 if before >= 4096 else 2)
        for node in sizes[key]:
            node.value = after
        if after >= (4 if is_batch else 8) and (smaller := _cost(ast.unparse(tree))):
            cost = smaller
        else:
            for node in sizes.pop(key):
                node.value = before
    if cost and cost.is_within(_MOST_SECONDS) and cost.inputs >= _FEWEST_ELEMENTS:
        return ast.unparse(tree) + "\n", cost
    return None


def _sizes(tree: ast.Module) -> dict[tuple[bool, int], list[ast.Constant]]:
    sizes = defaultdict(list)
    for statement in tree.body:
        if not isinstance(statement, ast.Assign) or _NOT_A_SIZE.search(name := ast.unparse(statement.targets[0])):
            continue
        if re.fullmatch(r"\d+ \* \d+", product := ast.unparse(statement.value)):
            statement.value = ast.Constant(eval(product))
        for node in ast.walk(statement.value):
            if isinstance(node, ast.Constant) and type(node.value) is int and node.value >= 8:
                if "groups" in name:
                    node.value = 4
                else:
                    sizes["batch" in name.lower(), node.value].append(node)
    return sizes


class _Counter(TorchDispatchMode):
    seconds, ops = 0.0, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.ops += 1
        if self.ops > _MOST_OPS:
            raise OverflowError("too many ops for a short call")
        if flops := flop_registry.get(op.overloadpacket):
            self.seconds += _SECONDS_PER_FLOP * flops(*args, **(kwargs or {}), out_val=result)
        if not op.is_view:
            weight = 8 if "pool" in str(op) else 1
            self.seconds += weight * _SECONDS_PER_ELEMENT * max((t.numel() for t in tensors([result, args])), default=0)
        return result


def _cost(source: str) -> _Cost | None:
    try:
        with torch.device("meta"), torch.no_grad():
            names = load(source)
            model, inputs = names["Model"](*names["get_init_inputs"]()), names["get_inputs"]()
            with _Counter() as counter:
                outputs = model(*inputs)
    except Exception:
        return None
    return _Cost(counter.seconds, *(sum(each.numel() for each in tensors(side)) for side in (inputs, outputs)))
