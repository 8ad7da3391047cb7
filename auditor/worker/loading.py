"""Loads audited code from the scratch copy."""

import ast
import importlib
import importlib.util
import inspect
import json
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial, reduce
from importlib.machinery import SourceFileLoader
from itertools import takewhile
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, ClassVar

import torch

from kaudit.auditor.ipc.failures import Outcome
from kaudit.auditor.ipc.layout import dtype_named
from kaudit.auditor.tasks.task import Entry
from kaudit.auditor.worker.installing import Installation

WRAPPERS: dict[str, Callable[["Repo", Entry, Any], Any]] = {}
"""Filled by `formats.wrappers`, which needs this module."""


class MissingRequirement(Exception):
    """The machine or the configuration lacks something. The audited code is not at fault."""

    def __init__(self, message: str, outcome: Outcome = Outcome.LACKING) -> None:
        super().__init__(message)
        self.outcome = outcome


class _SizedLoader(SourceFileLoader):
    """Gives module-level sizes new values right where they are set, so that derived sizes follow."""

    sizes: Mapping[str, Any]

    def get_code(self, fullname: str) -> CodeType:
        tree = ast.parse(self.get_data(self.path), self.path)
        body: list[ast.stmt] = []
        for statement in tree.body:
            body.append(statement)
            if isinstance(statement, ast.Assign | ast.AnnAssign):
                names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
                for name in {node.id for node in names if isinstance(node.ctx, ast.Store)} & self.sizes.keys():
                    value = self.sizes[name]
                    # JSON has no tuples.
                    as_tuple = (
                        f"{tuple(value)!r} if {name}.__class__ is ().__class__ else " if type(value) is list else ""
                    )
                    body += ast.parse(f"{name} = {as_tuple}{value!r}").body
        tree.body = body
        return compile(tree, self.path, "exec", dont_inherit=True)


class Repo:
    entered: ClassVar["Repo"]
    """The one that this process works in."""

    def __init__(self, root: Path, pythonpath: list[str]) -> None:
        Repo.entered = self
        self.root = root
        self.sizes: Mapping[str, Any] = {}
        """Module-level variables to replace in the files that are loaded by path."""
        self._loaded: dict[str, ModuleType] = {}
        self._last_preloaded = next(reversed(sys.modules))
        sys.path[:0] = [*(str((root / folder).resolve()) for folder in pythonpath), str(root)]
        self._installation = Installation(root)
        self._installation.add(root)

    def resolve(self, entry: Entry) -> Any:
        if entry.wrapper:
            plain = replace(entry, wrapper=None, recipe=None)
            return WRAPPERS[entry.wrapper](self, plain, json.loads(entry.recipe or "null"))
        if entry.module and entry.recipe is not None:
            return getattr(importlib.import_module(entry.module), entry.name)(self, json.loads(entry.recipe))
        if entry.module:
            self._installation.add((self.root / entry.path).parent)
            module = importlib.import_module(entry.module)
        else:
            module = self.module_at(entry.path, entry.globals_from)
        self.check_provenance(entry)
        return reduce(getattr, entry.name.split("."), module)

    def add_to_path(self, folder: str) -> None:
        sys.path.insert(0, str(self.root / folder))

    def resize(self, sizes: Mapping[str, Any]) -> None:
        """The repo's modules are loaded afresh from now on, with these sizes."""
        self.sizes, self._loaded = sizes, {}
        for name in self._new_modules():
            if self.relative(getattr(sys.modules[name], "__dict__", {}).get("__file__") or ""):
                del sys.modules[name]

    def relative(self, file: str) -> str | None:
        return Path(file).relative_to(self.root).as_posix() if Path(file).is_relative_to(self.root) else None

    def module_at(self, relative: str, globals_from: str | None = None) -> ModuleType:
        if relative in self._loaded:
            return self._loaded[relative]
        path = self.root / relative
        self._installation.add(path.parent)
        folder, packages = path.parent, list[str]()
        while (folder / "__init__.py").is_file() and folder != self.root and folder.name.isidentifier():
            folder, packages = folder.parent, [folder.name, *packages]
        sys.path[:0] = {str(folder), str(path.parent)} - set(sys.path)
        if packages:
            importlib.import_module(".".join(packages))
        name = ".".join(packages if path.stem == "__init__" and packages else [*packages, path.stem.replace(".", "_")])
        if getattr(sys.modules.get(name), "__file__", None) == str(path):
            return sys.modules[name]
        if name in sys.modules or name in sys.stdlib_module_names:
            name = f"{name}_audited_{len(self._loaded)}"
        loader = _SizedLoader(name, str(path))
        loader.sizes = self.sizes
        spec = importlib.util.spec_from_file_location(name, path, loader=loader)
        assert spec is not None
        module = importlib.util.module_from_spec(spec)
        if globals_from is not None:
            inherited = vars(self.module_at(globals_from))
            vars(module).update({key: value for key, value in inherited.items() if not key.startswith("__")})
        sys.modules[name] = self._loaded[relative] = module
        loader.exec_module(module)
        return module

    def check_provenance(self, entry: Entry) -> None:
        """An installed copy of the repo's own package would have us audit other code than the reader reviews."""
        named = (entry.module or "").partition(".")[0]
        for name in self._new_modules():
            file = getattr(sys.modules.get(name), "__file__", None)
            if not file or "." in name or name in sys.stdlib_module_names or self.relative(file):
                continue
            if not Path(file).is_relative_to(self.root.parent) and (name == named or self._has_package(name)):
                raise MissingRequirement(
                    f"imported `{name}` from the installed copy at {file}, not from the audited repo. "
                    "Set `pythonpath` to the folder that holds it, and `build` if it has to be built"
                )

    def _new_modules(self) -> list[str]:
        """Touching the name of every older one would make a forked worker copy a thousand pages."""
        return list(takewhile(self._last_preloaded.__ne__, reversed(sys.modules)))

    def _has_package(self, name: str) -> bool:
        found = self.root.glob(f"*/{name}/__init__.py")
        return any(not (path.parent.parent / "__init__.py").exists() for path in found)


def configured(model: Any, entry: Entry) -> Any:
    if isinstance(model, torch.nn.Module):
        if entry.dtype:
            model.to(dtype_named(entry.dtype))
        if entry.eval_mode:
            model.eval()
    return model


def call_with_shape(function: Callable[..., Any], shape: Mapping[str, Any], **offered: Any) -> Any:
    """Pass the sizes that `function` takes, and whichever of `offered` it names."""
    return with_offers(function)(shape, **offered)


def with_offers(function: Callable[..., Any]) -> Callable[..., Any]:
    """`call_with_shape` for a function that is called often."""
    return partial(_call_with_shape, function, inspect.signature(function).parameters)


def _call_with_shape(
    function: Callable[..., Any], parameters: Mapping[str, inspect.Parameter], shape: Mapping[str, Any], **offered: Any
) -> Any:
    kinds = {parameter.kind for parameter in parameters.values()}
    extras = {name: value for name, value in offered.items() if name in parameters and name not in shape}
    if shape and all(key.isdigit() for key in shape):
        sizes = list(shape.values())
        slots = len(parameters) - len(extras)
        if slots == 1 and len(sizes) > 1 and inspect.Parameter.VAR_POSITIONAL not in kinds:
            sizes = [tuple(sizes)]
        return function(*(sizes if slots else ()), **extras)
    takes_all = inspect.Parameter.VAR_KEYWORD in kinds
    return function(**{key: size for key, size in shape.items() if takes_all or key in parameters}, **extras)
