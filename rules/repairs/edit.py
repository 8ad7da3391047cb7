"""An edit of one file, as changes to the nodes of its tree."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import libcst as cst
from libcst import helpers

from kaudit.rules.repairs.code import Code, text

Statements = Sequence[cst.BaseStatement]


@dataclass(frozen=True)
class Edit:
    description: str
    replace: Mapping[Any, cst.CSTNode] = field(default_factory=dict)
    before: Mapping[Any, Statements] = field(default_factory=dict)
    after: Mapping[Any, Statements] = field(default_factory=dict)
    remove: Statements = ()
    """Each takes the comments above it along."""
    imports: tuple[str, ...] = ()
    """Modules that the new code uses. Each is imported unless it already is."""
    safe: bool = True
    """False makes it unsafe, even if the rule's fixes are safe."""

    def apply(self, code: Code) -> tuple[str, bytes] | None:
        """The file's path and its new content. None if the edit spans files."""
        nodes = [*self.replace, *self.before, *self.after, *self.remove]
        file = code.file_of(nodes[0])
        if any(code.file_of(node) is not file for node in nodes):
            return None
        module = file.module.visit(_Applier(self))
        for name in self.imports:
            if not code.bindings(name, nodes[0]):
                module = _with_import(module, name)
        return file.path, file.written(module)


def statement(template: str, **parts: cst.BaseExpression) -> cst.BaseStatement:
    return helpers.parse_template_statement(template + "\n", cst.PartialParserConfig(), **parts)


def expression(template: str, **parts: cst.BaseExpression) -> cst.BaseExpression:
    return helpers.parse_template_expression(template, cst.PartialParserConfig(), **parts)


def above(node: cst.BaseStatement) -> Sequence[cst.EmptyLine]:
    return getattr(node, "leading_lines", ())


def copied(node: cst.BaseStatement) -> cst.BaseStatement:
    return node.with_changes(leading_lines=())


def moved(node: cst.BaseStatement) -> cst.BaseStatement:
    return node.with_changes(leading_lines=[line for line in above(node) if line.comment])


def operand(value: cst.BaseExpression) -> cst.BaseExpression:
    """In parentheses, unless it binds tightly enough without."""
    tight = cst.Name | cst.Attribute | cst.Call | cst.Subscript | cst.BaseNumber | cst.BaseString | cst.List
    if isinstance(value, tight) or value.lpar:
        return value
    return value.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])


def with_keyword(call: cst.Call, name: str, value: cst.BaseExpression) -> cst.Call:
    """In a call with an argument on each line, the new one gets a line too."""
    tight = cst.SimpleWhitespace("")
    added = cst.Arg(value, cst.Name(name), cst.AssignEqual(tight, tight))
    if not call.args:
        return call.with_changes(args=[added])
    *rest, last = call.args
    added = added.with_changes(comma=last.comma, whitespace_after_arg=last.whitespace_after_arg)
    comma = rest[-1].comma if rest and "#" not in text(rest[-1]) else cst.MaybeSentinel.DEFAULT
    return call.with_changes(args=[*rest, last.with_changes(comma=comma, whitespace_after_arg=tight), added])


def without_argument(call: cst.Call, dropped: cst.Arg) -> cst.Call:
    kept = [arg for arg in call.args if arg is not dropped]
    if kept and dropped is call.args[-1] and "#" not in text(kept[-1]):
        kept[-1] = kept[-1].with_changes(comma=dropped.comma, whitespace_after_arg=dropped.whitespace_after_arg)
    return call.with_changes(args=kept)


def _with_import(module: cst.Module, name: str) -> cst.Module:
    """In alphabetical order among the plain imports at the top."""
    body, index = list[cst.BaseStatement](module.body), int(module.get_docstring() is not None)
    first = index
    while index < len(body) and (line := text(copied(body[index]))).startswith(("import ", "from __future__")):
        if line > f"import {name}":
            break
        index += 1
    added = statement(f"import {name}")
    if index < len(body) and (index == first or text(copied(body[index])).startswith("import ")):
        added, body[index] = added.with_changes(leading_lines=above(body[index])), copied(body[index])
    return module.with_changes(body=[*body[:index], added, *body[index:]])


class _Applier(cst.CSTTransformer):
    def __init__(self, edit: Edit) -> None:
        self._edit = edit

    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
        if isinstance(original_node, cst.Module | cst.IndentedBlock):
            return updated_node.with_changes(body=self._body(original_node.body, updated_node.body))
        return self._edit.replace.get(original_node, updated_node)

    def _body(self, originals: Statements, updated: Statements) -> list[cst.BaseStatement]:
        body: list[cst.BaseStatement] = []
        gap: list[cst.EmptyLine] = []
        for original, node in zip(originals, updated, strict=True):
            group, lines = [*self._edit.before.get(original, ())], above(node)
            if original in self._edit.remove:
                gap += [line for line in lines if not line.comment]
            elif group and not any(line.comment for line in lines):
                # The new code joins the paragraph. A comment stays with the statement that it is about.
                gap += lines
                group.append(copied(node))
            else:
                group.append(node)
            group += self._edit.after.get(original, ())
            if group and gap:
                group[0], gap = group[0].with_changes(leading_lines=[*gap, *above(group[0])]), []
            body += group
        return body
