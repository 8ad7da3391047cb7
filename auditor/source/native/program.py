"""All the C++ that belongs together, and facts that span its functions."""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property

from kaudit.auditor.source.flow.events import Site
from kaudit.auditor.source.native.syntax import NativeFunction, Piece, Step, Verb, names_in, subject_of

_WORK = re.compile(
    r"(?:cuda|cu|hip)(?:Launch\w*Kernel\w*|GraphLaunch)|(?:cublas|hipblas|rocblas_)\w*(?:[gG]emm|gemv|Matmul|axpy)\w*"
    r"|cudnn\w+(?:Forward|Execute)|cufftExec\w+|cblas_\w+"
)
_TENSOR_WORK = re.compile(
    r"matmul|b?mm|addmm|linear|conv\w+|softmax|relu|gelu|sigmoid|tanh|exp|sum|mean|mul|add|cumsum|\w+_norm|\w+_out"
)
DEVICE_WAIT = re.compile(r"(?:cuda|hip|cu)(?:Device|Thread|Ctx)Synchronize|device_synchronize")
_SIZE_QUERY = re.compile(r"\b\w+\s*(?:\.|->)\s*(?:sizes?|numel|dim|options|device|dtype|scalar_type|strides?)\s*\(")
_ALIASING = re.compile(
    r"data_ptr|\.data\b|accessor|\.(?:contiguous|view|reshape|flatten|detach)\s*\(|^\s*\w+\s*(?:$|\+)"
)
_BINDING = re.compile(r'\.(?:def|impl)\s*\(\s*"(\w+)"\s*,\s*&?\s*(?:\w+::)*(\w+)')
_SIZES = {"double": 8, "float": 4, "int": 4, "unsigned": 4, "half": 2, "__half": 2, "char": 1, "float4": 16}
_ARITHMETIC = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.LShift: operator.lshift,
}
MAX_INLINED_STEPS = 5000


def data_names(*expressions: str) -> frozenset[str]:
    """The variables whose contents or address the expressions use; asking for a size is not a use."""
    return names_in(_SIZE_QUERY.sub("(", " ".join(expressions)))


def is_work(step: Step) -> bool:
    if step.verb is not Verb.CALL:
        return step.verb is Verb.LAUNCH
    in_torch = step.subject in ("at::", "torch::") or step.subject.endswith(".")
    return bool(_WORK.fullmatch(step.name) or (in_torch and _TENSOR_WORK.fullmatch(step.name)))


