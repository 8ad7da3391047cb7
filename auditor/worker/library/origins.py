"""Records where the contents of each tensor's memory came from: which random draws, dtypes and kernel launches."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from kaudit.auditor.ipc.layout import dtype_name
from kaudit.auditor.ipc.traces import Place
from kaudit.auditor.worker.emulation.mapping import is_plain
from kaudit.auditor.worker.trace import storages

_COARSEST_FIRST = (torch.bfloat16, torch.float16, torch.float32)


@dataclass(frozen=True)
class Origin:
    draws: frozenset[int] = frozenset()
    dtypes: frozenset[torch.dtype] = frozenset()
    launch: int = 0
    """The number of the last launch that had a part in it. 0 if there is none."""
    store: Place | None = None
    function: Place | None = None
    """An autograd function of the library's that had a part in it. One may be all torch ops, with no launch."""
    backward: bool = False
    blank: bool = False
    """Nothing has written it yet."""
    oversized: bool = False
    """It was too large to be filled. A test may still replace it, as it does a layer's first weights."""

    @property
    def precision(self) -> str:
        return dtype_name(next((each for each in _COARSEST_FIRST if each in self.dtypes), torch.float32))


_UNKNOWN = Origin()


def has_memory(tensor: torch.Tensor) -> bool:
    return is_plain(tensor) and storages.has_memory(tensor) and not tensor.is_meta


def origin_of(tensor: torch.Tensor) -> Origin:
    origin: Origin = vars(tensor.untyped_storage()).get("origin", _UNKNOWN)
    return origin


def set_origin(tensor: torch.Tensor, origin: Origin) -> None:
    vars(tensor.untyped_storage())["origin"] = origin


def joined(tensors: Iterable[torch.Tensor], more: Iterable[torch.dtype] = ()) -> Origin:
    origins = [origin_of(each) for each in tensors]
    last = max(origins, key=lambda each: each.launch, default=_UNKNOWN)
    return Origin(
        draws=frozenset().union(*(each.draws for each in origins)),
        dtypes=frozenset(more).union(*(each.dtypes for each in origins)),
        launch=last.launch,
        store=last.store,
        function=next((each.function for each in origins if each.function), None),
        backward=last.backward,
    )
