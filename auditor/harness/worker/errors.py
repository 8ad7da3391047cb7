"""Words an exception for the judge, and tells the kernel's faults from the machine's."""

import re
import traceback
from typing import Any

from kaudit.auditor.emulation.gpu import NotModelled
from kaudit.auditor.harness.failures import CannotCheck
from kaudit.auditor.harness.worker.cures import find_cure
from kaudit.auditor.harness.worker.loading import Lacking, Repo
from kaudit.auditor.trace.recovery import CannotRecover

_OUT_OF_MEMORY = re.compile(r"can't allocate memory|out of memory|Cannot allocate memory|bad_alloc", re.IGNORECASE)
_COMPILER_ERROR = re.compile(r"^.*\berror\b\s*:.*$", re.MULTILINE)


def describe_error(error: BaseException, repo: Repo | None) -> dict[str, Any]:
    places = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, SyntaxError) and error.filename:
        places.append((error.filename, error.lineno))
    inside = [(path, line) for file, line in places if repo and (path := repo.relative(file))]
    path, line = inside[-1] if inside else (None, None)
    outcome, message = _classify(error)
    if repo is not None:
        message = message.replace(f"{repo.root}/", "")
    return {"outcome": outcome, "message": message[:1000], "path": path, "line": line or None}


def _classify(error: BaseException) -> tuple[str, str]:
    text = str(error).strip()
    if isinstance(error, SystemExit):
        return "exited", f"called exit({error.code!r:.60}) before it returned a result"
    if isinstance(error, Lacking | NotModelled | CannotRecover):
        return "lacking", text
    if isinstance(error, CannotCheck):
        return "lacking", f"could not use the device: {text}"
    if isinstance(error, ModuleNotFoundError) and error.name and "." not in error.name:
        return "lacking", f"needs the package `{error.name}`. Install it beside kaudit, or set `pythonpath`"
    compiler_said = _COMPILER_ERROR.search(text) if "\n" in text else None
    gist = compiler_said[0].strip() if compiler_said else text.partition("\n")[0]

    def raised(line: str) -> str:
        return f"raised {type(error).__name__}: {line[:500]}".rstrip(":. ")

    if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(text):
        return "out-of-memory", raised(gist)
    if found := find_cure(error):
        return "lacking", f"{raised(found[0] or gist)}. {found[1]}"
    return "raised", raised(gist)
