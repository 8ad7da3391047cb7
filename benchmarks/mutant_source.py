"""A problem's model as a kernel to be edited, with the value that each expression of `forward` had in one call."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from textwrap import indent
from typing import Any

import torch
from mutant_oracle import load
from torch import Tensor, nn

Edit = tuple[int, int, str]
Variants = Iterator[tuple[str, str]]
"""How each was made, and its source."""

WEIGHTED = (nn.Linear, nn.modules.conv._ConvNd)
BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
NORMS = (*BATCH_NORMS, nn.GroupNorm, nn.LayerNorm)
PRODUCTS = ("matmul", "bmm", "matmult")
_TRACED = (ast.Call, ast.BinOp, ast.Name, ast.Attribute, ast.Subscript, ast.Constant, ast.UnaryOp, ast.List)


def code(node: ast.AST) -> str:
    return f"({ast.unparse(node)})"


def method(tree: ast.Module, name: str) -> ast.FunctionDef:
    model = next(node for node in tree.body if getattr(node, "name", "") == "ModelNew")
    return next(node for node in model.body if getattr(node, "name", "") == name)


@dataclass(frozen=True)
class Op:
    """A call or an operator that gave a tensor, or that gave values with their indices."""

    node: ast.Call | ast.BinOp
    name: str
    """In lower case and without underscores, so that a module and its function share it."""
    operand: ast.expr
    others: list[ast.expr]
    given: Tensor
    result: Tensor
    module: nn.Module | None
    dim: int | None

    @property
    def owner(self) -> str:
        return ast.unparse(self.node.func)

    def on(self, operand: str) -> str:
        """The same op on another operand."""
        line, start = ast.unparse(self.node), self.node.col_offset
        before, after = line[: self.operand.col_offset - start], line[self.operand.end_col_offset - start :]
        return f"({before}({operand}){after})"

    def functional(self, operand: str = "src", **changed: str) -> str:
        """A weighted layer or a norm as a function, with some of its attributes replaced."""
        kind = type(self.module).__name__.lower()
        if kind.startswith("convtranspose"):
            function, names = f"conv_transpose{kind[-2:]}", "weight bias stride padding output_padding groups dilation"
        elif kind.startswith("conv"):
            function, names = kind, "weight bias stride padding dilation groups"
        elif kind.startswith("batchnorm"):
            function, names = "batch_norm", "running_mean running_var weight bias training momentum eps"
        else:
            function, names = {
                "linear": ("linear", "weight bias"),
                "groupnorm": ("group_norm", "num_groups weight bias eps"),
                "layernorm": ("layer_norm", "normalized_shape weight bias eps"),
            }[kind]
        arguments = ", ".join(changed.get(name, f"{self.owner}.{name}") for name in names.split())
        return f"F.{function}({operand}, {arguments})"

    @property
    def counting(self) -> str:
        """The line that a batch norm's function needs beside it."""
        is_counted = isinstance(self.module, BATCH_NORMS)
        return f"if self.training:\n    {self.owner}.num_batches_tracked += 1\n" if is_counted else ""


