"""Words an exception for the judge, and tells the kernel's faults from the machine's."""

import re
import traceback
from typing import Any

from kaudit.auditor.ipc.failures import CannotCheck, Outcome, is_out_of_memory
from kaudit.auditor.worker.cures import NEEDS_GPU, find_cure
from kaudit.auditor.worker.emulation.gpu import NotModelled
from kaudit.auditor.worker.loading import MissingRequirement, Repo
from kaudit.auditor.worker.trace.recovery import CannotRecover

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


def _classify(error: BaseException) -> tuple[Outcome, str]:
    text = str(error).strip()
    if isinstance(error, SystemExit):
        return Outcome.EXITED, f"called exit({error.code!r:.60}) before it returned a result"
    if isinstance(error, MissingRequirement):
        return error.outcome, text
    if isinstance(error, NotModelled | CannotRecover):
        return Outcome.LACKING, text
    if isinstance(error, CannotCheck):
        return Outcome.DEVICE_FAULT, f"could not use the device: {text}"
    if isinstance(error, ModuleNotFoundError) and error.name and "." not in error.name:
        cure = "Install it beside kaudit, or set `pythonpath`"
        return Outcome.MISSING_PACKAGE, f"needs the package `{error.name}`. {cure}"
    compiler_said = _COMPILER_ERROR.search(text) if "\n" in text else None
    gist = compiler_said[0].strip() if compiler_said else text.partition("\n")[0]

    def raised(line: str) -> str:
        return f"raised {type(error).__name__}: {line[:500]}".rstrip(":. ")

    if is_out_of_memory(error):
        return Outcome.OUT_OF_MEMORY, raised(gist)
    if found := find_cure(error):
        outcome = Outcome.MISSING_GPU if found[1] is NEEDS_GPU else Outcome.LACKING
        return outcome, f"{raised(found[0] or gist)}. {found[1]}"
    return Outcome.UNJOINED_WORK if "unjoined work" in text else Outcome.RAISED, raised(gist)
