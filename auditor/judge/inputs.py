"""The judge's end of the worker that makes inputs. That worker never loads the candidate."""

from collections.abc import Callable
from itertools import accumulate

from kaudit.auditor.ipc.messages import Drawn, Generating
from kaudit.auditor.ipc.recipe import Recipe
from kaudit.auditor.judge.batch import Batch
from kaudit.auditor.judge.buffers import GrowingBuffer, require_memory
from kaudit.auditor.sandbox.process import WorkerProcess

_LEAST_COPIES = 8
"""Of one call's inputs, even if its outputs are tiny. Better to say so now than to be killed later."""


class InputSource:
    def __init__(self, start: Callable[[], tuple[WorkerProcess, Generating]], buffer: GrowingBuffer) -> None:
        self._start = start
        self._buffer = buffer
        self._worker, said = start()
        self.sizes, self.gradients = said.sizes, said.gradients
        self.built_with = said.built_with
        self.was_varied = False
        """The last recipe changed a value."""
        self._call_bytes = 0

    def draw(self, recipe: Recipe, count: int = 1, following: Recipe | None = None) -> Batch:
        """The batch lies in a buffer that the next draw overwrites; `single` copies a call out of it.

        With `following`, the worker starts on that draw while the judge is busy with this one.
        """
        device = self._buffer.device
        ahead = following if device.draws_ahead and self._call_bytes * count <= device.pool_bytes else None
        if not self._worker.alive:
            self._worker, _ = self._start()
        device.synchronize()  # We may still be copying out of the last batch.
        while True:
            data = self._buffer.shared_with(self._worker, self._call_bytes * count)
            drawn = self._worker.ask(
                "draw", Drawn, recipe=recipe.model_dump(), count=count, following=ahead and ahead.model_dump()
            )
            first_draw, self._call_bytes = not self._call_bytes, max(layout.size for layout in drawn.layouts)
            if first_draw:
                require_memory(device, _LEAST_COPIES * self._call_bytes)
            if drawn.calls and (len(drawn.calls) == count or self._call_bytes * count <= len(data)):
                if ahead:
                    self._worker.run_on()
                self.was_varied = drawn.is_varied
                offsets = list(accumulate((drawn.layouts[index].size for index in drawn.calls), initial=0))
                return Batch(drawn.layouts, tuple(zip(drawn.calls, offsets, strict=False)), data[: offsets[-1]])

    def one(self, recipe: Recipe) -> Batch:
        copy = self.draw(recipe).single()
        if len(copy.data) > self._buffer.device.pool_bytes:
            self._buffer.discard()
        return copy

    def close(self) -> None:
        self._worker.close()
