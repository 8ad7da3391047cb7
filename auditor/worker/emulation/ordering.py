"""Which device work has been waited for, by the host and by each stream. For a real GPU and a modelled one alike."""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import torch

from kaudit.auditor.worker.emulation.patching import Patches

Progress = Counter[int]
"""A number of launches for each stream. `a | b` has the greater number for each."""

_BLOCKING_OPS = {"_local_scalar_dense", "equal", "allclose", "nonzero", "masked_select", "_unique2", "is_nonzero"}


def current_stream() -> int:
    return int(torch.cuda.current_stream().cuda_stream)


def does_work(op: Any) -> bool:
    return not (op.is_view or op.overloadpacket.__name__.startswith(("empty", "new_empty", "_unsafe_view", "set_")))


def progress_at(event: Any) -> Progress:
    """The launches that an event waits for."""
    return Progress(getattr(event, "progress", ()))


class StreamOrder:
    def __init__(self) -> None:
        self.launched = Progress()
        self.finished = Progress()
        """As far as the host can know."""
        self._behind: dict[int, Progress] = defaultdict(Progress)

    def launch(self, op: Any = None) -> None:
        stream = current_stream()
        self.launched[stream] = self._behind[stream][stream] = self.launched[stream] + 1
        if op is not None and op.overloadpacket.__name__ in _BLOCKING_OPS:
            self.wait_for(stream)

    def behind(self, stream: int) -> Progress:
        """All that has ended once this stream gets to its next launch."""
        return self.finished | self._behind[stream]

    def wait_for(self, stream: int) -> None:
        self.finished = self.behind(stream)

    def wait_for_all(self) -> None:
        self.finished = self.launched.copy()

    def follow_torch(self, patches: Patches) -> None:
        def number(stream: Any) -> int:
            return current_stream() if stream is None else int(stream.cuda_stream)

        def after(owner: Any, name: str, note: Callable[..., object]) -> None:
            def around(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
                result = original(*args, **kwargs)
                if result is not False:  # A query that found the work unfinished.
                    note(*args, **kwargs)
                return result

            patches.wrap(owner, name, around)

        def recorded(event: Any, stream: Any = None) -> None:
            event.progress = self.behind(number(stream))

        def joined(event: Any, stream: Any = None) -> None:
            self._behind[number(stream)] |= progress_at(event)

        def awaited(event: Any) -> None:
            self.finished |= progress_at(event)

        after(torch.cuda.Event, "record", recorded)
        after(torch.cuda.Event, "wait", joined)
        for name in ("synchronize", "query"):
            after(torch.cuda.Event, name, awaited)
            after(torch.cuda.Stream, name, lambda stream: self.wait_for(number(stream)))
        for module in (torch.cuda, torch.accelerator):
            after(module, "synchronize", lambda *_, **__: self.wait_for_all())
