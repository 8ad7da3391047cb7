"""Reads Python that is newer than the running interpreter, with libcst, and restates it line for line."""

import re

import libcst as cst

from kaudit.auditor.source.files import TOO_DEEP, UnreadableError

# libcst's parser is native code and overflows the stack where CPython's raises, so it sees only modest nesting.
MAX_NESTING = 60
MAX_CHAIN = 1000
_EMPTY = cst.Module(body=[])


def rewrite_newer_syntax(text: str) -> str:
    """Raises SyntaxError if no version of Python accepts the text."""
    _refuse_deep_nesting(text)
    try:
        return cst.parse_module(text).visit(_Rewriter()).code
    except (cst.ParserSyntaxError, cst.CSTValidationError, cst.CSTLogicError) as error:
        raise SyntaxError(str(error)) from error
    except RecursionError as error:
        raise UnreadableError(TOO_DEEP) from error


def _refuse_deep_nesting(text: str) -> None:
    chains = [0]
    code = re.sub(r'(?s)(?<![fFtT])(?<![fFtT][rR])(""".*?"""|\'\'\'.*?\'\'\')', "", text)
    for token in re.findall(r"\\\n|[][(){}\n,]|[-+*/%@&|^~.]|\b(?:not|if|and|or|lambda|await)\b", code):
        if token in "([{":
            chains[-1] += 1
            chains.append(0)
        elif token in ")]}":
            chains = chains[:-1] or [0]
        elif token == "," or (token == "\n" and len(chains) == 1):
            chains[-1] = 0
        elif not token.endswith("\n"):
            chains[-1] += 1
        if len(chains) > MAX_NESTING or sum(chains) > MAX_CHAIN:
            raise UnreadableError("it is not valid on this Python, and nested too deeply to read as a newer one")


def _line_breaks(node: cst.CSTNode) -> int:
    return _EMPTY.code_for_node(node).count("\n")


def _continuation(node: cst.CSTNode | None) -> cst.SimpleWhitespace:
    """Whitespace that spans as many lines as a removed node did."""
    return cst.SimpleWhitespace(" " + "\\\n" * (_line_breaks(node) if node else 0))


class _Rewriter(cst.CSTTransformer):
    def leave_TypeAlias(self, original_node: cst.TypeAlias, updated_node: cst.TypeAlias) -> cst.Assign:
        target = cst.AssignTarget(updated_node.name, _continuation(original_node.type_parameters))
        return cst.Assign([target], updated_node.value, semicolon=updated_node.semicolon)

    def leave_ExceptHandler(
        self, original_node: cst.ExceptHandler, updated_node: cst.ExceptHandler
    ) -> cst.ExceptHandler:
        caught = updated_node.type
        if isinstance(caught, cst.Tuple) and not caught.lpar:
            return updated_node.with_changes(type=caught.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()]))
        return updated_node

    def on_leave(self, original_node: cst.CSTNodeT, updated_node: cst.CSTNodeT) -> cst.CSTNodeT:
        if isinstance(original_node, cst.FunctionDef | cst.ClassDef):
            gap = _continuation(original_node.type_parameters)
            return updated_node.with_changes(type_parameters=None, whitespace_after_name=gap)
        result = super().on_leave(original_node, updated_node)
        if _is_interpolated(updated_node):
            result = _as_join(original_node, updated_node)  # type: ignore[assignment]
        return result  # type: ignore[return-value]

    def visit_ConcatenatedString(self, node: cst.ConcatenatedString) -> bool:
        return False


def _is_interpolated(node: cst.CSTNode) -> bool:
    if isinstance(node, cst.ConcatenatedString):
        return _is_interpolated(node.left) or _is_interpolated(node.right)
    return type(node).__name__ in ("FormattedString", "TemplatedString")


def _pieces(node: cst.CSTNode) -> list[str]:
    if isinstance(node, cst.ConcatenatedString):
        return _pieces(node.left) + _pieces(node.right)
    if not _is_interpolated(node):
        return [_EMPTY.code_for_node(node)]
    opening, closing = (getattr(node, end, "") for end in ("start", "end"))
    pieces = []
    for part in getattr(node, "parts", ()):
        if hasattr(part, "expression"):
            pieces.append(f"str(({_EMPTY.code_for_node(part.expression.visit(_Rewriter()))}))")
        else:
            body = part.value.replace("{{", "{").replace("}}", "}")
            padding = " " if body.endswith(("\\", closing[0])) else ""
            pieces.append(re.sub("[fFtT]", "", opening) + body + padding + closing)
    return pieces


def _as_join(original: cst.CSTNode, updated: cst.CSTNode) -> cst.BaseExpression:
    """An f-string as a `join`, since its fields may reuse the quotes around it."""
    pieces = ", ".join(_pieces(updated))
    return cst.parse_expression(f"''.join([{pieces}" + "\n" * (_line_breaks(original) - pieces.count("\n")) + "])")
