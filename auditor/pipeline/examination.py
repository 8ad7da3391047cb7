"""What was read and run, before it is judged."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from kaudit.auditor.gate.waivers import Waivers
from kaudit.auditor.model import Change, Finding, NotChecked
from kaudit.auditor.pipeline.execution import Executed


@dataclass(frozen=True)
class Examination:
    root: Path
    files_scanned: int
    static: list[Finding]
    unpaired: list[NotChecked]
    """Kernels that have no task."""
    unread: list[NotChecked]
    done: Executed
    waivers: Waivers
    expects_a_run: bool = True
    """False for a change that reaches no kernel, which may pass without one."""
    change: Change | None = None
    condensed: bool = False
    is_new: Callable[[Finding], bool | None] = lambda _: None
