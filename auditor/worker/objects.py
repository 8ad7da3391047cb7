"""Arguments of the task's own classes, as a class's name and plain attributes. Nothing is pickled."""

import importlib
import sys
from functools import reduce
from types import SimpleNamespace
from typing import Any

from kaudit.auditor.worker.loading import Repo


def class_address(kind: type) -> tuple[str | None, str, str] | None:
    """Its file in the repo, its module and its name. None if another process could not find it."""
    module: Any = sys.modules.get(kind.__module__)
    if reduce(lambda owner, name: getattr(owner, name, None), kind.__qualname__.split("."), module) is not kind:
        return None
    return Repo.entered.relative(getattr(module, "__file__", None) or ""), kind.__module__, kind.__qualname__


def class_at(path: str | None, module: str, name: str) -> Any:
    if path is not None:
        return reduce(getattr, name.split("."), Repo.entered.module_at(path))
    return reduce(getattr, name.split("."), importlib.import_module(module))


def attributes_of(value: object) -> dict[str, Any] | None:
    """None for an object that is more than its attributes, as a compiled class's is."""
    *own, _ = type(value).__mro__
    if any(kind is not SimpleNamespace and type(vars(kind).get("__new__")) is type(len) for kind in own):
        return None
    state: Any = object.__getstate__(value)
    usual, in_slots = state if isinstance(state, tuple) else (state, None)
    return {**(usual or {}), **(in_slots or {})}


def with_attributes(kind: Any, attributes: dict[str, Any]) -> Any:
    """Past its constructor, which would draw values of its own, and past any `__setattr__`."""
    made = SimpleNamespace.__new__(kind) if issubclass(kind, SimpleNamespace) else object.__new__(kind)
    for name, value in attributes.items():
        object.__setattr__(made, name, value)
    return made
