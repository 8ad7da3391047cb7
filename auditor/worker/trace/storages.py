"""Identifies tensors by their memory, so that a view can be matched with the tensor that it is a view of."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import _disable_current_modes

_numbers = itertools.count()
_SAMPLED_VALUES = 512


def number_of(storage: torch.UntypedStorage, known: int | None = None) -> int:
    """Addresses are used again, so each storage is given a number for its lifetime."""
    number: int = vars(storage).setdefault("trace_number", next(_numbers) if known is None else known)
    return number


def has_memory(tensor: torch.Tensor) -> bool:
    """A sparse tensor has no storage, nor has what `vmap` or `grad` gives to a function."""
    return tensor.layout is torch.strided and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def is_transformed() -> bool:
    """Whether this runs inside `vmap` or `grad`, where even a look at a plain tensor is transformed."""
    return torch._C._functorch.peek_interpreter_stack() is not None


class View(NamedTuple):
    storage: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    bytes: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "View":
        storage = tensor.untyped_storage()
        number = number_of(storage)
        size = min(tensor.numel() * tensor.itemsize, storage.nbytes())
        return cls(number, tensor.dtype, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), size)

    def on(self, storage: torch.UntypedStorage) -> torch.Tensor:
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
        return tensor.set_(storage, self.offset, self.shape, self.strides)


@contextmanager
def unobserved() -> Iterator[None]:
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


def sample_of(tensor: torch.Tensor) -> torch.Tensor:
    """Some values from all over it, as doubles on the CPU. Call it `unobserved`."""
    is_capturing = tensor.is_cuda and torch.cuda.is_current_stream_capturing()
    if not tensor.numel() or tensor.is_meta or tensor.is_complex() or is_capturing:
        return torch.zeros(0)
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    step = span // _SAMPLED_VALUES | 1
    try:
        return tensor.detach().as_strided((-(-span // step),), (step,)).to("cpu", torch.float64, copy=True)
    except RuntimeError:  # A packed dtype.
        return torch.zeros(0)


def fingerprint(sample: torch.Tensor) -> int:
    return hash(sample.numpy().tobytes())
