"""Finds the part of an output that no input has moved yet. A kernel could fill it with a constant."""

from collections.abc import Sequence

import torch

from kaudit.auditor.numerics.distance import as_real, root_mean_square, same_shapes
from kaudit.auditor.numerics.margin import Margin

_MOST_ELEMENTS = 1 << 16
_VISIBLE = 4
"""In margins."""


class Regions:
    def __init__(self, declared: Sequence[torch.Tensor], margin: Margin) -> None:
        self._declared, self._margin = declared, margin
        self._samples = list(map(_sample, declared))
        self._still = [torch.ones_like(each, dtype=torch.bool) for each in self._samples]

    def still_share(self, output: Sequence[torch.Tensor] | None = None) -> float:
        """The largest among the outputs. With `output`, what it would be after that one."""
        masks = self._still if output is None else self._after(output)
        return max((float(mask.float().mean()) for mask in masks if mask.numel() > 1), default=0.0)

    def note(self, output: Sequence[torch.Tensor]) -> None:
        self._still = self._after(output)

    def _after(self, output: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        if not same_shapes(output, self._declared):
            return self._still
        masks = []
        for tensor, usual, still in zip(output, self._samples, self._still, strict=True):
            values = _sample(tensor)
            bound = _VISIBLE * self._margin.relative(as_real(tensor).dtype) * root_mean_square(values)
            masks.append(still & ~((values - usual).abs() > bound))
        return masks


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    flat = as_real(tensor).reshape(-1)
    return flat[:: len(flat) // _MOST_ELEMENTS | 1].float()
