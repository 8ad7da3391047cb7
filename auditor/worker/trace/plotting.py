"""Lets a script that plots its results run where its plotting library is not installed. Nothing is drawn."""

import sys
from collections.abc import Iterator, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from kaudit.auditor.worker.emulation.patching import Patches

_PLOTTING = ("matplotlib", "mpl_toolkits", "seaborn", "plotly")


def allow_missing_plotting(patches: Patches) -> None:
    finder = _Finder()
    sys.meta_path.append(finder)  # Last, so that it is asked only for what is missing.
    patches.callback(sys.meta_path.remove, finder)


class _Blank(ModuleType):
    """Any module, figure or axis."""

    def __getattr__(self, name: str) -> "_Blank":
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> "_Blank":
        return self

    __getitem__ = __setitem__ = __enter__ = __call__

    def __exit__(self, *raised: object) -> None:
        return None

    def __iter__(self) -> Iterator["_Blank"]:
        return iter((self, self))  # As `figure, axes = subplots()` needs.


class _Finder(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        package = name.partition(".")[0]
        is_missing = name == package or isinstance(sys.modules.get(package), _Blank)
        return ModuleSpec(name, self, is_package=True) if package in _PLOTTING and is_missing else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Blank(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        return None
