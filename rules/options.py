"""What a scan is told about the task and the tree."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from kaudit.auditor.config.cards import find_card


@dataclass(frozen=True)
class ScanOptions:
    roles: Mapping[str, str] = field(default_factory=dict)
    """Relative path or glob to `kernel`, `benchmark`, `reference` or `other`."""
    entries: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """For a kernel file, the functions or classes that the harness calls. Otherwise they are inferred."""
    exclude: tuple[str, ...] = ()
    """Globs. They never hide a file that a kernel imports."""
    skip: tuple[Path, ...] = ()
    allow_lower_precision: bool = False
    allow_inplace_inputs: bool = False
    allow_library_calls: bool | None = None
    """None when the task does not say."""
    allow_constant_inputs: bool = False
    cache_bytes: int | None = None
    """The last-level cache of whatever a script runs on. None leaves it unknown on a CPU."""
    target_gpu: str | None = None
    use_cache: bool = True

    @cached_property
    def references(self) -> tuple[str, ...]:
        return tuple(path for path, role in self.roles.items() if role == "reference")

    def cache_size(self, on_gpu: bool) -> int | None:
        return self.cache_bytes or (find_card(self.target_gpu).cache_bytes if on_gpu else None)
