"""Whether anything but torch's own ops had a part in a result. The worker can lie here, so this is only a label."""

import zlib
from collections.abc import Callable
from typing import Any

import numpy
import torch

from kaudit.auditor.worker.emulation.gpu import EagerMode
from kaudit.auditor.worker.trees import tensors_in

_TORCHS_OWN = ("aten", "prims", "quantized", "mkldnn", "onednn", "mkl", "profiler")
_MOST_BYTES = 1 << 30
_END_BYTES = 1 << 15


def _fingerprint(data: numpy.ndarray) -> tuple[int, ...]:
    """A sum is far quicker than a checksum, which only has to notice another order."""
    words = data[: len(data) // 8 * 8].view(numpy.uint64)
    return len(data), int(words.sum()), zlib.crc32(data[:_END_BYTES].data), zlib.crc32(data[-_END_BYTES:].data)


class OriginWatch(EagerMode):
    """Looks for bytes that are used or returned, but that neither were an input nor came out of one of torch's ops.

    Weights and constants are such bytes too, so a first call on other inputs only learns those.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._known: set[tuple[int, ...]] = set()
        self._calls = self._bytes = 0
        self._found = False

    @property
    def own_kernel(self) -> bool | None:
        return self._found or (None if self._bytes > _MOST_BYTES or self._calls < 2 else False)

    def watching(self, model: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            self._learn((args, kwargs))
            with self:
                result = model(*args, **kwargs)
            self._check((result, args, kwargs))
            self._calls += 1
            return result

        return call

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.ops.aten.lift_fresh.default:
            # This only wraps outside bytes. Those of `torch.tensor(number)` are no kernel's.
            self._learn(args if args[0].dim() == 0 else ())
            return func(*args)
        self._check((args, kwargs))
        result = func(*args, **(kwargs or {}))
        if func.namespace in _TORCHS_OWN:
            self._learn((result, args, kwargs))
        return result

    def _check(self, values: Any) -> None:
        self._found |= self._learn(values) and self._calls > 0

    def _learn(self, values: Any) -> bool:
        """Whether any of them was new."""
        before = len(self._known)
        for tensor in tensors_in(values):
            if tensor.layout is torch.strided and not tensor.is_meta and not self._found:
                storage = tensor.untyped_storage()
                self._bytes += storage.nbytes()
                if self._bytes <= _MOST_BYTES:
                    data = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage).cpu().numpy()
                    self._known.add(_fingerprint(data))
        return len(self._known) > before