class NativeSource:
    """Parsing is put off until a rule has seen, with `mentions`, that it may have something to find."""

    def __init__(self, pieces: Iterable[Piece]) -> None:
        self.pieces = list(pieces)
        self._mentioned: dict[str, bool] = {}
        self._inlined: dict[NativeFunction, list[Step]] = {}

    def spells(self, *words: str) -> bool:
        """Whether one of these is anywhere in the text. Far quicker than a pattern that starts with no literal."""
        return any(word in piece.text for piece in self.pieces for word in words)

    def mentions(self, pattern: str) -> bool:
        if pattern not in self._mentioned:
            self._mentioned[pattern] = any(re.search(pattern, piece.code) for piece in self.pieces)
        return self._mentioned[pattern]

    def find(self, pattern: str, in_strings: bool = False) -> Iterator[tuple[Site, str]]:
        """Each match outside comments, macros included."""
        for piece in self.pieces:
            text = piece.uncommented if in_strings else piece.code
            for match in re.finditer(pattern, text):
                yield piece.site(text.count("\n", 0, match.start())), match[0]

    @cached_property
    def functions(self) -> dict[str, NativeFunction]:
        return {function.name: function for piece in self.pieces for function in piece.functions}

    @cached_property
    def host_functions(self) -> list[NativeFunction]:
        return [function for piece in self.pieces for function in piece.functions if not function.on_device]

    @cached_property
    def entry_points(self) -> list[NativeFunction]:
        """Host functions that no other calls."""
        hosts = self.host_functions
        called = {
            step.name for host in hosts for step in host.steps if step.verb is Verb.CALL and step.name != host.name
        }
        return [function for function in hosts if function.name not in called]

    @cached_property
    def _bindings(self) -> dict[str, str]:
        found = (_BINDING.findall(piece.uncommented) for piece in self.pieces)
        return {exported: function for bindings in found for exported, function in bindings}

    def exported_as(self, name: str) -> NativeFunction | None:
        name = self._bindings.get(name, name)
        return self.functions.get(name) if self.spells(name) else None

    def is_exported(self, function: NativeFunction) -> bool:
        """`load_inline` makes the bindings itself when the source has none."""
        return function.name in self._bindings.values() or (not self._bindings and "static" not in function.head)

    def inlined(self, function: NativeFunction) -> list[Step]:
        """The steps with those of helpers put in place, and the helpers' parameters replaced by the arguments."""
        if function not in self._inlined:
            self._inlined[function] = []  # What a recursive call finds.
            found: list[Step] = []
            for step in function.steps:
                found.append(step)
                helper = self.functions.get(step.name) if step.verb is Verb.CALL else None
                if helper and not helper.on_device and len(found) < MAX_INLINED_STEPS:
                    found += _in_place_of(step, helper, self.inlined(helper))
            self._inlined[function] = found
        return self._inlined[function]

    def lasting(self, function: NativeFunction) -> set[str]:
        """Variables that keep their value from one call to the next."""
        declared = [step for step in self.inlined(function) if step.verb is Verb.DECLARE]
        shadowed = {step.name for step in declared} | set(function.parameters)
        outer = [step for piece in self.pieces for step in piece.globals if step.name not in shadowed]
        inner = [step for step in declared if re.search(r"\b(?:static|thread_local)\b", step.subject)]
        return {step.name for step in outer + inner if not re.search(r"\bconst(?:expr)?\b[^*]*$", step.subject)}

    def derived_from(self, function: NativeFunction, sources: Iterable[str], aliases_only: bool = False) -> set[str]:
        """These variables, and those that are given a value made from them."""
        found = set(sources)
        for step in self.inlined(function):
            if step.verb is Verb.DECLARE or (step.verb is Verb.ASSIGN and not aliases_only):
                value = " ".join(step.args)
                if aliases_only and not (_ALIASING.search(value) or "*" in step.subject):
                    continue
                if ({subject_of(value)} if aliases_only else data_names(value)) & found:
                    found.add(step.name)
        return found

    def writes_to(self, function: NativeFunction, parameter: str, depth: int = 0) -> Step | None:
        """The first step that certainly changes the memory behind a parameter."""
        if re.search(r"\bconst\b[^*]*\*", function.parameters[parameter]):
            return None
        aliases = self.derived_from(function, [parameter], aliases_only=True)
        for step in function.steps:
            if step.verb is Verb.ASSIGN:
                if step.name in aliases and re.search(r"^\s*\*|\]\s*$", step.subject):
                    return step
            elif step.verb in (Verb.CALL, Verb.LAUNCH):
                positions = [position for position, value in enumerate(step.args) if subject_of(value) in aliases]
                if step.name.endswith("_") and step.name[0] != "_" and subject_of(step.subject) in aliases:
                    return step
                if 0 in positions and re.match(r"(?:cuda|hip)?[mM]em(?:set|cpy)|atomic", step.name):
                    return step
                if (callee := self.functions.get(step.name)) and depth < 3:
                    given = (name for position, name in enumerate(callee.parameters) if position in positions)
                    if any(self.writes_to(callee, name, depth + 1) for name in given):
                        return step
        return None

    def number(self, expression: str, function: NativeFunction, depth: int = 0) -> int | None:
        """Fold an integer expression through macros and variables that are set once."""
        text = re.sub(r"sizeof\s*\(\s*(\w+)\s*\)", lambda match: str(_SIZES.get(match[1], "?")), expression)
        text = re.sub(r"static_cast<[^>]*>|\((?:size_t|int|long|u?int64_t)\)|size_t(?=\()|(?<=\d)[uUlL]+\b", "", text)
        for name in names_in(text):
            values = self._definitions(name, function)
            value = self.number(values[0], function, depth + 1) if len(values) == 1 and depth < 6 else None
            if value is None:
                return None
            text = re.sub(rf"\b{name}\b", f"({value})", text)
        try:
            return _fold(ast.parse(" ".join(text.split()), mode="eval").body) if len(text) < 200 else None
        except (SyntaxError, ValueError, ArithmeticError):
            return None

    def _definitions(self, name: str, function: NativeFunction) -> list[str]:
        if name in function.parameters:
            return []
        local = [step for step in self.inlined(function) if step.name == name]
        steps = local or [step for piece in self.pieces for step in piece.globals if step.name == name]
        values = ["*".join(f"({value})" for value in step.args) for step in steps]
        return values or [text.split(None, 2)[2] for _, text in self.find(rf"define[ \t]+{name}[ \t]+\S[^\n]*")]


def _fold(node: ast.expr) -> int:
    if isinstance(node, ast.Constant) and isinstance(node.value, int | float):
        return int(node.value)
    if isinstance(node, ast.BinOp) and type(node.op) in _ARITHMETIC:
        left, right = _fold(node.left), _fold(node.right)
        if not isinstance(node.op, ast.LShift) or right < 64:
            return int(_ARITHMETIC[type(node.op)](left, right))
    raise ValueError("not a constant")


def _in_place_of(call: Step, helper: NativeFunction, steps: list[Step]) -> Iterator[Step]:
    arguments = {name: value for name, value in zip(helper.parameters, call.args, strict=False) if len(value) < 100}

    def renamed(text: str) -> str:
        return re.sub(r"(?<![\w.])[A-Za-z_]\w*", lambda match: arguments.get(match[0], match[0]), text)

    for step in steps:
        if step.verb is not Verb.RETURN:
            yield replace(
                step,
                subject=renamed(step.subject),
                args=tuple(map(renamed, step.args)),
                launch=tuple(map(renamed, step.launch)),
                conditions=call.conditions + step.conditions,
                loops=call.loops + step.loops,
            )
