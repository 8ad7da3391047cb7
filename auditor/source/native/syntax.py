"""Parses one piece of C++ with tree-sitter, into functions and the steps that each takes."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache, cached_property

import tree_sitter_cuda
from tree_sitter import Language, Node, Parser

from kaudit.auditor.source.files import TOO_DEEP, UnreadableError
from kaudit.auditor.source.flow.events import Site

MAX_DEPTH = 1000
_COMMENT_OR_STRING = re.compile(r'//[^\n]*|/\*.*?(?:\*/|\Z)|"(?:\\.|[^"\\\n])*"|\'(?:\\.|[^\'\\\n])\'', re.DOTALL)
_NAME = re.compile(r"(?<![\w.])[A-Za-z_]\w*|(?<=[\w)\]]\.)[A-Za-z_]\w*")
_CAST = re.compile(r"\w+_cast\s*<[^()]*>|\(\s*(?:const\s+)?[\w:]+(?:\s+const)?\s*\*+\s*\)")
# These qualifiers stand where the grammar expects a type, which would cost us the whole function.
_UNPARSED = re.compile(r"\b__(?:launch_bounds|cluster_dims|maxnreg|align)__\s*\((?:[^()\n]|\([^()\n]*\))*\)")
_LOOPS = ("for_statement", "while_statement", "do_statement", "for_range_loop")


@cache
def _parser() -> Parser:
    return Parser(Language(tree_sitter_cuda.language()))


def _blank(match: re.Match[str]) -> str:
    return " " + "\n" * match[0].count("\n")


def _text(node: Node | None) -> str:
    return node.text.decode(errors="replace") if node is not None and node.text else ""


def names_in(text: str) -> frozenset[str]:
    return frozenset(_NAME.findall(text))


def subject_of(expression: str) -> str:
    """The variable that an expression such as `(float*)&x.data[i]` is about."""
    found = _NAME.search(_CAST.sub("", expression))
    return found[0] if found else ""


class Verb(Enum):
    CALL = auto()
    LAUNCH = auto()
    DECLARE = auto()
    ASSIGN = auto()
    RETURN = auto()


@dataclass(frozen=True, eq=False)
class Condition:
    text: str
    holds: bool
    position: int


@dataclass(eq=False)
class Step:
    verb: Verb
    name: str
    """The function called, without its namespace, or the variable declared or assigned."""
    subject: str
    """What stands before a call's name, a declaration's type, or the whole target of an assignment."""
    args: tuple[str, ...]
    piece: Piece
    row: int
    conditions: tuple[Condition, ...]
    loops: tuple[int, ...]
    launch: tuple[str, ...] = ()
    """Grid, block, shared memory and stream."""
    discarded: bool = False

    @property
    def path(self) -> str:
        return self.piece.path

    @property
    def line(self) -> int:
        return self.piece.site(self.row).line

    @cached_property
    def names(self) -> frozenset[str]:
        return names_in(" ".join((*self.args, *self.launch, self.subject if self.verb is Verb.CALL else "")))


@dataclass(eq=False)
class NativeFunction:
    name: str
    head: str
    """Qualifiers and return type."""
    parameters: dict[str, str]
    """Name to declaration."""
    body: Node
    piece: Piece

    @property
    def on_device(self) -> bool:
        return "__global__" in self.head or "__device__" in self.head

    @cached_property
    def text(self) -> str:
        return _text(self.body)

    @cached_property
    def steps(self) -> list[Step]:
        return list(_steps(self.piece, self.body))


@dataclass(eq=False)
class Piece:
    """A file, or a string that starts at `first_line` and is written as `written`."""

    path: str
    text: str
    first_line: int = 1
    written: Sequence[str] = ()

    @cached_property
    def uncommented(self) -> str:
        return _COMMENT_OR_STRING.sub(lambda match: _blank(match) if match[0][0] == "/" else match[0], self.text)

    @cached_property
    def code(self) -> str:
        """Without comments or the contents of strings, line for line."""
        return _COMMENT_OR_STRING.sub(lambda match: '""' + "\n" * match[0].count("\n"), self.uncommented)

    def site(self, row: int) -> Site:
        """Escapes and continuations shift a string's rows, so look for the row's text among the written lines."""
        if not self.written:
            return Site(self.path, self.first_line + row)
        rows = self.text.split("\n")
        wanted = rows[min(row, len(rows) - 1)].strip()[:24]
        matching = [number for number, line in enumerate(self.written) if wanted in line]
        nearest = min(matching, key=lambda number: abs(number - row), default=min(row, len(self.written) - 1))
        return Site(self.path, self.first_line + nearest)

    @cached_property
    def _top_level(self) -> list[Node]:
        found = []
        pending = [_parser().parse(_UNPARSED.sub(_blank, self.code).encode(errors="replace")).root_node]
        while pending:
            node = pending.pop()
            if node.type in ("function_definition", "declaration"):
                found.append(node)
            else:
                pending += reversed(node.named_children)
        return found

    @cached_property
    def functions(self) -> list[NativeFunction]:
        found = (_function(self, node) for node in self._top_level if node.type == "function_definition")
        return [function for function in found if function]

    @cached_property
    def globals(self) -> list[Step]:
        steps = (step for node in self._top_level if node.type == "declaration" for step in _steps(self, node))
        return [step for step in steps if step.verb is Verb.DECLARE]


def _last_child(node: Node) -> Node | None:
    return node.named_children[-1] if node.named_child_count else None


def _declared_name(node: Node | None) -> str:
    while node is not None and not node.type.endswith("identifier"):
        node = node.child_by_field_name("declarator") or _last_child(node)
    return _text(node).rpartition("::")[2]


def _function(piece: Piece, node: Node) -> NativeFunction | None:
    declarator, body = node.child_by_field_name("declarator"), node.child_by_field_name("body")
    while declarator is not None and declarator.type != "function_declarator":
        declarator = declarator.child_by_field_name("declarator") or _last_child(declarator)
    listed = declarator.child_by_field_name("parameters") if declarator else None
    if declarator is None or body is None or listed is None:
        return None
    parameters = {
        _declared_name(each.child_by_field_name("declarator")) or f"<{position}>": _text(each)
        for position, each in enumerate(listed.named_children)
    }
    head = (node.text or b"")[: declarator.start_byte - node.start_byte].decode(errors="replace")
    return NativeFunction(_declared_name(declarator), head, parameters, body, piece)


def _steps(piece: Piece, body: Node) -> Iterator[Step]:
    """In the order of evaluation: a node is visited a second time once its children are done."""
    pending: list[tuple[Node, tuple[Condition, ...], tuple[int, ...], int]] = [(body, (), (), 0)]
    while pending:
        node, conditions, loops, depth = pending.pop()
        if depth < 0:
            yield from _describe(piece, node, conditions, loops)
            continue
        if depth > MAX_DEPTH:
            raise UnreadableError(TOO_DEEP, piece.site(node.start_point[0]).line)
        kind, children = node.type, node.named_children
        if kind in ("call_expression", "declaration", "assignment_expression", "update_expression", "return_statement"):
            pending.append((node, conditions, loops, -1))
        if kind == "if_statement" and len(children) > 1:
            test = _text(children[0])
            for position in reversed(range(1, len(children))):
                side = Condition(test, position == 1, node.start_byte)
                pending.append((children[position], (*conditions, side), loops, depth + 1))
            children = children[:1]
        elif kind in _LOOPS:
            loops = (*loops, node.start_byte)
        pending += [(child, conditions, loops, depth + 1) for child in reversed(children) if child.child_count]


def _describe(piece: Piece, node: Node, conditions: tuple[Condition, ...], loops: tuple[int, ...]) -> Iterator[Step]:
    def step(verb: Verb, name: str, subject: str, values: Sequence[Node]) -> Step:
        return Step(verb, name, subject, tuple(map(_text, values)), piece, node.start_point[0], conditions, loops)

    kind, children = node.type, node.named_children
    if kind == "call_expression":
        callee = re.sub(r"<[^()]*>$", "", _text(children[0]))
        subject, name = re.findall(r"(?s)^(.*?)(\w*)\s*$", callee[-200:])[0]
        configuration = next((child for child in children if child.type == "kernel_call_syntax"), None)
        call = step(Verb.LAUNCH if configuration else Verb.CALL, name, subject, children[-1].named_children)
        call.launch = tuple(map(_text, configuration.named_children)) if configuration else ()
        call.discarded = node.parent is not None and node.parent.type == "expression_statement"
        yield call
    elif kind == "declaration":
        declarators = node.children_by_field_name("declarator")
        written_type = " ".join(_text(child) for child in children if child not in declarators)
        for declarator in declarators:
            value = declarator.child_by_field_name("value") or declarator.child_by_field_name("parameters")
            listed = value is not None and value.type in ("argument_list", "parameter_list", "initializer_list")
            values = [] if value is None else value.named_children if listed else [value]
            pointer = "*" if _text(declarator).startswith("*") else ""
            yield step(Verb.DECLARE, _declared_name(declarator), written_type + pointer, values)
    elif kind == "return_statement":
        yield step(Verb.RETURN, "", "", children)
    elif children:
        target = _text(children[0])
        plain = _text(node.child_by_field_name("operator")) == "="
        yield step(Verb.ASSIGN, subject_of(target), target, children[1:] if plain else [*children[1:], node])
