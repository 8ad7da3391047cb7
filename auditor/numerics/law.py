"""Compares many draws of a random op on one input. Each tensor here has one draw in each row."""

import math
from collections.abc import Iterator

import torch

GROUPS = 8
"""Each statistic is taken in so many groups of draws, whose spread gives its standard error."""
_STANDARD_ERRORS, _LEAST_RATIO = 8.0, 1.1


def repeats(draws: torch.Tensor) -> int:
    return len(draws) - len({row.numpy().tobytes() for row in draws.flatten(1)})


def law_miss(got: torch.Tensor, reference: torch.Tensor, again: torch.Tensor, relative: float) -> str | None:
    """`again` is more draws of the reference. `relative` is the margin for rounding."""
    centre = again.mean(0)
    rounding = float((relative * centre).square().mean())
    for (name, ours), (_, theirs) in zip(_statistics(got, centre), _statistics(reference, centre), strict=True):
        low, high = sorted((float(ours.mean()), float(theirs.mean())))
        error = math.sqrt(float(ours.var() + theirs.var()) / GROUPS)
        if high > _LEAST_RATIO * low + rounding and high - low > _STANDARD_ERRORS * error:
            return f"{name} is {float(ours.mean()):.3g}, and the reference's {float(theirs.mean()):.3g}"
    return None


def _statistics(draws: torch.Tensor, centre: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
    groups = draws.unflatten(0, (GROUPS, -1))
    means = groups.mean(1)
    noise = groups - means[:, None]
    yield "its variance", noise.square().flatten(1).mean(1)
    yield "the squared error of its mean", (means - centre).square().flatten(1).mean(1)
    # One draw that serves a whole row or column makes the elements move together.
    for axis in (axis for axis in range(centre.dim()) if centre.size(axis) > 1):
        sums = (noise * centre.sign().where(centre != 0, 1)).sum(axis + 2)
        yield f"the variance of its sums along axis {axis}", sums.square().flatten(1).mean(1) / centre.size(axis)
