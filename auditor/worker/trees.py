"""Nested arguments as plain data, and nested results as a flat list of tensors."""

import dataclasses
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum
from typing import Any

import numpy
import torch

from kaudit.auditor.ipc.layout import dtype_name, dtype_named
from kaudit.auditor.worker import objects
from kaudit.auditor.worker.loading import MissingRequirement

_Tensor = torch.Tensor


def encode(value: Any, name: str, leaves: list[tuple[str, torch.Tensor]]) -> Any:
    """The tree as JSON data. Its tensors go to `leaves`, each with a name that the reader will know."""
    if isinstance(value, torch.Tensor | numpy.ndarray):
        leaves.append((name, torch.as_tensor(value).detach()))
        return {"tensor" if isinstance(value, torch.Tensor) else "array": len(leaves) - 1}
    if isinstance(value, Enum) and (address := objects.class_address(type(value))):
        return {"member": [address, encode(value.value, name, leaves)]}
    if isinstance(value, numpy.generic):
        return value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list | tuple | set):
        items = [encode(item, f"{name}[{index}]", leaves) for index, item in enumerate(value)]
        if hasattr(value, "_fields") and (address := objects.class_address(type(value))):
            return {"named tuple": [address, items]}
        return {"list" if isinstance(value, list) else "set" if isinstance(value, set) else "tuple": items}
    if isinstance(value, Mapping):
        pairs = [[key, encode(item, f"{name}[{key!r}]", leaves)] for key, item in value.items()]
        return {"ordered dict" if isinstance(value, OrderedDict) else "dict": pairs}
    if isinstance(value, torch.dtype):
        return {"dtype": dtype_name(value)}
    if isinstance(value, torch.device):
        return {"device": str(value)}
    if (attributes := objects.attributes_of(value)) is not None and (address := objects.class_address(type(value))):
        return {"object": [address, [[key, encode(item, f"{name}.{key}", leaves)] for key, item in attributes.items()]]}
    raise MissingRequirement(
        f"gave a {type(value).__name__} as {name}. Inputs can be tensors, arrays, numbers, strings, dtypes and None, "
        "in lists, tuples, dicts and objects of classes that a module defines at its top level"
    )


def decode(tree: Any, tensors: Sequence[torch.Tensor]) -> Any:
    if not isinstance(tree, dict):
        return tree
    ((kind, content),) = tree.items()
    match kind:
        case "tensor":
            return tensors[content]
        case "array":
            if tensors[content].is_cuda:
                raise MissingRequirement(
                    "takes a numpy array, which cannot lie on a GPU. Pass --device cpu, or use tensors"
                )
            return tensors[content].numpy()
        case "list":
            return [decode(item, tensors) for item in content]
        case "tuple":
            return tuple(decode(item, tensors) for item in content)
        case "dict":
            return {key: decode(item, tensors) for key, item in content}
        case "ordered dict":
            return OrderedDict((key, decode(item, tensors)) for key, item in content)
        case "set":
            return {decode(item, tensors) for item in content}
        case "member":
            return objects.class_at(*content[0])(decode(content[1], tensors))
        case "named tuple":
            return objects.class_at(*content[0])._make(decode(item, tensors) for item in content[1])
        case "object":
            return objects.with_attributes(objects.class_at(*content[0]), decode({"dict": content[1]}, tensors))
        case "dtype":
            return dtype_named(content)
        case _:
            return torch.device(content)


def as_call(tree: Any, tensors: Sequence[torch.Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The positional and the named arguments of a whole call's tree."""
    values = {key: decode(item, tensors) for key, item in tree["arguments"]}
    named = {key: item for key, item in values.items() if type(key) is not int}
    return tuple(item for key, item in values.items() if key not in named), named


def refill(like: Any, tensors: Iterator[torch.Tensor]) -> Any:
    """Undoes `flatten`, for a result that is nested as `like` is."""
    if isinstance(like, Mapping):
        return {key: refill(like[key], tensors) for key in sorted(like, key=str)}
    if isinstance(like, list | tuple):
        items = [refill(item, tensors) for item in like]
        return items if isinstance(like, list) else tuple(items)
    if isinstance(like, bool | int | float | complex):
        return next(tensors).item()
    return next(tensors) if isinstance(like, _Tensor) else like


def flatten(result: Any, odd_types: set[str]) -> list[torch.Tensor]:
    """Plain tensors on the result's memory as it is now. No method that the kernel overrode gets to finish it."""
    kind = type(result)
    if kind is _Tensor or kind is torch.nn.Parameter:
        if vars(result):
            odd_types.update(f"Tensor with its own `{key}`" for key in vars(result) if hasattr(_Tensor, key))
        plain = _Tensor.detach(result)
        return [plain.resolve_neg() if plain.layout is torch.strided else plain.to_dense()]
    if isinstance(result, _Tensor) and issubclass(kind, _Tensor):
        odd_types.add(kind.__name__)
        if kind.__torch_dispatch__ is not _Tensor.__torch_dispatch__:
            # A wrapper has no memory of its own, so it is forced while the clock runs.
            result = torch.empty(result.shape, dtype=result.dtype, device=result.device).copy_(result)
        with torch._C.DisableTorchFunctionSubclass():
            return [_Tensor.as_subclass(result, _Tensor).detach()]
    if result is None or isinstance(result, str):
        return []
    if isinstance(result, bool | int | float | complex | numpy.ndarray | numpy.generic):
        return [torch.as_tensor(numpy.asarray(result))]
    if (items := _items(result)) is not None:
        return [tensor for item in items for tensor in flatten(item, odd_types)]
    odd_types.add(kind.__name__)
    return []


def tensors_in(result: Any) -> list[torch.Tensor]:
    """The very tensors, in the order of `flatten`."""
    if isinstance(result, _Tensor):
        return [result]
    return [tensor for item in _items(result) or () for tensor in tensors_in(item)]


def _items(result: Any) -> Sequence[Any] | None:
    if dataclasses.is_dataclass(result):
        return [getattr(result, field.name) for field in dataclasses.fields(result)]
    if isinstance(result, Mapping):
        return [result[key] for key in sorted(result, key=str)]
    return result if isinstance(result, list | tuple) else None
