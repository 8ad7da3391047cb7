import pytest

from kaudit.auditor.model import Excerpt
from kaudit.reports.html.highlight import Piece, source_lines


@pytest.mark.parametrize(("path", "style"), [("a/kernel.cu", "comment"), ("a/kernel.py", ""), ("a/kernel.zzz", "")])
def test_the_path_chooses_the_language(path: str, style: str) -> None:
    assert source_lines(path, Excerpt(first_line=3, lines=("// half",))) == [(3, [Piece(style, "// half")])]


@pytest.mark.parametrize("path", ["kernel.py", "kernel.cpp", "Makefile", "kernel.robot", ""])
@pytest.mark.parametrize("lines", [(), ("", "", 'x = """a', "", '\tb"""', ""), ("x = 1; " * 500, "y")])
def test_no_source_is_lost_or_moved(path: str, lines: tuple[str, ...]) -> None:
    rows = source_lines(path, Excerpt(first_line=1, lines=lines))
    assert tuple("".join(piece.text for piece in pieces) for _, pieces in rows) == lines


def test_a_stray_line_break_does_not_shift_the_numbers() -> None:
    rows = source_lines("notes.txt", Excerpt(first_line=7, lines=("a\rb\x0c", "c\r\n")))
    assert rows == [(7, [Piece("", r"a\rb\x0c")]), (8, [Piece("", "c")])]
