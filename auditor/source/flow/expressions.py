"""Evaluates expressions to symbolic values."""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Callable
from typing import Any

from kaudit.auditor.source.files import NATIVE_SUFFIXES
from kaudit.auditor.source.flow import containers, operators, tensors
from kaudit.auditor.source.flow.events import Action, Loop, Site
from kaudit.auditor.source.flow.held_scripts import looks_like_script
from kaudit.auditor.source.flow.names import Names
from kaudit.auditor.source.flow.values import (
    ANY_ITEM,
    ANY_KEY,
    NONE,
    Function,
    Kind,
    Origin,
    Slots,
    Value,
    choice,
    constant,
    derived,
    mapping,
    sequence,
    unknown,
)

MAX_UNROLLED = 8
MAX_ARGUMENTS = 32
SHORTEST_SCRIPT = 30
_LOOKS_NATIVE = re.compile(r"#\s*include\s*[<\"]|__global__|__device__|\)\s*(?:const\s*)?\{[^}]{0,400};|\);\s*\n")
_UNARY: dict[type, Callable[[Any], Any]] = {ast.USub: operator.neg, ast.UAdd: operator.pos, ast.Invert: operator.inv}


def worth_unrolling(items: tuple[Value, ...] | None) -> bool:
    """Loops over callables or labels are followed item by item, since each item may be another arm."""
    if items is None or len(items) > MAX_UNROLLED:
        return False
    members = [member for item in items for member in (item.items() if item.slots is not None else ()) or (item,)]
    callables = (Kind.FUNCTION, Kind.PARTIAL, Kind.OBJECT, Kind.ATTRIBUTE)
    return len(items) <= 1 or any(
        member.kind in callables
        or member.text is not None
        or (member.kind == Kind.EXTERNAL and not tensors.dtype_named(member))
        for member in members
    )


def visitors(owner: type) -> dict[type, Callable[[Any, Any], Any]]:
    """Its `visit_` methods, by the kind of node that each is named after."""
    names = (name.removeprefix("visit_") for name in vars(owner) if name.startswith("visit_"))
    return {getattr(ast, name): getattr(owner, f"visit_{name}") for name in names}


