"""Replaces attributes and hooks into imports, in ways that can all be undone."""

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import reduce
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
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

    def wrap_on_import(self, module: str, attribute: str, around: Callable[..., Any]) -> None:
        """Like `wrap`, once the module is imported. The attribute may be a dotted name, such as `Timer.timeit`."""
        *owners, name = attribute.split(".")
        self.on_import(module, lambda imported: self.wrap(reduce(getattr, owners, imported), name, around))

    def compile_imports(self, is_chosen: Callable[[str], object], compile_file: Callable[[Path], CodeType]) -> None:
        """An import of a source file for which `is_chosen` is true runs the code that `compile_file` returns."""
        sys.meta_path.insert(0, finder := _CompilingFinder(is_chosen, compile_file))
        self.callback(sys.meta_path.remove, finder)


class _CompilingFinder(MetaPathFinder):
    def __init__(self, is_chosen: Callable[[str], object], compile_file: Callable[[Path], CodeType]) -> None:
        self._is_chosen, self._compile_file = is_chosen, compile_file

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path)
        if not (spec and isinstance(loader := spec.loader, SourceFileLoader) and self._is_chosen(loader.path)):
            return None
        loader.get_code = lambda fullname: self._compile_file(Path(loader.path))  # type: ignore[method-assign]
        return spec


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
