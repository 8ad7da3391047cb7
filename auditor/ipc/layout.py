"""Where tensors lie in a buffer of bytes. Strides and aliases survive the trip between processes."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from pydantic import BaseModel, ConfigDict, NonNegativeInt, field_validator, model_validator

ALIGNMENT = 256
_MOST_ELEMENTS = 1 << 36


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def span(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    if 0 in shape:
        return 0
    return (1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))) * itemsize


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype) or name.startswith(("qint", "quint", "bits")):
        raise ValueError(f"unsupported dtype {name!r:.40}")
    return dtype


def holds_plain_floats(tensor: torch.Tensor) -> bool:
    """Not packed pairs or bare exponents, which torch can store but hardly compute with."""
    return tensor.is_floating_point() and not dtype_name(tensor.dtype).startswith(("float4", "float8_e8m0"))


class Message(BaseModel):
    """Something that a worker said, validated."""

    model_config = ConfigDict(frozen=True)


class TensorLayout(Message):
    dtype: str
    shape: tuple[NonNegativeInt, ...]
    strides: tuple[NonNegativeInt, ...]
    storage: NonNegativeInt = 0
    start: NonNegativeInt = 0
    """In bytes from the start of its storage."""
    conjugate: bool = False

    @field_validator("dtype")
    @classmethod
    def _known(cls, name: str) -> str:
        dtype_named(name)
        return name

    @model_validator(mode="after")
    def _plausible(self) -> Self:
        if len(self.shape) != len(self.strides) or len(self.shape) > 32:
            raise ValueError("shape and strides do not fit")
        if max((*self.shape, *self.strides, 0)) > _MOST_ELEMENTS or torch.Size(self.shape).numel() > _MOST_ELEMENTS:
            raise ValueError("impossibly large tensor")
        return self

    @property
    def span(self) -> int:
        return span(self.shape, self.strides, dtype_named(self.dtype).itemsize)

    def view(self, data: torch.Tensor, offset: int = 0, repeat: tuple[int, int] | None = None) -> torch.Tensor:
        """This tensor within `data`. `repeat` is (count, step in bytes), and adds a leading dimension."""
        dtype = dtype_named(self.dtype)
        shape, strides = self.shape, self.strides
        if repeat is not None:
            shape, strides = (repeat[0], *shape), (repeat[1] // dtype.itemsize, *strides)
        first = int(data.storage_offset()) + offset + self.start
        tensor = torch.empty(0, dtype=dtype, device=data.device)
        tensor.set_(data.untyped_storage(), first // dtype.itemsize, shape, strides)
        return tensor.conj() if self.conjugate else tensor


def describe(tensor: torch.Tensor) -> dict[str, Any]:
    """A `TensorLayout` as plain data, which is much cheaper to make."""
    return {
        "dtype": dtype_name(tensor.dtype),
        "shape": tuple(tensor.shape),
        "strides": tensor.stride(),
        "conjugate": tensor.is_conj(),
    }


class CallLayout(Message):
    """The arguments of one call."""

    tree: Any
    """The nesting and the scalars, as `worker.trees` writes them. The judge only passes it on."""
    tensors: tuple[TensorLayout, ...]
    names: tuple[str, ...]
    storages: tuple[tuple[NonNegativeInt, NonNegativeInt], ...]
    """Offset and size of each."""
    size: NonNegativeInt
    outputs: tuple[NonNegativeInt, ...] = ()
    """The tensors that the task declares to be output arguments."""
    constants: tuple[NonNegativeInt, ...] = ()

    @model_validator(mode="after")
    def _within_bounds(self) -> Self:
        if len(self.names) != len(self.tensors) or any(start + size > self.size for start, size in self.storages):
            raise ValueError("storages do not fit")
        for tensor in self.tensors:
            if tensor.storage >= len(self.storages) or tensor.start + tensor.span > self.storages[tensor.storage][1]:
                raise ValueError("a tensor lies outside its storage")
        return self
