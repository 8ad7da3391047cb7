"""Python that is held in a string, and handed to something that may run it."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from kaudit.auditor.source.flow.events import Action, Event
from kaudit.auditor.source.flow.values import ancestors

if TYPE_CHECKING:
    from kaudit.auditor.source.flow.interpreter import Interpreter

_SCRIPT_LINE = re.compile(r"\n[ \t]*(?:import \w|from [\w.]+ import |def \w+\(|class \w+[(:])")
_RUNNERS = ("subprocess.", "os.system", "os.exec", "os.spawn", "os.popen", "asyncio.create_subprocess")
_FIELD = re.compile(r"\{\{|\}\}|\{[^{}\n]*\}")
_MARK = re.compile(r"%(?:\(\w+\))?[sdrf]|\$\{?\w+\}?")


def looks_like_script(text: str) -> bool:
    return _SCRIPT_LINE.search(f"\n{text}") is not None  # A leading literal is sought far faster than `^`.


def follow_held_scripts(machine: Interpreter, call: Event) -> None:
    may_run = call.action is Action.OPAQUE or call.name.startswith(_RUNNERS)
    if not (may_run or call.op in ("exec", "write", "write_text", "communicate")):
        return
    sources = [each for value in (*call.args, *call.kwargs.values()) for each in ancestors(value, limit=40)]
    steps = {each.op for each in sources}
    for source in sources:
        if lines := machine.script_strings.pop(source.root, None):
            code = source.data
            # What a template is filled with becomes a name that nothing defines, and so an unknown value.
            if "format" in steps:
                code = _FIELD.sub(lambda field: field[0][0] if field[0] in ("{{", "}}") else "_", code)
            if steps & {"mod", "substitute", "safe_substitute"}:
                code = _MARK.sub("_", code)
            machine.follow_script(code, *lines, shares_names=call.op == "exec")
