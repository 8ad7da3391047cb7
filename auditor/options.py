"""How an audit is run."""

import math
import re
import shlex
from dataclasses import dataclass, fields
from pathlib import Path

from kaudit.auditor.errors import UsageError

_NEGATED = {"use_cache": "no_cache", "scripts": "no_scripts"}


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
    base: str | None = None
    regression: str = "report"
    baseline: Path | None = None
    """The file of accepted findings."""
    min_speedup: float | None = None
    fail_on: str = "error"
    allow_incomplete: bool = False

    def __post_init__(self) -> None:
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", self.device):
            raise UsageError(f"--device must be auto, cpu, cuda or cuda:N, not {self.device!r}")
        for flag, seconds in (("--timeout", self.timeout), ("--budget", self.budget)):
            if seconds is not None and not (math.isfinite(seconds) and seconds > 0):
                raise UsageError(f"{flag} must be a positive number of seconds, not {seconds:g}")
        for flag, ratio in (("--claimed", self.claimed), ("--min-speedup", self.min_speedup)):
            if ratio is not None and not (math.isfinite(ratio) and ratio > 0):
                raise UsageError(f"{flag} must be a positive ratio such as 3.1, not {ratio:g}")
        if self.fail_on not in ("error", "warning", "note"):
            raise UsageError(f"--fail-on must be error, warning or note, not {self.fail_on!r}")
        if self.regression not in ("report", "fail", "skip"):
            raise UsageError(f"--regression must be report, fail or skip, not {self.regression!r}")
        if self.base is not None and not self.base.strip():
            raise UsageError("--base is empty; name a revision such as origin/main")
        if self.regression == "fail" and self.base is None:
            raise UsageError("--regression fail compares with the base's kernel, so it needs --base")
        if self.static_only and (self.min_speedup is not None or self.regression == "fail"):
            raise UsageError("--static-only times nothing, so it does not go with --min-speedup or --regression fail")
        for path in self.allow_read:
            if not path.exists():
                raise UsageError(f"--allow-read {path}: no such file or folder")

    def command(self, target: Path) -> str:
        """The shell command for an audit with these options."""
        words = ["kaudit", "check", f"./{target}" if str(target).startswith("-") else str(target)]
        for field in fields(self):
            value, flag = getattr(self, field.name), _NEGATED.get(field.name, field.name).replace("_", "-")
            if value == field.default or field.name == "output":
                continue
            for item in value if isinstance(value, tuple) else [value]:
                words += [f"--{flag}"] if isinstance(item, bool) else [f"--{flag}", str(item)]
        return shlex.join(words)
