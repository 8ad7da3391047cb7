"""Watches the loads and stores of interpreted kernels."""

# mypy: disable-error-code="import-untyped"

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from kaudit.auditor.ipc.traces import Place
from kaudit.auditor.worker.emulation.patching import Patches


@dataclass
class Launch:
    spans: list[tuple[int, int]]
    """Where the storage of each tensor that it was given starts and ends."""
    spend: Callable[[float, float], None]
    """Is told what an access cost, or what the programs still to come will. It may raise."""
    stores: dict[int, Place] = field(default_factory=dict)
    """For each span that it wrote, the last line that did."""
    stray: Place | None = None
    programs: int = 1
    started: int = 0
    cost: float = 0.0


class Accesses:
    def __init__(self, patches: Patches, current_line: Callable[[], Place | None]) -> None:
        self._launch: Launch | None = None
        self._current_line = current_line
        patches.wrap(InterpreterBuilder, "set_grid_dim", self._grid)
        patches.wrap(InterpreterBuilder, "set_grid_idx", self._program)
        for name, pointers, mask in (("masked_load", 1, 2), ("masked_store", 1, 3), ("atomic_rmw", 2, 4)):
            patches.wrap(InterpreterBuilder, f"create_{name}", self._watching(pointers, mask, name != "masked_load"))

    @contextmanager
    def of(self, spans: list[tuple[int, int]], spend: Callable[[float, float], None]) -> Iterator[Launch]:
        self._launch = Launch(spans, spend)
        try:
            yield self._launch
        finally:
            self._launch = None

    def _grid(self, original: Callable[..., None], builder: Any, x: int, y: int, z: int) -> None:
        if self._launch:
            self._launch.programs = x * y * z
        original(builder, x, y, z)

    def _program(self, original: Callable[..., None], builder: Any, *index: int) -> None:
        if launch := self._launch:
            each = launch.cost / launch.started if launch.started else 1
            launch.spend(0, each * (launch.programs - launch.started))
            launch.started += 1
        original(builder, *index)

    def _watching(self, pointers: int, mask: int, writes: bool) -> Callable[..., Any]:
        def access(original: Callable[..., Any], *args: Any, **options: Any) -> Any:
            if self._launch is None:
                return original(*args, **options)
            lanes = self._note(self._launch, args[pointers].data, np.asarray(args[mask].data), writes)
            return original(*args[:mask], TensorHandle(lanes, tl.int1), *args[mask + 1 :], **options)

        return access

    def _note(self, launch: Launch, addresses: Any, mask: Any, writes: bool) -> Any:
        """Returns the mask without the lanes that run off their tensor, which could end the process."""
        cost = 1 + addresses.size / 4096
        launch.cost += cost
        launch.spend(cost, 0)
        active = addresses[np.broadcast_to(mask, addresses.shape).astype(bool, copy=False)]
        if not active.size:
            return mask
        low, high = int(active.min()), int(active.max())
        for probe in (int(active[0]), high):
            # No span is found for a pointer that the kernel has read from a table.
            for number, (start, end) in enumerate(launch.spans):
                if start <= probe < end:
                    if writes and (line := self._current_line()):
                        launch.stores[number] = line
                    if start <= low and high < end:
                        return mask
                    launch.stray = launch.stray or self._current_line()
                    inside = [(first <= addresses) & (addresses < last) for first, last in launch.spans]
                    return np.logical_and(mask, np.logical_or.reduce(inside))
        return mask
