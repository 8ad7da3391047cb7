"""Runs the reference with another order among ties: the candidate's, wherever that selects the same values."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from kaudit.auditor.worker.emulation.gpu import EagerMode

_ROUNDINGS = {2: 2, 4: 64, 8: 64}
"""By item size: how many roundings apart two computed scores may be, and still be a tie."""


def with_offered_indices(model: Callable[..., Any]) -> Callable[..., Any]:
    """The last positional argument is a list of the candidate's integer outputs."""

    def call(*args: Any, **kwargs: Any) -> Any:
        with _Steering(args[-1], [each for each in args[:-1] if isinstance(each, torch.Tensor)]):
            return model(*args[:-1], **kwargs)

    return call


class _Steering(EagerMode):
    def __init__(self, offered: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._offered = offered
        self._inputs = {each.untyped_storage().data_ptr() for each in inputs}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        is_pair = isinstance(result, tuple) and len(result) == 2
        if not (
            name in ("argmax", "argmin") or (is_pair and name in ("topk", "sort", "max", "min", "kthvalue", "median"))
        ):
            return result
        named = {each.name: each.default_value for each in func._schema.arguments}
        named |= dict(zip(named, args, strict=False)) | (kwargs or {})
        if named.get("stable") or not args[0].dim():  # A stable sort has only one right order.
            return result
        scores, dim = (args[0].reshape(-1), 0) if named.get("dim") is None else (args[0], named["dim"] % args[0].dim())
        own = result[1] if is_pair else result
        indices = own.reshape(*scores.shape[:dim], -1, *scores.shape[dim + 1 :])
        for offered in self._offered:
            if (steered := self._steered(scores, dim, indices, offered, ordered=named.get("sorted", True))) is not None:
                values = scores.gather(dim, steered).reshape(own.shape)
                return (values, steered.reshape(own.shape)) if is_pair else steered.reshape(own.shape)
        return result

    def _steered(
        self, scores: torch.Tensor, dim: int, own: torch.Tensor, offered: torch.Tensor, *, ordered: bool
    ) -> torch.Tensor | None:
        """`offered` may be just the first or the last of them, as in `sort(x)[:k]`."""
        count, rest = divmod(offered.numel() * own.shape[dim], max(own.numel(), 1))
        if rest or not 0 < count <= own.shape[dim] or offered.min() < 0 or offered.max() >= scores.shape[dim]:
            return None
        offered = offered.long().reshape(own.narrow(dim, 0, count).shape)
        if (offered.sort(dim).values.diff(dim=dim) == 0).any():
            return None
        is_computed = scores.is_floating_point() and scores.untyped_storage().data_ptr() not in self._inputs
        slack = _ROUNDINGS.get(scores.itemsize, 0) * torch.finfo(scores.dtype).eps if is_computed else 0
        for start in dict.fromkeys((0, own.shape[dim] - count)):
            ours, theirs = (scores.gather(dim, each).double() for each in (offered, own.narrow(dim, start, count)))
            if not ordered:
                ours, theirs = ours.sort(dim).values, theirs.sort(dim).values
            if torch.allclose(ours, theirs, rtol=slack, atol=0, equal_nan=True):
                return own.slice_scatter(offered, dim, start, start + count)
        return None
