"""What reading and running a repo has shown, before any verdict is decided."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kaudit.auditor.compare.records import ComparisonRun
from kaudit.auditor.config.loading import LoadedConfig
from kaudit.auditor.gate.waivers import Waivers
from kaudit.auditor.model import Change, Finding, NotChecked, Script


@dataclass
class Executed:
    runs: list[ComparisonRun] = field(default_factory=list)
    scripts: list[Script] = field(default_factory=list)
    script_findings: list[Finding] = field(default_factory=list)
    not_checked: list[NotChecked] = field(default_factory=list)
    environment: dict[str, Any] = field(default_factory=dict)
    interrupted: bool = False
    """The rest holds what was found until then. Whoever reports it raises the KeyboardInterrupt again."""


@dataclass(frozen=True)
class Examination:
    root: Path
    files_scanned: int = 0
    static: Sequence[Finding] = ()
    unread: Sequence[NotChecked] = ()
    unpaired: Sequence[NotChecked] = ()
    """Kernels that have no task."""
    done: Executed = field(default_factory=Executed)
    waivers: Waivers | None = None
    expects_a_run: bool = True
    """False for a change that reaches no kernel, which may pass without one."""
    change: Change | None = None
    condensed: bool = False
    config: LoadedConfig | None = None
    is_new: Callable[[Finding], bool | None] = lambda _: None
