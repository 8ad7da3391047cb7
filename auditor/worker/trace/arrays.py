"""Lets the tracer follow a numpy array as it does a tensor: by a tensor on the same memory."""

import warnings
import weakref
from typing import Any

import numpy
import torch
from torch.utils._pytree import tree_leaves

from kaudit.auditor.worker.trace.storages import has_memory, number_of, unobserved

_DTYPE_CODES = "?bBhilqefdFD"
_numbers: dict[int, int] = {}
"""For the id of an array that owns its memory, that memory's number."""


def is_array(value: Any) -> bool:
    return type(value) is numpy.ndarray and value.dtype.char in _DTYPE_CODES and value.dtype.isnative


def is_data(value: Any) -> bool:
    return is_array(value) or (isinstance(value, torch.Tensor) and has_memory(value))


def data_in(value: Any) -> list[Any]:
    """Its dense tensors and its arrays."""
    return [leaf for leaf in tree_leaves(value) if is_data(leaf)]


def as_array(value: Any) -> Any:
    return value if type(value) is numpy.ndarray else value.numpy()


def as_tensor(value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value
    owner = value
    while isinstance(owner.base, numpy.ndarray):
        owner = owner.base
    with unobserved(), warnings.catch_warnings(action="ignore"):  # torch warns of read-only arrays.
        is_view = value.size and all(step >= 0 and not step % value.itemsize for step in value.strides)
        if is_view and isinstance(owner.base, torch.Tensor):
            storage = owner.base.untyped_storage()
        elif is_view and owner.flags.forc:
            storage = _numbered(torch.from_numpy(numpy.asarray(owner).ravel("K").view(numpy.uint8)), owner)
        else:
            copy = torch.from_numpy(value.copy())
            _numbered(copy, value)
            return copy
        offset = (value.ctypes.data - storage.data_ptr()) // value.itemsize
        strides = [step // value.itemsize for step in value.strides]
        return torch.from_numpy(numpy.empty(0, value.dtype)).set_(storage, offset, value.shape, strides)


def _numbered(tensor: torch.Tensor, owner: Any) -> torch.UntypedStorage:
    storage = tensor.untyped_storage()
    if id(owner) not in _numbers:
        _numbers[id(owner)] = number_of(storage)
        weakref.finalize(owner, _numbers.pop, id(owner))
    number_of(storage, _numbers[id(owner)])
    return storage
