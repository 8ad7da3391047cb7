"""Replaces attributes, also in modules that have not been imported yet, and can undo it all."""

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_ABSENT = object()


class Patches(ExitStack):
    def set(self, owner: Any, name: str, value: Any) -> None:
        before = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)
        self.callback(lambda: delattr(owner, name) if before is _ABSENT else setattr(owner, name, before))

    def wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """`around` gets the original, and then the call's arguments."""
        original = getattr(owner, name)

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs)

        self.set(owner, name, wrapper)

    def on_import(self, name: str, patch: Callable[[ModuleType], None]) -> None:
        """Importing Triton or torch's tools costs up to seconds, which most audited code never asks for."""
        if name in sys.modules:
            patch(sys.modules[name])
            return
        watcher = next((each for each in sys.meta_path if isinstance(each, _ImportWatcher)), None)
        if watcher is None:
            sys.meta_path.insert(0, watcher := _ImportWatcher())
        waiting = watcher.waiting.setdefault(name, [])
        waiting.append(patch)
        self.callback(waiting.remove, patch)


class _ImportWatcher(MetaPathFinder):
    def __init__(self) -> None:
        self.waiting: dict[str, list[Callable[[ModuleType], None]]] = {}

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if self.waiting.get(name) else None
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_patch(module: ModuleType) -> None:
            execute(module)
            for patch in self.waiting[name]:
                patch(module)

        spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec
