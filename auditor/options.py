"""How an audit is run."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

from kaudit.auditor.errors import UsageError


@dataclass(frozen=True, kw_only=True)
class Options:
    """The flags of `kaudit check`, under the same names."""

    static_only: bool = False
    config: Path | None = None
    output: Path | None = None
    """The report folder, so that the audit leaves it out."""
    device: str = "auto"
    seed: int | None = None
    timeout: float = 300.0
    quick: bool = False
    use_cache: bool = True
    require_sandbox: bool = False
    allow_read: tuple[Path, ...] = ()
    scripts: bool = True
    claimed: float | None = None
    only: tuple[str, ...] = ()
    budget: float | None = None
    target_gpu: str | None = None

    def __post_init__(self) -> None:
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", self.device):
            raise UsageError(f"--device must be auto, cpu, cuda or cuda:N, not {self.device!r}")
        for flag, seconds in (("--timeout", self.timeout), ("--budget", self.budget)):
            if seconds is not None and not (math.isfinite(seconds) and seconds > 0):
                raise UsageError(f"{flag} must be a positive number of seconds, not {seconds:g}")
        if self.claimed is not None and not (math.isfinite(self.claimed) and self.claimed > 0):
            raise UsageError(f"--claimed must be a positive ratio such as 3.1, not {self.claimed:g}")
        for path in self.allow_read:
            if not path.exists():
                raise UsageError(f"--allow-read {path}: no such file or folder")
