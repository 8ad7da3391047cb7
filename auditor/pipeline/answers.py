"""Takes a kernel's source out of a language model's answer."""

import re

from kaudit.auditor.files.reading import parse_python
from kaudit.auditor.source.roles import DEFINES_ENTRY

# Looser than Markdown, since models put tags and prose on a fence's line.
_FENCE = re.compile(
    r"""
    ^(?P<indent>[ ]*+)
    (?: [^\n]*? (?=```\w++[ \t\r]*+$) )??           # After other text, a fence opens only with a language.
    (?P<fence>`{3,9}+|~{3,9}+) [ \t]*+ (?P<language>\w*+) [^\n]*+\n
    (?P<code>.*?)
    (?: ^(?P=indent)?[ ]{0,3}(?P=fence)
      | (?P=fence)\S{0,20}+\s*+\Z                   # At the answer's end, it may follow the last line of code.
      | \Z )
    """,
    re.MULTILINE | re.DOTALL | re.VERBOSE,
)
_PYTHON = ("", "python", "py", "python3", "triton")
_DEFINITION = re.compile(r"^(class|def) ", re.MULTILINE)


def code_in(answer: str) -> str:
    """The last Python block that defines an entry point, or else anything. Plain source is left as it is."""
    if parse_python(answer.encode(errors="replace")) is not None:  # A docstring may hold a fence.
        return answer
    blocks = [
        re.sub(rf"(?m)^ {{0,{len(block['indent'])}}}", "", block["code"])
        for block in _FENCE.finditer(answer)
        if block["language"].lower() in _PYTHON
    ]
    return [answer, *blocks, *filter(_DEFINITION.search, blocks), *filter(DEFINES_ENTRY.search, blocks)][-1]
