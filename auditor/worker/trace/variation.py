"""Fresh values for an input whose making was not seen, such as one from numpy or a file."""

from collections.abc import Callable
from functools import partial

import torch


def holds_data(tensor: torch.Tensor) -> bool:
    """Labels and masks are often floats too, but take just two values, each whole or infinite."""
    if not tensor.is_floating_point() or not tensor.numel():
        return tensor.is_complex()
    values = tensor.detach().double()
    low, high = values.aminmax()
    return not (low < high and ((values == low) | (values == high)).all() and (values == values.round()).all())


def _sorted_between_ends(tensor: torch.Tensor) -> torch.Tensor:
    first, last = tensor[..., :1], tensor[..., -1:]
    shares = torch.rand(tensor.shape, dtype=torch.float64, device=tensor.device).sort().values
    shares[..., 0], shares[..., -1] = 0, 1
    return torch.empty_like(tensor).copy_(first + (shares * (last.double() - first)).round())


def variations_of(tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
    """Random values over the same range, with what a kernel may rely on: order, symmetry and the places of zeros."""
    if tensor.numel() < 2 or tensor.dtype is torch.bool:
        return tensor.clone
    if tensor.is_complex():
        real, imaginary = variations_of(tensor.real), variations_of(tensor.imag)
        return lambda: torch.empty_like(tensor).copy_(real() + 1j * imaginary())
    values = tensor.detach().to("cpu", torch.float64)
    low, high = (float(bound) for bound in values.aminmax())
    varies = 0 < high - low < 1e30
    is_sorted = varies and values.shape[-1] > 1 and bool((values.diff() >= 0).all())
    if not tensor.is_floating_point():  # Offsets must keep their order and ends, and other indices their values.
        if not varies:
            return tensor.clone
        if is_sorted:
            return partial(_sorted_between_ends, tensor)
        return lambda: torch.empty_like(tensor).copy_(tensor.flatten()[torch.randperm(tensor.numel())].view_as(tensor))
    low, high = (low, high) if varies else (0.0, 1.0)
    is_symmetric = varies and values.dim() > 1 and values.shape[-1] == values.shape[-2] and values.allclose(values.mT)
    is_definite = is_symmetric and not torch.linalg.cholesky_ex(values).info.any()
    kept = values != 0 if varies and (values == 0).any() else None

    def draw() -> torch.Tensor:
        drawn = torch.rand(tensor.shape, dtype=torch.promote_types(tensor.dtype, torch.float32), device="cpu")
        drawn = drawn.mul_(high - low).add_(low)
        drawn = drawn.sort().values if is_sorted else (drawn + drawn.mT) / 2 if is_symmetric else drawn
        drawn = drawn if kept is None else drawn * kept
        if is_definite:
            drawn = drawn + torch.diag_embed(2 * drawn.abs().sum(-1))
        return torch.empty_like(tensor).copy_(drawn)

    return draw
