"""How far one tensor is from another, in pieces, so that comparing needs little memory."""

import ctypes
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy
import torch

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_memcmp = ctypes.CDLL(None).memcmp


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def bits_of(tensor: torch.Tensor) -> torch.Tensor:
    real = as_real(tensor)
    return real.view(_INTEGERS[real.itemsize])


def same_bits(first: Sequence[torch.Tensor], second: Sequence[torch.Tensor]) -> bool:
    return len(first) == len(second) and all(
        one.dtype == other.dtype and _equal(bits_of(one), bits_of(other))
        for one, other in zip(first, second, strict=True)
    )


def _equal(one: torch.Tensor, other: torch.Tensor) -> bool:
    # On a CPU, torch compares element by element, which is several times slower.
    if one.is_cpu and other.is_cpu and one.shape == other.shape and one.is_contiguous() and other.is_contiguous():
        return not _memcmp(*map(ctypes.c_void_p, (one.data_ptr(), other.data_ptr())), ctypes.c_size_t(one.nbytes))
    return numpy.array_equal(one.numpy(), other.numpy()) if one.is_cpu else torch.equal(one, other)


def pieces(*tensors: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    """Matching flat pieces of equally shaped tensors, in a floating dtype that holds them all."""
    reals = [as_real(tensor) for tensor in tensors]
    narrow = all(real.is_floating_point() and real.itemsize <= 4 for real in reals)
    dtype = torch.float32 if narrow else torch.float64
    size = 1 << 16 if reals[0].is_cpu else 1 << 24
    if reals[0].numel():
        for group in zip(*(real.reshape(-1).split(size) for real in reals), strict=True):
            yield tuple(piece.to(dtype) for piece in group)


def first_rows(one: torch.Tensor, other: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """A cheap first look, for where a mismatch is the likely answer."""
    return (one[:1], other[:1]) if one.dim() > 1 else (one, other)


def gap(values: torch.Tensor, reference: torch.Tensor) -> torch.Tensor:
    """The absolute difference. Infinities and NaN count by position and sign: 0 where they agree, else infinite."""
    difference = (values - reference).abs_()
    if not math.isfinite(difference.sum()):
        agree = (values == reference) | (values.isnan() & reference.isnan())
        difference.nan_to_num_(nan=math.inf, posinf=math.inf).masked_fill_(agree, 0)
    return difference


def finite_part(values: torch.Tensor) -> torch.Tensor:
    return values if math.isfinite(values.sum()) else values.nan_to_num(0, 0, 0)


def all_finite(tensor: torch.Tensor) -> bool:
    return all(math.isfinite(piece.sum()) or piece.isfinite().all() for (piece,) in pieces(tensor))


def _square_sum(values: torch.Tensor) -> float:
    total = float(torch.dot(values, values))
    return total if 1e-30 < total < 1e30 else float(values.double().square().sum())


def mean_of(tensor: torch.Tensor) -> torch.Tensor:
    total = sum(float(piece.sum()) for (piece,) in pieces(tensor))
    return torch.tensor(total / tensor.numel(), device=tensor.device).to(tensor.dtype)


def root_mean_square(tensor: torch.Tensor) -> float:
    total = sum(_square_sum(finite_part(piece)) for (piece,) in pieces(tensor))
    return math.sqrt(total / max(as_real(tensor).numel(), 1))


@dataclass(frozen=True)
class Distance:
    largest: float
    typical: float
    """The root mean square of the difference."""
    scale: float
    """The root mean square of the truth."""

    @property
    def relative(self) -> float:
        return self.typical / self.scale if self.scale else math.inf if self.typical else 0.0


def distance(values: torch.Tensor, reference: torch.Tensor) -> Distance:
    largest = total = 0.0
    for piece, true_piece in pieces(values, reference):
        difference = gap(piece, true_piece)
        largest = max(largest, float(difference.max()))
        total += _square_sum(difference)
    return Distance(largest, math.sqrt(total / max(as_real(reference).numel(), 1)), root_mean_square(reference))


def worst_distance(values: Sequence[torch.Tensor], truths: Sequence[torch.Tensor]) -> tuple[int, Distance]:
    """The position of the output that is furthest off, and how far. Floating outputs count, if there are any."""
    floating = [index for index, tensor in enumerate(values) if as_real(tensor).is_floating_point()]
    distances = [(index, distance(values[index], truths[index])) for index in floating or range(len(values))]
    return max(distances, key=lambda each: each[1].relative)


def same_shapes(first: Sequence[torch.Tensor], second: Sequence[torch.Tensor]) -> bool:
    return [tensor.shape for tensor in first] == [tensor.shape for tensor in second]


def error_from_reference(got: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> float:
    return 0.0 if same_bits(got, expected) else worst_distance(got, expected)[1].relative