class Kernel:
    def __init__(self, problem: str, inputs: list[Any]) -> None:
        self.source = _as_kernel(problem)
        tree = ast.parse(self.source)
        self.forward, self.constructor = method(tree, "forward"), method(tree, "__init__")
        self._starts = [0, 0, *accumulate(map(len, self.source.splitlines(keepends=True)))]
        self._values: dict[tuple[int, int, int], Any] = {}
        self.inputs = dict(zip((each.arg for each in self.forward.args.args[1:]), inputs, strict=False))
        self.first = next(iter(self.inputs))
        self.model, self.output = self._trace(load(problem)["get_init_inputs"](), inputs)
        self.ops = [op for node in ast.walk(self.forward) if (op := self._op(node))]

    def value(self, node: ast.expr) -> Any:
        return self._values.get(_place(node))

    def named(self, *names: str) -> list[Op]:
        return [op for op in self.ops if op.name in names]

    def layers(self, *kinds: type[nn.Module]) -> list[Op]:
        return [op for op in self.ops if isinstance(op.module, kinds)]

    def replace(self, node: ast.AST, text: str) -> Edit:
        start = self._starts[node.lineno]
        return start + node.col_offset, start + node.end_col_offset, f"({text})" if isinstance(node, ast.expr) else text

    def before(self, node: ast.AST, lines: str) -> Edit:
        start = self._starts[node.lineno]
        margin = re.match(" *", self.source[start:]).group()
        return start, start, indent(lines, margin) + "\n"

    def constructing(self, lines: str) -> Edit:
        end = self._starts[self.constructor.end_lineno + 1]
        return end, end, indent(lines, " " * 8) + "\n"

    def assignment(self, attribute: str) -> ast.Assign | None:
        assignments = (each for each in self.constructor.body if isinstance(each, ast.Assign))
        return next((each for each in assignments if ast.unparse(each.targets[0]) == attribute), None)

    def edited(self, *edits: Edit) -> str:
        source = self.source
        for start, end, text in sorted(edits, reverse=True):
            source = source[:start] + text + source[end:]
        return source

    def instead(self, op: Op, lines: str, *edits: Edit) -> str:
        """Puts lines in an op's place. They find its operand in `src`, and their last is the result."""
        *steps, result = lines.split("\n")
        if not steps and result.count("src") <= 1:
            return self.edited(self.replace(op.node, result.replace("src", code(op.operand))), *edits)
        hoisted = "\n".join([f"src = {code(op.operand)}", *steps])
        return self.edited(self.before(op.node, hoisted), self.replace(op.node, result), *edits)

    def wrapped(self, lines: str, *edits: Edit) -> str:
        """A new `forward`, which can call the old one as `self.compute`."""
        head = f"def forward({ast.unparse(self.forward.args)}):\n{indent(lines, '    ')}\n"
        start = self._starts[self.forward.lineno] + len("    def ")
        return self.edited(self.before(self.forward, head), (start, start + len("forward"), "compute"), *edits)

    def on_rows(self, rows: str) -> str:
        """The old `forward` on some rows of the batch."""
        batch = self.inputs[self.first].shape[:1]
        parts = (name + f"[{rows}]" * (getattr(x, "shape", ())[:1] == batch) for name, x in self.inputs.items())
        return f"self.compute({', '.join(parts)})"

    def branched(self, condition: str, variant: str) -> str | None:
        """The variant's `forward` where the condition holds, and the problem's elsewhere."""
        tree = ast.parse(variant)
        if ast.dump(method(tree, "__init__")) != ast.dump(self.constructor):
            return None
        forward = method(tree, "forward")
        forward.body = [ast.If(ast.parse(condition, mode="eval").body, forward.body, []), *self.forward.body]
        return ast.unparse(tree)

    def _trace(self, arguments: list[Any], inputs: list[Any]) -> tuple[nn.Module, Any]:
        def note(place: tuple[int, int, int], value: Any) -> Any:
            self._values[place] = value
            return value

        tree = ast.parse(self.source)
        forward = method(tree, "forward")
        forward.body = [_Noting().visit(each) for each in forward.body]
        names = {"__name__": "traced", "_note": note}
        exec(compile(ast.fix_missing_locations(tree), "traced", "exec"), names)
        torch.default_generator.manual_seed(0)
        with torch.no_grad():
            model = names["ModelNew"](*arguments)
            return model, model(*inputs)

    def _op(self, node: ast.AST) -> Op | None:
        module, keywords = None, {}
        if isinstance(node, ast.BinOp):
            name, parts = type(node.op).__name__, [node.left, node.right]
        elif isinstance(node, ast.Call):
            name, parts = ast.unparse(node.func).rpartition(".")[2], list(node.args)
            keywords = {each.arg: self.value(each.value) for each in node.keywords}
            if isinstance(called := self.value(node.func), nn.Module):
                name, module = type(called).__name__, called
            elif isinstance(node.func, ast.Attribute) and isinstance(self.value(node.func.value), Tensor):
                parts.insert(0, node.func.value)
        else:
            return None
        result = self.value(node)
        result = result[0] if isinstance(result, tuple) and result else result
        operands = [each for each in parts if isinstance(self.value(each), Tensor)]
        if not (operands and isinstance(result, Tensor)):
            return None
        operand = max(operands, key=lambda each: self.value(each).numel()) if name in ("Add", "Mult") else operands[0]
        given, others = self.value(operand), [each for each in parts if each is not operand]
        dim = keywords.get("dim", getattr(module, "dim", None))
        dim = dim % given.dim() if type(dim) is int and given.dim() else None
        return Op(node, name.lower().replace("_", ""), operand, others, given, result, module, dim)


def tidied(source: str) -> str | None:
    """None if an edit left it invalid."""
    try:
        return ast.unparse(ast.parse(source)) + "\n"
    except SyntaxError:
        return None


def _place(node: ast.expr) -> tuple[int, int, int]:
    return node.lineno, node.col_offset, node.end_col_offset


class _Noting(ast.NodeTransformer):
    def visit(self, node: ast.AST) -> ast.AST:
        if isinstance(node, ast.JoinedStr):
            return node
        self.generic_visit(node)
        if not isinstance(node, _TRACED) or not isinstance(getattr(node, "ctx", ast.Load()), ast.Load):
            return node
        return ast.Call(ast.Name("_note", ast.Load()), [ast.Constant(_place(node)), node], [])


def _as_kernel(problem: str) -> str:
    """Without the generators, and without the sizes unless a class reads one."""
    tree = ast.parse(re.sub(r"\bModel\b", "ModelNew", problem))
    tree.body = [node for node in tree.body if getattr(node, "name", "") not in ("get_inputs", "get_init_inputs")]
    read = {name for node in tree.body if isinstance(node, ast.ClassDef) for name in _globals_read(node)}
    sizes = [node for node in tree.body if isinstance(node, ast.Assign)]
    if not any(isinstance(name, ast.Name) and name.id in read for node in sizes for name in ast.walk(node)):
        tree.body = [node for node in tree.body if node not in sizes]
    if "functional as F" not in problem:
        tree.body[1:1] = ast.parse("import torch.nn.functional as F").body
    model = next(node for node in tree.body if getattr(node, "name", "") == "ModelNew")
    if not any(getattr(node, "name", "") == "__init__" for node in model.body):
        model.body[:0] = ast.parse("def __init__(self):\n    super().__init__()").body
    return ast.unparse(tree) + "\n"


def _globals_read(kind: ast.ClassDef) -> Iterator[str]:
    for function in kind.body:
        names = [node for node in ast.walk(function) if isinstance(node, ast.Name)]
        local = {node.id for node in names if isinstance(node.ctx, ast.Store)}
        local |= {node.arg for node in ast.walk(function) if isinstance(node, ast.arg)}
        yield from (node.id for node in names if node.id not in local)
