"""A run of calls: set up before the clock starts, made while it runs, described after it stops."""

import json
import time
import timeit
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from statistics import median
from typing import Any

import torch

from kaudit.auditor.devices.base import Port
from kaudit.auditor.devices.choice import backend_for
from kaudit.auditor.ipc import layout
from kaudit.auditor.ipc.failures import UNSHARED_MEMORY, Outcome
from kaudit.auditor.ipc.layout import CallLayout
from kaudit.auditor.worker import trees
from kaudit.auditor.worker.exports import Exports
from kaudit.auditor.worker.loading import MissingRequirement
from kaudit.auditor.worker.variants import widened

Call = tuple[tuple[Any, ...], dict[str, Any], Sequence[torch.Tensor]]
"""Positional arguments, named arguments, and the output arguments among them."""
Step = Callable[[], object]

_Tensor = torch.Tensor
_DENSE = torch.strided
_address, _size = _Tensor.data_ptr, attrgetter("nbytes")
_is_contiguous, _is_negated = _Tensor.is_contiguous, _Tensor.is_neg
_sleep = time.sleep
_synchronize = torch.cuda.synchronize
_MOST_KEPT_CALLS = 8192
_CALLS_FETCHED_AHEAD = 16
_CALIBRATING_CALLS = 64


class Stager:
    """Makes arguments on the shared buffer. The same place gives the same objects, as in most benchmarks."""

    def __init__(self, port: Port) -> None:
        self._port = port
        self._kept: dict[tuple[object, ...], list[torch.Tensor]] = {}

    def calls(self, layouts: list[CallLayout], places: list[tuple[int, int]], *, wide: bool) -> list[Call]:
        if len(self._kept) > _MOST_KEPT_CALLS:
            self._kept.clear()
        keys = [hash((call.tensors, call.storages)) for call in layouts]
        calls: list[Call] = []
        constants: dict[int, torch.Tensor] = {}
        unnamed: dict[str, Any] = {}
        for index, offset in places:
            call = layouts[index]
            tensors = self._tensors(call, keys[index], offset)
            for position in call.constants:
                tensors[position] = constants.setdefault(position, tensors[position])
            if wide:
                tensors = [widened(tensor) for tensor in tensors]
            args, kwargs = trees.as_call(call.tree, tensors)
            # Every object of a call's own is one more cache miss on the clock.
            outputs = tuple(tensors[position] for position in call.outputs)
            calls.append((args, kwargs or unnamed, outputs))
        return calls

    def _tensors(self, call: CallLayout, key: int, offset: int) -> list[torch.Tensor]:
        kept = self._kept.get((key, offset))
        # An in-place op such as `unsqueeze_` leaves the object unfit for another call.
        if kept is None or any(
            tensor.shape != wanted.shape or tensor.stride() != wanted.strides
            for tensor, wanted in zip(kept, call.tensors, strict=True)
        ):
            storages = [self._port.window(offset + start, size) for start, size in call.storages]
            kept = self._kept[key, offset] = [tensor.view(storages[tensor.storage]) for tensor in call.tensors]
        return list(kept)


