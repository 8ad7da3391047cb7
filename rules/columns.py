"""Finds where in its line the call of a finding starts."""

import re

from kaudit.auditor.source.flow.events import Event
from kaudit.auditor.source.project import Project
from kaudit.auditor.source.protocol import Place

_LONGEST_LINE = 2000


def column_of(place: Place, project: Project) -> int | None:
    """None unless the line holds exactly one call of that name. The finding then points at its statement."""
    if not (isinstance(place, Event) and place.path.endswith(".py") and place.op.isidentifier()):
        return None
    line = "".join(project.python(place.path).lines[place.line - 1 : place.line])[:_LONGEST_LINE]
    calls = list(re.finditer(rf"(?<!\w)(?:\w+\.)*{re.escape(place.op)}\s*[(\[]", line))
    return calls[0].start() + 1 if len(calls) == 1 else None
