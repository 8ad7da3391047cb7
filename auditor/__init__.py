"""Audits kernel benchmarks. These names and those of `kaudit.auditor.model` are public."""

# ruff: noqa: F403, F405

from importlib import import_module
from typing import TYPE_CHECKING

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

if TYPE_CHECKING:
    from kaudit.auditor.api import *
else:

    def __getattr__(name: str) -> object:
        """On first use, since every worker imports this package and needs none of it."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module("kaudit.auditor.api"), name)
