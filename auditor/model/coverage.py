"""What a comparison showed of a kernel besides its outputs, and which of its code never ran."""

from typing import Literal

from kaudit.auditor.model.base import Record

UnrunKind = Literal["code", "error path", "another device", "not measured"]
Subject = Literal["arguments", "parameters", "output regions", "timed path", "randomness", "state", "ownership"]


class UnrunCode(Record):
    path: str
    first: int
    last: int
    kind: UnrunKind
    """`not measured` is code that runs on a GPU, where no line can be watched."""
    changed: bool = False
    """With `--base`: the change edits these lines."""


class Coverage(Record):
    """Of the kernel's Python and Triton, as its worker reported it. Only calls whose output was right count."""

    unrun: tuple[UnrunCode, ...] = ()
    shapes_to_add: tuple[str, ...] = ()
    """Sizes beyond a threshold in the code that were too large to try."""


class Assurance(Record):
    """One property that a pass promises. docs/threat-model.md describes each."""

    subject: Subject
    outcome: Literal["shown", "not applicable", "not shown"]
    detail: str
