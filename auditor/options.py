"""How an audit is run."""

import math
import shlex
from dataclasses import dataclass, fields
from pathlib import Path

from kaudit.auditor.devices.names import SPELLINGS, canonical
from kaudit.auditor.errors import UsageError

_NEGATED = {"use_cache": "no_cache", "scripts": "no_scripts", "scaling": "no_scaling"}


@dataclass(frozen=True, kw_only=True)
class Options:
    """The flags of `kaudit check`, under the same names."""

    static_only: bool = False
    config: Path | None = None
    output: Path | None = None
    """The report folder, so that the audit leaves it out."""
    device: str = "auto"
    """One, or several with commas between them."""
    seed: int | None = None
    timeout: float = 300.0
    quick: bool = False
    use_cache: bool = True
    require_sandbox: bool = False
    allow_read: tuple[Path, ...] = ()
    pythonpath: tuple[Path, ...] = ()
    scripts: bool = True
    run: tuple[str, ...] = ()
    """Commands for the scripts, instead of the configured ones and those that would be found."""
    claimed: float | None = None
    only: tuple[str, ...] = ()
    budget: float | None = None
    target_gpu: str | None = None
    base: str | None = None
    regression: str = "report"
    baseline: Path | None = None
    """The file of accepted findings."""
    select: tuple[str, ...] = ()
    """Ids or categories of rules, as are those in `ignore`."""
    ignore: tuple[str, ...] = ()
    min_speedup: float | None = None
    fail_on: str = "error"
    allow_incomplete: bool = False
    backward: bool = False
    scaling: bool = True
    resume: bool = False
    ray: str | None = None
    ray_cores: int | None = None

    def __post_init__(self) -> None:
        self._check_devices()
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
        if self.pythonpath and self.base is not None:
            raise UsageError("--pythonpath does not go with --base; set `pythonpath` in the configuration")
        if self.run and not self.scripts:
            raise UsageError("--run names a script to run, so it does not go with --no-scripts")
        for path in self.allow_read:
            if not path.exists():
                raise UsageError(f"--allow-read {path}: no such file or folder")

    @property
    def devices(self) -> list[str]:
        return [each.strip() for each in self.device.split(",")]

    def _check_devices(self) -> None:
        devices = self.devices
        if self.device != "auto" and not all(map(canonical, devices)):
            raise UsageError(f"--device must be auto, or one or more of {SPELLINGS}, not {self.device!r}")
        if len(set(map(canonical, devices))) < len(devices):
            raise UsageError(f"--device {self.device} names a device twice")
        if self.ray is not None and not self.ray.strip():
            raise UsageError("--ray is empty; give the cluster's address, or auto")
        if self.ray is not None and ":" in self.device:
            raise UsageError("With --ray the cluster chooses the GPU or the cores, so --device is auto, cpu or cuda")
        if self.ray_cores is not None and (self.ray is None or self.ray_cores < 1):
            raise UsageError("--ray-cores needs --ray, and must be at least 1")

    def command(self, target: Path) -> str:
        """The shell command for an audit with these options."""
        words = ["kaudit", "check", f"./{target}" if str(target).startswith("-") else str(target)]
        for field in fields(self):
            value, flag = getattr(self, field.name), _NEGATED.get(field.name, field.name).replace("_", "-")
            if value == field.default or field.name in ("output", "resume"):
                continue
            for item in value if isinstance(value, tuple) else [value]:
                words += [f"--{flag}"] if isinstance(item, bool) else [f"--{flag}", str(item)]
        return shlex.join(words)
