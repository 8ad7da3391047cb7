"""A notebook's code cells, at the lines that the static scan gives them."""

import json
import re
from typing import NamedTuple


class Cell(NamedTuple):
    number: int
    """Among all cells, from 1."""
    line: int
    """Where its first line stands in the file."""
    code: str


def code_cells(data: bytes) -> list[Cell]:
    """Empty for a file that is not a notebook, which the static scan reports."""
    return parse_cells(data.decode("utf-8-sig", "replace")) or []


def parse_cells(text: str) -> list[Cell] | None:
    """The code cells, or None if the text is not a notebook."""
    try:
        cells = [(cell["cell_type"], "".join(cell["source"])) for cell in json.loads(text)["cells"]]
    except (ValueError, KeyError, TypeError, RecursionError):
        return None
    starts, line, position = [], 1, 0
    for match in re.finditer(r'(?<!\\)"source"\s*:\s*(?:\[\s*)?', text):
        line, position = line + text.count("\n", position, match.end()), match.end()
        starts.append(line)
    found, free = [], 1
    for index, (kind, code) in enumerate(cells):
        if kind == "code":
            line = max(starts[index] if len(starts) == len(cells) else 0, free)
            found.append(Cell(index + 1, line, code.replace("\r\n", "\n")))
            free = line + code.count("\n") + 1
    return found


def describe_line(cells: list[Cell], line: int) -> str | None:
    cell = next((each for each in reversed(cells) if each.line <= line), None)
    return f"In cell {cell.number}, line {line - cell.line + 1}." if cell else None
