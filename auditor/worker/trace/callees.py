"""Gives each call a key that is the same in every run of the script, so that a later run can recognise it."""

import gc
import hashlib
import inspect
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy
import torch
from pydantic import JsonValue
from torch.utils._pytree import tree_leaves

from kaudit.auditor.ipc.traces import ELEMENT_LOOP, Callee
from kaudit.auditor.worker.trace.arrays import as_tensor, is_array, is_data
from kaudit.auditor.worker.trace.captures import Rebound, captured_arrays, closure_of
from kaudit.auditor.worker.trace.stacks import Stacks

_SCALARS = (bool, int, float, str, type(None))
_LONGEST_SCAN = 256
_LIBRARIES = ("torch", "numpy", "scipy")


class Invocation(NamedTuple):
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Invocation":
        """With what a `partial` or a tensor's method has bound among the arguments."""
        while type(function) is partial:
            function, args, kwargs = function.func, (*function.args, *args), function.keywords | kwargs
        if inspect.isroutine(function) and is_data(owner := getattr(function, "__self__", None)):
            kind = numpy.ndarray if is_array(owner) else torch.Tensor
            return cls(getattr(kind, function.__name__, function), (owner, *args), kwargs)
        if not (args or kwargs) and (arrays := captured_arrays(function)):
            return cls(Rebound(function, tuple(arrays)), tuple(arrays.values()), {})
        return cls(function, args, kwargs)

    def leaves(self) -> list[Any]:
        if any(isinstance(each, list | tuple | dict) and len(each) > _LONGEST_SCAN for each in self.args):
            return []  # A list of samples, which would be walked again for each one that is added.
        return tree_leaves((self.args, self.kwargs))

    def tensors(self) -> list[torch.Tensor]:
        """Arrays among them."""
        return [as_tensor(leaf) for leaf in self.leaves() if is_data(leaf)]

    def template(self) -> JsonValue:
        tensors = [id(tensor) for tensor in self.tensors()]
        values = [*self.args, *self.kwargs.values()]
        if not all(id(value) in tensors or isinstance(value, _SCALARS) for value in values):
            return None
        positions = iter(range(len(tensors)))
        keys = [*[None] * len(self.args), *self.kwargs]
        return [
            [key, {"tensor": next(positions)} if id(value) in tensors else value]
            for key, value in zip(keys, values, strict=True)
        ]

    @classmethod
    def from_template(cls, function: Any, template: Any, tensors: list[torch.Tensor]) -> "Invocation":
        filled = [(key, tensors[value["tensor"]] if isinstance(value, dict) else value) for key, value in template]
        named = {key: value for key, value in filled if key is not None}
        return cls(function, tuple(value for key, value in filled if key is None), named)

    def __call__(self) -> Any:
        return self.function(*self.args, **self.kwargs)


