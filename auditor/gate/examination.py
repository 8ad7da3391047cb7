"""What was read and run, before it is judged."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from kaudit.auditor.config.loading import LoadedConfig
from kaudit.auditor.execution import Executed
from kaudit.auditor.gate.waivers import Waivers
from kaudit.auditor.model import Change, Finding, NotChecked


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


def config_path(root: Path, config: LoadedConfig) -> str:
    return Path(os.path.relpath(config.path.resolve(), root)).as_posix() if config.path else "kaudit.toml"
