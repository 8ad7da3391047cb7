"""Reads the end of a dead worker's log. The worker wrote it, so it may place a finding and never decides one."""

import os
import re
from pathlib import Path

_DUMP = "Fatal Python error: "
"""How faulthandler starts its list of each thread's frames, innermost first."""
_FRAME = re.compile(r'^  File "(.+)", line ([1-9]\d{0,8}) in ', re.MULTILINE)
_ESCAPE = re.compile(r"\\(x[0-9a-f]{2}|u[0-9a-f]{4}|U000[0-9a-f]{5})")


def last_line(log: str) -> str:
    """Of what the audited code printed itself."""
    own = log.rpartition(_DUMP)[0] if _DUMP in log else log
    return own.strip().rpartition("\n")[2]


def crash_site(log: str, root: Path) -> tuple[str, int] | tuple[None, None]:
    """The innermost line under `root`. The thread that crashed comes first, but a native one has no frames."""
    dump = log.rpartition(_DUMP)[2] if _DUMP in log else ""
    for thread in sorted(dump.split("\n\n"), key=lambda thread: not thread.startswith("Current thread")):
        for escaped, line in _FRAME.findall(thread):
            file = Path(os.path.normpath(_ESCAPE.sub(lambda code: chr(int(code[1][1:], 16)), escaped)))
            if root in file.parents:
                return file.relative_to(root).as_posix(), int(line)
    return None, None