class Expressions(Names):
    def evaluate(self, node: ast.expr) -> Value:
        """A kind of node with no `visit_` method gives an unknown value."""
        if type(node) is ast.Name:
            return self.look_up(node.id)
        visit: Callable[[Expressions, ast.expr], Value] | None = _VISITORS.get(type(node))
        return visit(self, node) if visit else unknown()

    def define(self, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda) -> Value:
        arguments, scope = node.args, self.frame.scope
        positional = arguments.posonlyargs + arguments.args
        pairs = [
            *zip(reversed(positional), reversed(arguments.defaults), strict=False),
            *zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True),
        ]
        defaults = {parameter.arg: self.evaluate(default) for parameter, default in pairs if default}
        scope.captured = True
        value = Value(Kind.FUNCTION, getattr(node, "name", "<lambda>"), data=Function(node, scope, defaults), slots={})
        self.definitions.setdefault(node, value)
        return value

    visit_Lambda = define

    def visit_Constant(self, node: ast.Constant) -> Value:
        value = constant(node.value)
        return self._noting_code(value, node) if type(node.value) is str and len(node.value) > 3 else value

    def _noting_code(self, value: Value, node: ast.expr) -> Value:
        if len(value.data) > SHORTEST_SCRIPT and looks_like_script(value.data):
            self.script_strings[value] = Site(self.frame.scope.source.path, node.lineno), node.end_lineno or node.lineno
        if value.data.endswith(NATIVE_SUFFIXES) or (";" in value.data and _LOOKS_NATIVE.search(value.data)):
            value.origin |= Origin.CODE
            site = Site(self.frame.scope.source.path, node.lineno)
            self.code_strings[value] = (site, node.end_lineno or node.lineno)
        return value

    def visit_JoinedStr(self, node: ast.JoinedStr) -> Value:
        parts = [
            self.evaluate(part.value) if isinstance(part, ast.FormattedValue) else constant(getattr(part, "value", ""))
            for part in node.values
        ]
        known = [part.kind == Kind.CONSTANT and not part.origin & Origin.CODE for part in parts]
        text = "".join(str(part.data) if exact else "_" for part, exact in zip(parts, known, strict=True))
        template = self._noting_code(constant(text[: 2**20]), node)
        result = derived("<format>", (template, *parts))
        if all(known) and not template.origin and len(text) < operators.MAX_FOLDED_TEXT:
            result.kind, result.data = Kind.CONSTANT, text
        return result

    def visit_Attribute(self, node: ast.Attribute) -> Value:
        return self.attribute(self.evaluate(node.value), node.attr)

    def visit_Subscript(self, node: ast.Subscript) -> Value:
        owner, key = self.evaluate(node.value), self.evaluate(node.slice)
        for option in owner.options:
            if option.kind == Kind.FUNCTION:
                return owner
        if owner.kind == Kind.OBJECT and (method := self.member(owner, "__getitem__")):
            return self.call(method, (key,), {})
        return containers.get_item(owner, key)

    def visit_Slice(self, node: ast.Slice) -> Value:
        return derived("slice", (self.evaluate(part) if part else NONE for part in (node.lower, node.upper, node.step)))

    def visit_Call(self, node: ast.Call) -> Value:
        callee = self.evaluate(node.func)
        args, more = self._spread(node.args)
        kwargs: dict[str, Value] = {}
        for keyword in node.keywords:
            value = self.evaluate(keyword.value)
            if keyword.arg:
                kwargs[keyword.arg] = value
            elif value.kind == Kind.MAPPING and ANY_ITEM not in value.own_slots():
                kwargs.update((key, item) for key, item in value.own_slots().items() if isinstance(key, str))
            else:
                kwargs["**"] = value
        if more is not None:
            kwargs["*"] = more
        self.line = (node.func.end_lineno if isinstance(node.func, ast.Attribute) else None) or node.lineno
        return self.call(callee, tuple(args), kwargs)

    def _spread(self, nodes: list[ast.expr]) -> tuple[list[Value], Value | None]:
        """The items in order, and a value for those of a `*` whose length is unknown."""
        items: list[Value] = []
        loose: list[Value] = []
        for node in nodes:
            if type(node) is not ast.Starred:
                (loose or items).append(self.evaluate(node))
                continue
            starred = self.evaluate(node.value)
            known = containers.known_items(starred)
            if known is None or len(known) > 256:
                loose.append(containers.any_item(starred))
            else:
                (loose or items).extend(known)
        return items, choice(loose) if loose else None

    def visit_Tuple(self, node: ast.Tuple | ast.List | ast.Set) -> Value:
        items, more = self._spread(node.elts)
        return sequence(items, "tuple" if isinstance(node, ast.Tuple) else "list", more)

    visit_List = visit_Set = visit_Tuple

    def visit_Dict(self, node: ast.Dict) -> Value:
        slots: Slots = {}
        for key_node, value_node in zip(node.keys, node.values, strict=True):
            value = self.evaluate(value_node)
            if key_node is None and value.kind == Kind.MAPPING:
                slots.update(value.own_slots())
            else:
                _add_entry(slots, self.evaluate(key_node) if key_node else unknown(), value)
        return mapping(slots)

    def visit_BinOp(self, node: ast.BinOp) -> Value:
        # Generated code has chains of thousands of terms, which recursion would not survive.
        chain, first = [node], node.left
        while type(first) is ast.BinOp:
            chain.append(first)
            first = first.left
        value = self.evaluate(first)
        for link in reversed(chain):
            value = operators.binary(self, operators.OPERATORS[type(link.op)], value, self.evaluate(link.right))
        return value

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Value:
        operand = self.evaluate(node.operand)
        if isinstance(node.op, ast.Not):
            known = operators.truth(operand)
            return derived("<not>", (operand,)) if known is None else constant(not known, operand.origin)
        if tensors.is_tensor(operand):
            return tensors.apply(self, "operator.neg", None, (operand,), {})
        return operators.fold(_UNARY[type(node.op)], operand) or derived("operator.neg", (operand,))

    def visit_BoolOp(self, node: ast.BoolOp) -> Value:
        decisive = isinstance(node.op, ast.Or)
        open_values = []
        for operand in node.values:
            value = self.evaluate(operand)
            known = operators.truth(value)
            if known is None or known == decisive or operand is node.values[-1]:
                open_values.append(value)
            if known == decisive:
                if not decisive:
                    return value
                break
        if len(open_values) == 1:
            return open_values[0]
        if decisive and not any(value.name.startswith(("<", "operator.")) for value in open_values):
            return choice(open_values)
        return derived("<or>" if decisive else "<and>", open_values)

    def visit_Compare(self, node: ast.Compare) -> Value:
        left, results = self.evaluate(node.left), []
        for op, operand in zip(node.ops, node.comparators, strict=True):
            right = self.evaluate(operand)
            results.append(operators.compare(self, op, left, right))
            left = right
        if len(results) == 1:
            return results[0]
        return operators.fold(lambda *held: all(held), *results) or derived("<and>", results)

    def visit_IfExp(self, node: ast.IfExp) -> Value:
        condition = self.evaluate(node.test)
        known = operators.truth(condition)
        if known is not None:
            return self.evaluate(node.body if known else node.orelse)
        return self.either(condition, lambda: self.evaluate(node.body), lambda: self.evaluate(node.orelse))

    def visit_ListComp(self, node: ast.ListComp | ast.SetComp | ast.GeneratorExp | ast.DictComp) -> Value:
        names, outer_loops = self.frame.scope.names, self.loops
        targets = [name.id for each in node.generators for name in ast.walk(each.target) if isinstance(name, ast.Name)]
        shadowed = {name: names[name] for name in targets if name in names}
        entries: list[tuple[Value, Value]] = []
        further: list[Value] = []

        def iterate(depth: int) -> bool:
            if depth == len(node.generators):
                if isinstance(node, ast.DictComp):
                    entries.append((self.evaluate(node.key), self.evaluate(node.value)))
                else:
                    entries.append((NONE, self.evaluate(node.elt)))
                return True
            generator = node.generators[depth]
            source = self.evaluate(generator.iter)
            if len(node.generators) == 1 and not generator.ifs and _is_argument_list(source):
                # Each argument keeps its place, or a wrapper would mix weights, inputs and scalars up.
                for item in (*source.parts, *(source.slots or {}).values()):
                    self.assign(generator.target, item)
                    iterate(1)
                if source.slots and not isinstance(node, ast.DictComp):
                    further.append(entries.pop()[1])
                return True
            items = containers.known_items(source)
            exact = depth < 2 and bool(items) and (worth_unrolling(items) or len(items or ()) <= 4)
            if not exact:
                self.loops = (*self.loops, Loop(trip_count(source)))
            for item in items if items and exact else (containers.any_item(source),):
                self.assign(generator.target, item)
                for condition in generator.ifs:
                    self.emit(Action.BRANCH, "filter", None, (self.evaluate(condition),))
                exact = iterate(depth + 1) and exact and not generator.ifs
            return exact

        exact = iterate(0)
        self.loops = outer_loops
        names.update(shadowed)
        if isinstance(node, ast.DictComp):
            slots: Slots = {}
            for key, value in entries:
                _add_entry(slots, key, value)
            return mapping(slots)
        values = [value for _, value in entries]
        return sequence(values, "list", *further) if exact else sequence((), "list", choice(values))

    visit_SetComp = visit_GeneratorExp = visit_DictComp = visit_ListComp

    def visit_NamedExpr(self, node: ast.NamedExpr) -> Value:
        value = self.evaluate(node.value)
        self.assign(node.target, value)
        return value

    def visit_Yield(self, node: ast.Yield | ast.YieldFrom) -> Value:
        value = self.evaluate(node.value) if node.value else NONE
        self.frame.yielded.append(containers.any_item(value) if isinstance(node, ast.YieldFrom) else value)
        if self.frame.on_yield:
            self.frame.on_yield(value)
        return unknown()

    visit_YieldFrom = visit_Yield

    def visit_Await(self, node: ast.Await | ast.Starred) -> Value:
        return self.evaluate(node.value)

    visit_Starred = visit_Await


_VISITORS = visitors(Expressions)


def trip_count(source: Value) -> int | None:
    if source.name == "range" and source.kind == Kind.RESULT:
        bounds = [part.data for part in source.parts if isinstance(part.constant, int) and abs(part.data) < 2**40]
        return len(range(*bounds)) if 0 < len(bounds) == len(source.parts) <= 3 and bounds[2:] != [0] else None
    items = containers.known_items(source)
    return None if items is None else len(items)


def _is_argument_list(value: Value) -> bool:
    """A few values in known places, some of them tensors, and perhaps others after them."""
    if value.kind != Kind.SEQUENCE or len(value.parts) > MAX_ARGUMENTS or set(value.slots or ()) - {ANY_ITEM}:
        return False
    return any(option.tensor or option.is_input for part in value.parts for option in part.options)


def _add_entry(slots: Slots, key: Value, value: Value) -> None:
    if key.kind == Kind.CONSTANT:
        slots[key.data] = value
        return
    for slot, added in ((ANY_KEY, key), (ANY_ITEM, value)):
        slots[slot] = choice((slots[slot], added)) if slot in slots else added
