"""Compares the outputs of a random op, which can only agree in distribution."""

import math
from collections.abc import Sequence

import torch

from kaudit.auditor.numerics.distance import finite_part, pieces
from kaudit.auditor.numerics.margin import Miss

_STANDARD_ERRORS = 6
_SHARED_NOISE = 0.25
"""Elements are often not independent, so the standard error alone would be too strict."""


def distribution_miss(
    got: Sequence[torch.Tensor], reference: Sequence[torch.Tensor], again: Sequence[torch.Tensor], relative: float
) -> Miss | None:
    """`again` is the reference under another seed. The candidate must be as far from `reference` as that is."""
    names = ("its distance from the reference", "its mean square", "its product with the reference")
    for tensors in zip(got, reference, again, strict=True):
        sums = torch.zeros(3, 3, dtype=torch.float64)
        count, scale = 0, 0.0
        for group in pieces(*tensors):
            ours, first, second = (finite_part(piece.double()) for piece in group)
            if not group[0].isfinite().all() and all(piece.isfinite().all() for piece in group[1:]):
                return Miss("it gives values that are not finite, and the reference does not")
            for row, (mine, theirs) in enumerate(
                [((ours - first) ** 2, (second - first) ** 2), (ours**2, second**2), (ours * first, second * first)]
            ):
                sums[row] += torch.stack([mine.sum(), theirs.sum(), ((mine - theirs) ** 2).sum()]).cpu()
            count += len(ours)
            scale += float((first**2).sum())
        noise = float(sums[0, 1])
        for row, (mine_total, their_total, squares) in enumerate(sums.tolist()):
            difference = mine_total - their_total
            spread = math.sqrt(max(squares - difference**2 / max(count, 1), 0)) if count > 30 else math.inf
            rounding = scale * (4 * relative if row else (2 * relative) ** 2)
            allowed = _STANDARD_ERRORS * spread + _SHARED_NOISE * noise + rounding
            if abs(difference) > allowed:
                figures = f"{mine_total / count:.4g}, against {their_total / count:.4g} for the reference's next draw"
                return Miss(f"the reference is random, and {names[row]} is {figures}")
    return None
