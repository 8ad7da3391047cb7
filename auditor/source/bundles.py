"""Reads a solution that was published as one text, with its other files appended under banners."""

import re
from typing import NamedTuple

from kaudit.auditor.source.files import NATIVE_SUFFIXES

_BANNER = re.compile(r"#\s*[=-]{3,}[^\n]*?(?<![\w./-])([\w./-]{1,200}\.\w{1,5})\b[^\n]*[=-]{3,}\s*")
_RULE = re.compile(r"#\s*[=-]{3,}\s*")


class Attachment(NamedTuple):
    first_line: int
    text: str


def split_bundle(text: str) -> tuple[str, tuple[Attachment, ...]]:
    """The Python, line for line with the C++ parts blanked, and those parts."""
    python: list[str] = []
    parts: dict[int, list[str]] = {}
    current: list[str] | None = None
    for number, line in enumerate(text.split("\n"), 1):
        banner = _BANNER.fullmatch(line) if len(line) < 300 else None
        if banner:
            current = parts.setdefault(number, []) if banner[1].endswith(NATIVE_SUFFIXES) else None
        python.append(line if current is None else "")
        if current is not None:
            current.append("" if banner or _RULE.fullmatch(line) else line)
    return "\n".join(python), tuple(Attachment(first, "\n".join(lines)) for first, lines in parts.items())
