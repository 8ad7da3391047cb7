"""The audited files as libcst trees: where a node is, what encloses it, and what its names refer to."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, fields
from difflib import SequenceMatcher
from functools import cached_property
from typing import TypeVar

import libcst as cst
from libcst import metadata

from kaudit.auditor.source.protocol import Place

Node = TypeVar("Node", bound=cst.CSTNode)
_BLOCKS = (cst.Module, cst.IndentedBlock)
_NO_MODULE = cst.Module([])
_MOST_HOPS = 8


def text(node: cst.CSTNode) -> str:
    return _NO_MODULE.code_for_node(node).strip()


def last_name(node: cst.CSTNode) -> str:
    """`c` for `a.b.c` and for `a.b.c(...)`."""
    node = node.func if isinstance(node, cst.Call) else node
    node = node.attr if isinstance(node, cst.Attribute) else node
    return node.value if isinstance(node, cst.Name) else ""


@dataclass
class File:
    path: str
    data: bytes
    wrapper: metadata.MetadataWrapper

    @property
    def module(self) -> cst.Module:
        return self.wrapper.module

    def written(self, edited: cst.Module) -> bytes:
        """Lines that the edit leaves alone are taken from the file, since libcst respells a few, as at a file's end."""
        original, old, new = (each.splitlines(keepends=True) for each in (self.data, self.module.bytes, edited.bytes))
        changes = SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
        parts = (
            original[start:stop] if kind == "equal" else new[first:last] for kind, start, stop, first, last in changes
        )
        return b"".join(map(b"".join, parts))

    @cached_property
    def source(self) -> str:
        return self.module.code

    @cached_property
    def spans(self) -> Mapping[cst.CSTNode, metadata.CodeRange]:
        """Inner nodes come before the nodes around them."""
        return self.wrapper.resolve(metadata.PositionProvider)

    @cached_property
    def scopes(self) -> Mapping[cst.CSTNode, metadata.Scope | None]:
        return self.wrapper.resolve(metadata.ScopeProvider)

    @cached_property
    def reads(self) -> list[cst.Name]:
        accesses = (access.node for scope in set(self.scopes.values()) if scope for access in scope.accesses)
        names = {_root_name(node) for node in accesses}
        return [node for node in self.spans if isinstance(node, cst.Name) and node in names]


def _root_name(node: cst.CSTNode) -> cst.CSTNode:
    return _root_name(node.value) if isinstance(node, cst.Attribute) else node


def _parents_in(module: cst.Module) -> Iterator[tuple[cst.CSTNode, cst.CSTNode]]:
    """Not libcst's `ParentNodeProvider`, which copies every node twice and took a third of the time of patching."""
    pending: list[cst.CSTNode] = [module]
    while pending:
        parent = pending.pop()
        for value in (getattr(parent, field.name) for field in fields(parent)):
            for child in value if isinstance(value, list | tuple) else (value,):
                if isinstance(child, cst.CSTNode):
                    pending.append(child)
                    yield child, parent


