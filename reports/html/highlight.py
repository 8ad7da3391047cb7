"""Splits a finding's source into coloured pieces. The template escapes them like any other text."""

from functools import lru_cache
from itertools import groupby
from pathlib import PurePosixPath
from typing import NamedTuple

from pygments.lexer import Lexer
from pygments.lexers import PythonLexer, TextLexer, get_lexer_for_filename
from pygments.token import Comment, Keyword, Name, Number, Operator, String
from pygments.util import ClassNotFound

from kaudit.auditor.model import Excerpt
from kaudit.reports.escaping import visible

# Lexers can take quadratic time on a long line, so the rest of one is shown without colour.
_COLOURED_CHARACTERS = 400

_STYLES = (
    (Comment.Preproc, "keyword"),
    (Comment, "comment"),
    (Keyword, "keyword"),
    (Operator.Word, "keyword"),
    (String, "string"),
    (Number, "number"),
    (Name.Function, "name"),
    (Name.Class, "name"),
    (Name.Decorator, "name"),
    (Name.Builtin, "name"),
)


class Piece(NamedTuple):
    style: str
    """A CSS class, or empty for plain text."""
    text: str


def source_lines(path: str, excerpt: Excerpt, *, coloured: bool = True) -> list[tuple[int, list[Piece]]]:
    """Each line's number and pieces."""
    lines = [visible(line.rstrip("\r\n"), keep="\t") for line in excerpt.lines]
    if not coloured:
        return [(number, [Piece("", line)]) for number, line in enumerate(lines, excerpt.first_line)]
    file = PurePosixPath(path)
    lexer = _lexer(f"source{file.suffix}" if file.suffix else file.name)
    rows = _pieces(lexer, [line[:_COLOURED_CHARACTERS] for line in lines])
    return [
        (number, _merged([*pieces, Piece("", line[_COLOURED_CHARACTERS:])]))
        for number, (line, pieces) in enumerate(zip(lines, rows, strict=True), excerpt.first_line)
    ]


@lru_cache(maxsize=64)
def _lexer(file_name: str) -> Lexer:
    try:
        # A search by name also scans every installed package for plugins.
        is_python = file_name.endswith(".py")
        lexer: Lexer = PythonLexer(stripnl=False) if is_python else get_lexer_for_filename(file_name, stripnl=False)
    except ClassNotFound:
        lexer = TextLexer(stripnl=False)
    return lexer


def _pieces(lexer: Lexer, lines: list[str]) -> list[list[Piece]]:
    source = "".join(f"{line}\n" for line in lines)
    tokens = list(lexer.get_tokens(source))
    if "".join(text for _, text in tokens) != source:
        # A few lexers rewrite their input, and the audited file's name chooses the lexer.
        return [[Piece("", line)] for line in lines]
    rows: list[list[Piece]] = [[]]
    for token, text in tokens:
        style = next((name for family, name in _STYLES if token[: len(family)] == family), "")
        first, *rest = text.split("\n")
        rows[-1].append(Piece(style, first))
        rows += [[Piece(style, part)] for part in rest]
    return rows[:-1]


def _merged(pieces: list[Piece]) -> list[Piece]:
    runs = groupby((piece for piece in pieces if piece.text), key=lambda piece: piece.style)
    return [Piece(style, "".join(piece.text for piece in run)) for style, run in runs]