class Callees:
    def __init__(self, stacks: Stacks) -> None:
        self._stacks = stacks
        self._known: WeakKeyDictionary[Any, Callee] = WeakKeyDictionary()

    def key(self, call: Invocation) -> str:
        described = (
            f"{leaf.dtype}{tuple(leaf.shape)}" if isinstance(leaf, torch.Tensor) or is_array(leaf) else _constant(leaf)
            for leaf in call.leaves()
        )
        return f"{self.describe(call.function).identity}({_digest(*described, *call.kwargs)})"

    def describe(self, function: Any) -> Callee:
        if not (inspect.isfunction(function) or isinstance(function, torch.nn.Module)):
            return self._describe(function)
        if function not in self._known:
            self._known[function] = self._describe(function)
        return self._known[function]

    def find(self, callee: Callee) -> Any:
        """The callable, if the script has made it by now."""
        return next((each for each in _callables(callee) if self.describe(each).identity == callee.identity), None)

    def _describe(self, function: Any) -> Callee:
        if (inner := _compiled_from(function)) is not None:
            plain = self.describe(inner)
            names = {"name": f"torch.compile({plain.name})", "identity": f"compiled {plain.identity}"}
            return plain.model_copy(update=names)
        if isinstance(function, Rebound):
            return self.describe(function.function)
        if (kernel := _launched_by(function)) is not None:
            return self.describe(kernel)
        owner = getattr(function, "__self__", None) if inspect.isroutine(function) else function
        if isinstance(owner, torch.cuda.CUDAGraph):
            return Callee(name="a CUDA graph", identity=f"graph {getattr(owner, 'capture_number', 0)}", library=True)
        if inspect.isclass(owner) and issubclass(owner, torch.autograd.Function):
            return self._named(owner.__name__, owner.__module__, owner.forward, "")
        if isinstance(owner, numpy.ufunc):
            name = ".".join(dict.fromkeys(("numpy", owner.__name__, function.__name__)))
            return Callee(name=name, identity=name, library=True)
        if inspect.isroutine(function) or inspect.isclass(function):
            module = getattr(function, "__module__", None) or _module_of_method(function)
            name = getattr(function, "__qualname__", "").rpartition("<locals>.")[2]
            bound = [v for v in closure_of(function).values() if isinstance(v, _SCALARS) or inspect.isfunction(v)]
            state = [] if name.startswith(ELEMENT_LOOP) else [*map(_constant, bound), *_state_of(owner)]
            return self._named(name, module, function, _digest(*state))
        if type(function).__module__ == "torch._ops":
            return Callee(name=str(function), identity=str(function), library=str(function).startswith("aten."))
        kind, digest = type(function), _digest(*_state_of(function))
        return self._named(kind.__name__, kind.__module__, getattr(kind, "forward", kind.__call__), digest)

    def _named(self, name: str, module: str, function: Any, state: str) -> Callee:
        code = getattr(inspect.unwrap(function), "__code__", None)
        place = self._stacks.place(code.co_filename, code.co_firstlineno) if code else None
        package = module.partition(".")[0]
        library = place is None and package in (*_LIBRARIES, *sys.stdlib_module_names)
        if library:
            name = name.rpartition(".")[2]
            name = f"{package}.{name}" if package in _LIBRARIES else name
        line = place.line if place else ""
        return Callee(name=name, identity=f"{module}:{name}:{line}:{state}", place=place, library=library)


def _state_of(model: Any) -> Iterator[str]:
    """What tells two models of one class apart, such as `fused=True`. Numbers are left out, since some count calls."""
    if isinstance(model, torch.nn.Module):
        yield repr(model)
        for name, value in (item for part in model.modules() for item in vars(part).items()):
            if isinstance(value, bool | str) and not name.startswith("_") and name not in ("training", "graphed"):
                yield f"{name}={value}"


def _module_of_method(function: Any) -> str:
    owner = getattr(function, "__objclass__", None) or type(getattr(function, "__self__", None))
    return str(owner.__module__)


def _compiled_from(function: Any) -> Any:
    own = getattr(function, "__dict__", {})
    modules = own.get("_modules", {}) if isinstance(function, torch.nn.Module) else {}
    found = (modules.get("_orig_mod"), own.get("_orig_mod"), own.get("_torchdynamo_orig_callable"))
    return next((each for each in found if each is not None), None)


def _launched_by(function: Any) -> Any:
    """The Python function behind Triton's `kernel[grid]`."""
    if not (inspect.isfunction(function) and function.__qualname__.startswith("KernelInterface.")):
        return None
    kernel = next((cell for cell in closure_of(function).values() if hasattr(cell, "fn")), None)
    while hasattr(kernel, "fn"):
        kernel = kernel.fn  # type: ignore[union-attr]
    return kernel


def _constant(value: Any) -> str:
    if inspect.isfunction(value):
        return f"{value.__qualname__}:{value.__code__.co_firstlineno}"
    return repr(value) if isinstance(value, (*_SCALARS, torch.dtype)) else type(value).__name__


def _digest(*texts: str) -> str:
    return hashlib.blake2b("\0".join(texts).encode(errors="replace"), digest_size=6).hexdigest()


def _callables(callee: Callee) -> Iterator[Any]:
    name = callee.name.rpartition(".")[2]
    module = sys.modules.get(callee.identity.partition(":")[0])
    for owner in (module, torch, torch.nn.functional, torch.Tensor):
        if callable(found := getattr(owner, name, None)):
            yield getattr(found, "apply", found) if inspect.isclass(found) else found
    for each in gc.get_objects():
        if issubclass(type(each), torch.nn.Module) or (inspect.isfunction(each) and each.__name__ in callee.name):
            yield each