class Run:
    """With `copies`, each result is copied as soon as its call returns. `exports` is None on a CPU.

    The outputs at the positions `owned` are copied into dense memory, since the reference does that work too.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        device: str,
        exports: Exports | None,
        *,
        copies: bool,
        owned: Sequence[int] = (),
    ) -> None:
        self._model = model
        self._device = device
        self._queues_work = backend_for(device).queues_work
        self._exports = exports
        self._copies, self._owned = copies, owned
        self._graph: torch.cuda.CUDAGraph | None = None
        self._output_arguments = 0
        self._odd_types: set[str] = set()
        self._results: list[Any] = []
        """For each call, a list of tensors or a lone plain one."""
        self._last: list[torch.Tensor] = []

    def make_calls(self, calls: list[Call]) -> None:
        model, keep, in_place = self._model, self._results.append, not (self._copies or self._owned)
        # A GPU works while the host does, so there the control would take off more than this adds.
        for args, kwargs, outputs in calls if self._queues_work else _fetched_ahead(calls):
            result = model(*args, **kwargs)
            # The clock is running, and a microsecond for each call would show in a small kernel's speedup.
            if in_place and type(result) is _Tensor and not outputs:
                keep(result)
            else:
                self._last = self._tensors_of(result, outputs)
                keep(self._last if in_place else self._copied(self._last))

    def in_laps(self, calls: list[Call], lap: int, inputs: torch.Tensor, bounds: list[int]) -> Iterator[Step]:
        """A hot run of more than the cache holds. Call `n` has the bytes from `bounds[n]` to `bounds[n + 1]`."""
        for first in range(0, len(calls), lap):
            read = inputs[bounds[first] : bounds[min(first + lap, len(calls))]].view(torch.int64).sum
            if not first:
                read()  # A GPU loads a kernel on its first use.
            yield read
            yield partial(self.make_calls, calls[first : first + lap])

    def capture(self, calls: list[Call]) -> Callable[[], None]:
        self._graph = torch.cuda.CUDAGraph()
        raised = None
        try:
            with torch.cuda.graph(self._graph):
                try:
                    self.make_calls(calls)
                except Exception as error:
                    raised = error
        finally:
            # An error between a fork and its join also fails the capture, which would then speak of unjoined work.
            if raised is not None:
                raise raised from None
        self._graph.replay()  # A first replay also uploads it.
        _synchronize()
        return self._graph.replay

    def without_the_kernel(self) -> tuple[Callable[..., Any], float]:
        """A stand-in that leaves only the harness's own cost to be timed, and its seconds a call in a plain loop."""
        result = self._last[0] if len(self._last) == 1 else self._last[: len(self._last) - self._output_arguments]
        is_long = len(self._results) >= _CALIBRATING_CALLS
        if self._queues_work or self._copies or self._output_arguments or not (is_long and type(result) is _Tensor):
            return lambda *args, **kwargs: result, 0.0
        # A plain loop frees each result and gets its memory again. Ours keeps them all, so each needs cold memory.
        blank = partial(torch.empty_like, result)
        plain = median(timeit.repeat(blank, number=_CALIBRATING_CALLS, repeat=5)) / _CALIBRATING_CALLS
        return lambda *args, **kwargs: blank(), plain

    def finish(self) -> list[int]:
        """The address and size of every output."""
        if self._exports is None:
            return self._regions()
        # First, so that what follows adds to every run as it does to the control, and hides behind no kernel.
        _synchronize()
        if not (covered := self._exports.cover(regions := self._regions())).all():
            self._copy_strays(iter(covered))
            if not self._exports.cover(regions := self._regions()).all():
                raise MissingRequirement(UNSHARED_MEMORY, Outcome.UNSHARED_MEMORY)
            _synchronize()
        return regions

    def _copy_strays(self, covered: Iterator[bool]) -> None:
        """Outputs on the host, or from another allocator. Each is copied once, so that a reused one still shows."""
        self._unpack_lone_tensors()
        copies: dict[object, torch.Tensor] = {}

        def copied(tensor: torch.Tensor) -> torch.Tensor:
            key = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj()
            if key not in copies:
                copies[key] = self._copy(tensor)
            return copies[key]

        self._results = [[each if next(covered) else copied(each) for each in tensors] for tensors in self._results]

    def _regions(self) -> list[int]:
        if (plain := self._plain_regions()) is not None:
            return plain
        self._unpack_lone_tensors()
        regions: list[int] = []
        for tensors in self._results:
            for tensor in tensors:
                if tensor.is_contiguous():
                    size = tensor.nbytes
                else:
                    size = layout.span(tensor.shape, tensor.stride(), tensor.itemsize)
                regions += (tensor.data_ptr() if size else 0, size)
        return regions

    def describe(self) -> dict[str, Any]:
        self._unpack_lone_tensors()
        layouts: dict[str, tuple[int, object]] = {}
        calls = []
        for tensors in self._results:
            described = [layout.describe(tensor) for tensor in tensors]
            calls.append(layouts.setdefault(json.dumps(described), (len(layouts), described))[0])
        return {"layouts": [each for _, each in layouts.values()], "calls": calls, "odd_types": sorted(self._odd_types)}

    def changes_after(self, seconds: float) -> bool:
        """Whether the last output still changes once the call has returned."""
        before = [_bytes_of(tensor) for tensor in self._results[-1]]
        _sleep(seconds)
        if self._exports is not None:
            _synchronize()
        return before != [_bytes_of(tensor) for tensor in self._last]

    def _plain_regions(self) -> list[int] | None:
        """For the usual case of one dense tensor a call, without a Python loop."""
        results = self._results
        try:
            if any(map(_is_negated, results)) or not all(map(_is_contiguous, results)):
                return None
            regions = [0] * (2 * len(results))
            regions[::2], regions[1::2] = map(_address, results), map(_size, results)
        except (TypeError, RuntimeError):  # A list, or a sparse tensor.
            return None
        return regions

    def _unpack_lone_tensors(self) -> None:
        for call, result in enumerate(self._results):
            if type(result) is _Tensor:
                self._last = self._results[call] = self._tensors_of(result, [])

    def _tensors_of(self, result: Any, outputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        self._output_arguments = len(outputs)
        if type(result) is _Tensor and not (outputs or vars(result) or result.is_neg() or result.layout is not _DENSE):
            return [result]
        returned = trees.flatten(result, self._odd_types)
        written = {(output.data_ptr(), output.shape) for output in outputs}
        return [*(tensor for tensor in returned if (tensor.data_ptr(), tensor.shape) not in written), *outputs]

    def _copied(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        dense = partial(torch.clone, memory_format=torch.contiguous_format)
        owned = [dense(each) if position in self._owned else each for position, each in enumerate(tensors)]
        return list(map(self._copy, owned)) if self._copies else owned

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().to(self._device, copy=True)


def _fetched_ahead(calls: list[Call]) -> Iterator[Call]:
    """The flush also evicts the objects that describe the tensors. Fetched here, they cost the control the same."""
    for first in range(0, len(calls), _CALLS_FETCHED_AHEAD):
        block = calls[first : first + _CALLS_FETCHED_AHEAD]
        for args, _, _ in block:
            for argument in args:
                if type(argument) is _Tensor:
                    _address(argument)
        yield from block


def _bytes_of(tensor: torch.Tensor) -> bytes:
    return tensor.detach().resolve_conj().reshape(-1).contiguous().view(torch.uint8).cpu().numpy().tobytes()


@contextmanager
def poisoned_memory() -> Iterator[None]:
    """In deterministic mode torch fills what `empty` gives with NaN, also when C++ asks for it."""
    before = torch.are_deterministic_algorithms_enabled()
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(before)