class Code:
    def __init__(self, read: Callable[[str], bytes | None]) -> None:
        """`read` gives None for a file that no fix may touch."""
        self._read = read
        self._files: dict[str, File | None] = {}
        self._parents: dict[cst.CSTNode, cst.CSTNode] = {}

    def file(self, path: str) -> File | None:
        if path not in self._files:
            self._files[path] = self._parse(path)
        return self._files[path]

    def forget(self, path: str) -> None:
        self._files.pop(path, None)

    def _parse(self, path: str) -> File | None:
        if (data := self._read(path)) is None:
            return None
        try:
            module = cst.parse_module(data)
            if len(module.bytes.splitlines()) != len(data.splitlines()):
                return None
        except (cst.ParserSyntaxError, SyntaxError, ValueError, LookupError):
            return None
        file = File(path, data, metadata.MetadataWrapper(module, unsafe_skip_copy=True))
        self._parents.update(_parents_in(module))
        return file

    def file_of(self, node: cst.CSTNode) -> File:
        *_, module = self.around(node)
        return next(file for file in self._files.values() if file and file.module is module)

    def parent(self, node: cst.CSTNode) -> cst.CSTNode | None:
        return self._parents.get(node)

    def around(self, node: cst.CSTNode) -> Iterator[cst.CSTNode]:
        """The node itself, and then each that encloses it."""
        yield node
        while node in self._parents:
            yield (node := self._parents[node])

    def enclosing(self, node: cst.CSTNode, kind: type[Node]) -> Node | None:
        return next((each for each in self.around(node) if isinstance(each, kind)), None)

    def inside(self, outer: cst.CSTNode, kind: type[Node]) -> list[Node]:
        return [node for node in self.file_of(outer).spans if isinstance(node, kind) and outer in self.around(node)]

    def line(self, node: cst.CSTNode) -> int:
        return self.file_of(node).spans[node].start.line

    def at(self, place: Place, kind: type[Node]) -> list[Node]:
        """The nodes that cover a line, inner ones first."""
        spans = file.spans.items() if (file := self.file(place.path)) else ()
        return [
            node for node, span in spans if span.start.line <= place.line <= span.end.line and isinstance(node, kind)
        ]

    def statement_at(self, place: Place) -> cst.BaseStatement | None:
        return next(iter(self.at(place, cst.BaseStatement)), None)  # type: ignore[type-abstract]

    def statement(self, node: cst.CSTNode) -> cst.BaseStatement:
        return next(each for each in self.around(node) if isinstance(each, cst.BaseStatement))

    def block(self, statement: cst.BaseStatement) -> list[cst.BaseStatement]:
        parent = self.parent(statement)
        return list(parent.body) if isinstance(parent, _BLOCKS) else [statement]

    def neighbour(self, statement: cst.BaseStatement, step: int) -> cst.BaseStatement | None:
        block = self.block(statement)
        index = block.index(statement) + step
        return block[index] if 0 <= index < len(block) else None

    def in_one_block(self, one: cst.CSTNode, other: cst.CSTNode) -> tuple[cst.BaseStatement, cst.BaseStatement] | None:
        """The two statements of one block that hold them."""
        ours, theirs = (
            {self.parent(each): each for each in self.around(node) if isinstance(each, cst.BaseStatement)}
            for node in (one, other)
        )
        block = next((block for block in ours if block in theirs and isinstance(block, _BLOCKS)), None)
        return (ours[block], theirs[block]) if block and ours[block] is not theirs[block] else None

    def bindings(self, name: str, at: cst.CSTNode) -> set[cst.CSTNode]:
        """Every node that gives a value to the variable which `name` means there."""
        scopes = self.file_of(at).scopes
        scope = next((scopes[each] for each in self.around(at) if each in scopes), None)
        return {each.node for each in (scope[name] if scope else ()) if isinstance(each, metadata.Assignment)}

    def binding(self, name: cst.CSTNode) -> cst.CSTNode | None:
        """The last one above this use of a name, or else the only one."""
        if not isinstance(name, cst.Name):
            return None
        found = sorted(self.bindings(name.value, name), key=self.line)
        above = [each for each in found if self.line(each) < self.line(name)]
        return above[-1] if above else found[0] if len(found) == 1 else None

    def assigned(self, name: cst.CSTNode) -> cst.BaseExpression | None:
        """The expression that was assigned to a name, alone or as one of a tuple."""
        holder = self.parent(binding) if (binding := self.binding(name)) else None
        if isinstance(holder, cst.AnnAssign):
            return holder.value
        assignment = self.enclosing(holder, cst.Assign) if holder else None
        if assignment and isinstance(holder, cst.AssignTarget):
            return assignment.value
        if assignment and isinstance(targets := assignment.targets[0].target, cst.Tuple):
            values = assignment.value.elements if isinstance(assignment.value, cst.Tuple) else ()
            if len(values) == len(targets.elements) and holder in targets.elements:
                return values[targets.elements.index(holder)].value
        return None

    def followed(self, value: cst.BaseExpression) -> cst.BaseExpression:
        """Where a value is written, through any plain assignments."""
        for _ in range(_MOST_HOPS):
            value = self.assigned(value) or value
        return value

    def names_in(self, node: cst.CSTNode) -> list[cst.Name]:
        """The variables that it reads, other than its own."""
        read = (name for name in self.file_of(node).reads if node in self.around(name))
        return [name for name in read if not any(node in self.around(each) for each in self.bindings(name.value, name))]

    def can_use(self, names: Iterable[cst.Name], at: cst.CSTNode) -> bool:
        """Whether each name means the same at another place, and has its value by then."""
        return all(self._can_use(name, at) for name in names)

    def _can_use(self, name: cst.Name, at: cst.CSTNode) -> bool:
        found = self.bindings(name.value, name)
        if found != self.bindings(name.value, at):
            return False
        scopes, (first, last) = self.file_of(at).scopes, sorted((self.line(name), self.line(at)))
        own = [each for each in found if scopes.get(each) is scopes.get(at) and not isinstance(each, cst.Param)]
        if len(own) < len(found) or not own:
            return not any(first <= self.line(each) < last for each in own)
        if self.line(at) < self.line(name) and any(first <= self.line(each) < last for each in own):
            return False
        latest = max((each for each in own if self.line(each) < self.line(at)), key=self.line, default=None)
        if latest is None or latest is not self.binding(name):
            return False
        branches = (each for each in self.around(latest) if isinstance(self.parent(each), cst.If))
        return all(each in self.around(at) or each not in self.around(name) for each in branches)

    def fresh_name(self, wanted: str, at: cst.CSTNode) -> str:
        taken = set(re.findall(r"\w+", self.file_of(at).source))
        return next(
            name for name in (wanted, *(f"{wanted}_{n}" for n in range(2, len(taken) + 3))) if name not in taken
        )

    def arguments(self, call: cst.Call, function: cst.FunctionDef | None = None) -> dict[str | int, cst.Arg]:
        """By the parameter's name where the function is known, and otherwise by keyword or position."""
        known = function or self.binding(call.func)
        names = [each.name.value for each in known.params.params] if isinstance(known, cst.FunctionDef) else []
        return {
            arg.keyword.value if arg.keyword else names[index] if index < len(names) else index: arg
            for index, arg in enumerate(call.args)
        }
