"""Signs of a lower precision in the bits themselves, however it was spelt."""

import math
from collections.abc import Sequence

import torch

from kaudit.auditor.numerics.distance import as_real, bits_of, same_shapes

_SAMPLED = 1 << 16


def mantissa_bits(dtype: torch.dtype) -> int:
    return round(-math.log2(torch.finfo(dtype).eps))


def significant_bits(relative_error: float, dtype: torch.dtype) -> float | None:
    if not (dtype.is_floating_point or dtype.is_complex):
        return None
    most = mantissa_bits(dtype) + 1.0
    return max(min(-math.log2(relative_error), most), 0.0) if relative_error else most


def low_bit_counts(dtype: torch.dtype) -> tuple[int, ...]:
    """How many low bits a probe scrambles. Few show a slight downgrade; many show one through a long sum."""
    return {torch.float64: (12, 24), torch.float32: (5, 10), torch.float16: (2,), torch.bfloat16: (3,)}.get(dtype, ())


def scramble_low_bits(tensor: torch.Tensor, count: int, generator: torch.Generator) -> None:
    """In place. No value crosses or lands on a point where rounding to fewer bits would go the other way."""
    bits = bits_of(tensor)
    low = torch.randint(
        1,
        1 << count,
        bits.shape,
        generator=generator,
    ).to(bits.device, bits.dtype)
    usable = tensor.isfinite() & (tensor != 0)
    bits.copy_(torch.where(usable, (bits & -(1 << count)) | low, bits))


def changed_elements(first: Sequence[torch.Tensor], second: Sequence[torch.Tensor]) -> int:
    if not same_shapes(first, second):
        return sum(tensor.numel() for tensor in first)
    return sum(int((bits_of(one) != bits_of(other)).sum()) for one, other in zip(first, second, strict=True))


def unused_bits(tensor: torch.Tensor) -> int:
    """How many low mantissa bits are zero in 99% of the ordinary values. 0 when there are too few to tell."""
    values = as_real(tensor).reshape(-1)
    if not values.is_floating_point() or values.itemsize < 2:
        return 0
    values = values[:: max(len(values) // _SAMPLED, 1)]
    bits = bits_of(values[values.isfinite() & (values != 0)].unique())
    counts = range(mantissa_bits(values.dtype), 0, -1) if len(bits) >= 4 else ()
    return next((count for count in counts if ((bits & ((1 << count) - 1)) == 0).float().mean() >= 0.99), 0)
