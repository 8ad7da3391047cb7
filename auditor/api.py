"""kaudit from Python. `kaudit.auditor` has these names too. Only they and `kaudit.auditor.model` are public."""

import os
import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from kaudit.auditor.compare.harness import open_context
from kaudit.auditor.errors import UsageError
from kaudit.auditor.fuzz.saved_case import read_case
from kaudit.auditor.ipc.failures import CannotCheck
from kaudit.auditor.model import Result, Verdict
from kaudit.auditor.options import Options
from kaudit.auditor.pipeline import audit
from kaudit.auditor.pipeline.execution import replay_from_script
from kaudit.auditor.pipeline.scorer import Reason, Score
from kaudit.auditor.pipeline.scoring import Auditor
from kaudit.auditor.source.files import NATIVE_SUFFIXES, PYTHON_SUFFIXES

__all__ = [
    "Auditor",
    "Options",
    "Reason",
    "Replay",
    "Result",
    "Score",
    "UsageError",
    "Verdict",
    "check",
    "replay",
    "scan",
]


@dataclass(frozen=True)
class Replay:
    verdict: Verdict
    """`fail` while the case still breaks the kernel."""
    comparison: str
    description: str
    detail: str


def check(
    path: str | os.PathLike[str], options: Options | None = None, *, progress: Callable[[str], None] | None = None
) -> Result:
    """Audit a folder or a file. With `options.output`, also write the report there. Bad input raises UsageError.

    A KeyboardInterrupt is passed on, once what was found until then is in the report.
    """
    return audit.audit(Path(path), options or Options(), progress or (lambda _: None))


def scan(
    source: str, *, name: str = "kernel.py", role: Literal["kernel", "benchmark", "reference"] = "kernel"
) -> Result:
    """Read one file's source for known hacks, and execute nothing. The ending of `name` gives the language."""
    if not re.fullmatch(r"\w[\w.-]*", name) or not name.endswith(PYTHON_SUFFIXES + NATIVE_SUFFIXES):
        raise UsageError(f"{name!r} must be the name of a source file, such as kernel.py or kernel.cu")
    if role not in ("kernel", "benchmark", "reference"):
        raise UsageError(f"the role must be kernel, benchmark or reference, not {role!r}")
    with tempfile.TemporaryDirectory(prefix="kaudit-source-") as folder:
        Path(folder, name).write_bytes(source.encode(errors="surrogatepass"))
        Path(folder, "kaudit.toml").write_text(f'static.roles = {{ "{name}" = "{role}" }}', encoding="utf-8")
        result = check(folder, Options(static_only=True, use_cache=False))
    environment = result.environment.model_copy(update={"command": None})
    return result.model_copy(update={"target": name, "folder_in_repo": "", "environment": environment})


def replay(
    case: str | os.PathLike[str], options: Options | None = None, *, path: str | os.PathLike[str] | None = None
) -> Replay:
    """Run a saved counter-example again. `path` says where the repo is now, if it has moved."""
    file, options = Path(case), options or Options()
    saved = read_case(file)
    folder = file.resolve().parent
    target = Path(os.path.normpath(folder / saved.target) if path is None else path)
    if not target.exists():
        raise UsageError(f"{file}: the audited code is not at {target}; say where it is with --path")
    if options.config is None and saved.config is not None:
        options = replace(options, config=folder / saved.config)
    options = replace(options, static_only=False, backward=saved.backward)
    with audit.runnable_tasks(target, options) as tasks:
        outcome: tuple[Verdict, str] | None
        try:
            if task := next((task for task in tasks if task.name == saved.comparison), None):
                with open_context(options) as context:
                    from kaudit.auditor.compare.running import replay_case  # It imports torch.

                    outcome = replay_case(context, task, saved)
            else:
                root, config, _, _ = audit.find_tasks(target, options)
                outcome = replay_from_script(root, config, tasks, saved, options)
        except CannotCheck as reason:
            outcome = Verdict.INCOMPLETE, str(reason)
    if outcome is None:
        known = ", ".join(task.name for task in tasks) or "none"
        raise UsageError(f"{file}: {target} has no comparison named {saved.comparison!r}; it has: {known}")
    return Replay(outcome[0], saved.comparison, saved.recipe.description, outcome[1])
