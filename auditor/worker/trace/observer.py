"""Records what a script does as a timeline of steps. A step is an outermost call that is given tensors."""

import inspect
import operator
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy
import torch
from pydantic import JsonValue
from torch.utils._python_dispatch import _disable_current_modes

from kaudit.auditor.devices.torch_settings import current_settings
from kaudit.auditor.ipc.traces import BACKWARD, Arithmetic, Callee, Place
from kaudit.auditor.worker.emulation.gpu import AfterEachOp, ModelledGpu
from kaudit.auditor.worker.emulation.mapping import tensors_in
from kaudit.auditor.worker.emulation.ordering import Progress, StreamOrder, current_stream, does_work
from kaudit.auditor.worker.trace.arrays import as_tensor, data_in, is_array, is_data
from kaudit.auditor.worker.trace.callees import Invocation
from kaudit.auditor.worker.trace.clocks import Listener, Mark, Window
from kaudit.auditor.worker.trace.instrument import place_of
from kaudit.auditor.worker.trace.names import variable_holding
from kaudit.auditor.worker.trace.stop import Stop
from kaudit.auditor.worker.trace.storages import View, fingerprint, has_memory, is_transformed, sample_of, unobserved

Kind = Literal["call", "op", "sleep", "construction", "transfer", "skip"]

_MOST_STEPS, _MOST_ARITHMETIC = 150_000, 30_000
_MOST_UNSEEN_CALLS = 2000
_MOST_REPEATS_IN_A_STEP = 128
"""More than most warm-ups, which look like a kernel's own loop until a clock is read."""
_MANY_OPS, _MOST_OPS_IN_A_STEP = 200, 1000
_FILLS = ("zero", "fill", "ones", "full", "new_zeros", "new_ones", "new_full")
_DRAWS = ("rand", "normal", "uniform", "random", "bernoulli")
_COMPARISONS = {"allclose", "assert_close", "assert_allclose", "equal", "isclose", "assert_verbose_allclose"}
_LABELS = ("provider", "kernel_provider", "impl", "implementation", "backend", "variant", "label", "name")
_SLEEP = time.sleep


@dataclass(eq=False)
class Step:
    kind: Kind
    place: Place
    site: str | None = None
    callee: Callee | None = None
    key: str = ""
    inputs: list[View] = field(default_factory=list)
    outputs: list[View] = field(default_factory=list)
    touched: dict[int, int] = field(default_factory=dict)
    """Bytes, for each storage."""
    ops: set[str] = field(default_factory=set)
    on_gpu: bool = False
    stream: int | None = None
    """The current one when it was called."""
    earlier_calls: int = 0
    settings: dict[str, str] = field(default_factory=dict)
    template: JsonValue = None
    is_model: bool = False
    has_weights: bool = False
    records_gradients: bool = False
    graphed: bool = False
    captured: "list[Step] | None" = None
    """For the replay of a CUDA graph."""
    values: list[str] = field(default_factory=list)
    before: list[int] = field(default_factory=list)
    after: list[int] = field(default_factory=list)
    """Fingerprints of the inputs."""
    arrays: list[bool] = field(default_factory=list)
    trained: list[bool] = field(default_factory=list)
    """For each input: whether it is numpy's, and whether it requires a gradient."""
    has_backward: bool = False
    returns_scalar: bool = False
    picked: View | None = None
    """What the script takes from the result."""
    repeated: "list[Step]" = field(default_factory=list)
    repeats: int = 0
    """For a `skip`: one turn of a loop that was cut, and the turns that were left."""

    @property
    def only_fills(self) -> bool:
        return bool(self.ops) and all(op.startswith(_FILLS) for op in self.ops)

    @property
    def draws(self) -> bool:
        own = self.callee is None or self.callee.library
        return own and bool(self.ops) and all(op.startswith(_DRAWS) for op in self.ops)


@dataclass(frozen=True)
class Notes:
    """The state of things at a reading of a clock."""

    position: int
    stack: list[Place]
    label: str | None
    point: str | None
    launched: Progress
    finished: Progress


@dataclass
class _Open:
    position: int
    marks: int
    may_be_step: bool
    ops: int


class Observer(Listener):
    def __init__(self, root: Path, gpu: ModelledGpu | None, order: StreamOrder | None) -> None:
        super().__init__(root)
        self.code.show, self.code.pick = self._show, self._pick
        self.timeline: list[Step] = []
        self.arithmetic: list[Arithmetic] = []
        self.sites: dict[str, set[str]] = defaultdict(set)
        self.writes: dict[str, set[int]] = defaultdict(set)
        """For a call's key, the positions of the tensors that it has been seen to change."""
        self.compares_outputs: Place | None = None
        self.on_window: Callable[[], None] = lambda: None
        self.turns: Callable[[str, range], Iterator[int]] = lambda site, values: iter(values)
        self.variables: dict[str, str | None] = {}
        """For a call's key, what the script calls its callee."""
        self.ops = AfterEachOp(self._dispatched)
        self._gpu = gpu
        self._order = order
        self._open: list[_Open] = []
        self._calls: Counter[str] = Counter()
        self.marks = 0
        self._capture_start = self._marks_at_last_step = self._ops_seen = 0
        self._inner_calls: Counter[tuple[str, int] | None] = Counter()
        """Within this step: for each site and callee, and under None in all."""
        self._laborious: dict[str, Step] = {}
        """For a call's key, what its many ops amount to. To trace them again would take ten times the call's time."""
        self._is_repeating = False
        self._idle: dict[str, int] = {}
        """For a site, its calls since it last led to a step or a clock was read. Plain Python is left to run."""
        if gpu is not None:
            gpu.interpreter.results_are_dropped = lambda: True if self.in_helper else None if self.marks else False
            gpu.interpreter.on_launch = partial(self.note_op, "triton", True)

    def hook(self, site: str, function: Any) -> Any:
        self._idle[site] = idle = self._idle.get(site, 0) + 1
        if idle > _MOST_UNSEEN_CALLS or self._is_repeating or is_transformed():
            return function
        inside = self._inside_step()
        if function is iter:
            del self._idle[site]
            return iter if inside else partial(self._loop, site)
        # A kernel's own Python loops would take a hundred times as long, and show nothing more.
        if not inside:
            self._inner_calls.clear()
        elif self._order is None:  # On a device each launch counts.
            self._inner_calls[call := (site, id(getattr(function, "__func__", function)))] += 1
            if self._inner_calls[call] > _MOST_REPEATS_IN_A_STEP:
                return function
        self._inner_calls[None] += inside
        return function if self._inner_calls[None] > _MOST_UNSEEN_CALLS else partial(self._call, site, function)

    def _has_seen_enough(self) -> bool:
        """Of the ops of the step that is running."""
        steps = (each for each in self._open if each.may_be_step and each.marks == self.marks)
        return self._order is None and any(self._ops_seen - each.ops > _MOST_OPS_IN_A_STEP for each in steps)

    def _inside_step(self) -> bool:
        return any(each.may_be_step and each.marks == self.marks for each in self._open)

    def _loop(self, site: str, values: Any) -> Any:
        return self.turns(site, values) if type(values) is range else values

    def _pick(self, value: Any) -> Any:
        # What a script takes from a result once its clock has stopped is for a print or a test.
        if is_data(value) and self.timeline and self._marks_at_last_step == self.marks:
            with unobserved():
                self.timeline[-1].picked = View.of(as_tensor(value))
        return value

    def marked(self, mark: Mark) -> None:
        self.marks += 1
        self._idle.clear()
        point, label = self.series or (None, self._label())
        order, stack = self._order or StreamOrder(), self.stacks.places()[::-1]
        mark.notes = Notes(len(self.timeline), stack, label, point, order.launched.copy(), order.finished.copy())

    def timed(self, window: Window) -> None:
        if window.start.notes.stack:
            super().timed(window)
            self.on_window()

    def captured(self, graph: Any, begins: bool) -> None:
        if begins:
            self._capture_start = len(self.timeline)
        else:
            graph.captured_steps = self.timeline[self._capture_start :]

    def on_gpu(self, tensors: list[torch.Tensor]) -> bool:
        return any(self._gpu.mapping.holds(each) if self._gpu else each.is_cuda for each in tensors)

    def note_op(self, name: str, on_gpu: bool, tensors: list[torch.Tensor]) -> None:
        self._ops_seen += 1
        if place := self.stacks.innermost():
            with torch._C.DisableTorchFunction():
                views = [View.of(each) for each in tensors if has_memory(each)]
            self._append(Step("op", place, touched=_bytes(views), ops={name}, on_gpu=on_gpu))

    def _dispatched(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        if self._has_seen_enough() or not does_work(op) or op.namespace == "profiler":
            return
        name, tensors = op.overloadpacket.__name__, tensors_in(args, kwargs, result)
        on_gpu = self._gpu.mapping.working if self._gpu else self.on_gpu(tensors)
        if on_gpu and self._order is not None:
            self._order.launch(op)
            blocking = name in ("_to_copy", "copy_") and not (kwargs.get("non_blocking") or args[2:3] == (True,))
            if not self._gpu and blocking and not all(each.is_cuda for each in tensors):
                self._order.wait_for(current_stream())
        self.note_op(name, on_gpu, tensors)

    def _append(self, step: Step) -> None:
        if len(self.timeline) >= _MOST_STEPS:
            raise Stop(f"was stopped after {_MOST_STEPS:,} traced ops")
        self._ops_seen += step.kind == "call"  # A numpy call makes no op of torch's.
        self.timeline.append(step)
        self._marks_at_last_step = self.marks

    def _call(self, site: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], int | float | str | numpy.floating) and self._is_arithmetic(function, args):
            return self._compute(site, function, args, kwargs)
        call = Invocation.of(function, args, kwargs)
        with unobserved():
            step, tensors = self._begin(site, call)
        delegates = [leaf for leaf in call.leaves() if callable(leaf) and not inspect.isclass(leaf)]
        entry = _Open(len(self.timeline), self.marks, bool(tensors) and not delegates, self._ops_seen)
        self._open.append(entry)
        try:
            result = self._repeat(step, call) if step.key in self._laborious else call()
        finally:
            self._open.pop()
        if tensors or len(self.timeline) > entry.position:
            self._idle[site] = 0
        if entry.marks == self.marks and (tensors or step.kind != "call" or len(self.timeline) > entry.position):
            with unobserved():
                self._finish(step, call, tensors, delegates, result, entry)
        return result

    def _repeat(self, step: Step, call: Invocation) -> Any:
        self._is_repeating = True
        try:
            with _disable_current_modes():
                result = call()
        finally:
            self._is_repeating = False
        with unobserved():
            results = [View.of(as_tensor(each)) for each in data_in(result)]
        self._ops_seen += _MANY_OPS
        self._append(replace(self._laborious[step.key], touched=_bytes([*step.inputs, *results])))
        return result

    def _begin(self, site: str, call: Invocation) -> tuple[Step, list[torch.Tensor]]:
        function, tensors = call.function, call.tensors()
        step = Step("call", place_of(site), site)
        owner = getattr(function, "__self__", None) if inspect.isroutine(function) else function
        name = getattr(function, "__name__", "") if inspect.isroutine(function) else ""
        if function is _SLEEP:
            step.kind = "sleep"
        elif function is torch.compile or (inspect.isclass(function) and issubclass(function, torch.nn.Module)):
            step.kind = "construction"
        elif name in ("cuda", "cpu", "to", "pin_memory") and (tensors or isinstance(owner, torch.nn.Module)):
            step.kind = "transfer"
        elif name in _COMPARISONS and tensors:
            self.compares_outputs = self.compares_outputs or step.place
        elif name == "replay" and isinstance(owner, torch.cuda.CUDAGraph):
            step.captured = getattr(owner, "captured_steps", [])
        if tensors or step.captured is not None:
            step.callee, step.key = self.callees.describe(function), self.callees.key(call)
            step.inputs, step.settings = [View.of(each) for each in tensors], current_settings()
            step.arrays = [is_array(leaf) for leaf in call.leaves() if is_data(leaf)]
            step.trained = [each.requires_grad for each in tensors]
            step.has_backward = step.callee.name in BACKWARD
            step.earlier_calls = self._calls[step.key]
            step.stream = current_stream() if self._order else None
            self._calls[step.key] += 1
            self.sites[step.callee.identity].add(site)
            step.is_model = isinstance(owner, torch.nn.Module)
            step.has_weights = isinstance(owner, torch.nn.Module) and any(True for _ in owner.parameters())
            step.graphed = getattr(function, "graphed", False) is True
            outermost = not self._inside_step()
            if outermost and step.key not in self.variables:
                self.variables[step.key] = variable_holding(function if owner is None else owner, self.stacks)
            if outermost or not step.earlier_calls:
                samples = [sample_of(each) for each in tensors]
                step.before = list(map(fingerprint, samples))
                step.values = list(map(_kind_of_values, tensors, samples))
        return step, tensors

    def _finish(
        self,
        step: Step,
        call: Invocation,
        tensors: list[torch.Tensor],
        delegates: list[Any],
        result: Any,
        entry: _Open,
    ) -> None:
        inner = self.timeline[entry.position :]
        callee = step.callee = step.callee or self.callees.describe(call.function)
        called = {each.callee.identity for each in inner if each.callee}
        results = list(map(as_tensor, data_in(result)))
        if step.kind == "call" and step.captured is None:
            # Such as a lambda, or a loop around the function that it is given.
            if not tensors and (called or not callee.library):
                return
            if called & {self.callees.describe(each).identity for each in delegates}:
                return
            if callee.library and not inner:
                if not (any(step.arrays) and _numpy_worked(step, call, result, results)):
                    return  # A view, or a look at a tensor's shape.
                step.ops = {callee.name.rpartition(".")[2]}
        if step.kind == "transfer" and results and self.on_gpu(results) == self.on_gpu(tensors):
            if not inner:
                return
            step.kind = "call"
        step.key = step.key or self.callees.key(call)
        step.outputs, step.template = [View.of(each) for each in results], call.template()
        step.returns_scalar = isinstance(result, numpy.generic)
        step.records_gradients = any(each.grad_fn is not None for each in results)
        step.on_gpu = step.captured is not None or self.on_gpu(tensors) or any(each.on_gpu for each in inner)
        for each in inner:
            step.ops |= each.ops
            step.has_backward |= each.has_backward
            step.graphed |= each.graphed or each.captured is not None
            for storage, size in each.touched.items():
                step.touched[storage] = max(size, step.touched.get(storage, 0))
        # On a device each launch counts, so there every call is traced in full.
        if self._ops_seen - entry.ops > _MANY_OPS and tensors and self._order is None:
            step.touched |= _bytes(step.outputs)
            self._laborious[step.key] = Step("op", step.place, ops=step.ops, has_backward=step.has_backward)
        if not inner and step.kind == "call":  # Native code, whose work we cannot see.
            step.touched = _bytes([*step.inputs, *step.outputs])
            if step.on_gpu and self._order and (self._gpu or not torch.cuda.current_stream().query()):
                self._order.launch()
        if step.before:
            step.after = [fingerprint(sample_of(each)) for each in tensors]
            self.writes[step.key] |= {n for n, mark in enumerate(step.before) if mark != step.after[n]}
        del self.timeline[entry.position :]
        self._append(step)

    @staticmethod
    def _is_arithmetic(function: Any, args: tuple[Any, ...]) -> bool:
        by_name = getattr(function, "__module__", "") == "_operator" or function in (round, print)
        return (by_name or getattr(function, "__name__", "") == "format") and not data_in(args)

    def _compute(self, site: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = function(*args, **kwargs)
        if function is round or function is operator.mul or function is operator.truediv:
            if isinstance(result, float | numpy.floating):
                right = args[1] if function is not round else 0.0
                self._note_arithmetic(function.__name__, site, args[0], right, result)
        elif getattr(function, "__module__", "") != "_operator":
            for value in args:
                self._show(site, value)
        return result

    def _show(self, site: str, value: Any) -> Any:
        if isinstance(value, float | numpy.floating):
            self._note_arithmetic("show", site, value, 0.0, 0.0)
        return value

    def _note_arithmetic(self, operation: Any, site: str, *numbers: Any) -> None:
        left, right, result = map(float, numbers)
        if self.windows and len(self.arithmetic) < _MOST_ARITHMETIC and numpy.isfinite([left, right, result]).all():
            place = place_of(site)
            self.arithmetic.append(Arithmetic(operation=operation, left=left, right=right, result=result, place=place))

    def _label(self) -> str | None:
        scopes = (frame.f_locals for frame, _ in self.stacks.frames())
        values = (scope.get(name) for scope in scopes for name in _LABELS)
        return next((value[:100] for value in values if isinstance(value, str)), None)


def _numpy_worked(step: Step, call: Invocation, result: Any, results: list[torch.Tensor]) -> bool:
    """numpy has no dispatcher to ask, so this goes by what came back."""
    given = {view.storage for view in step.inputs}
    if isinstance(result, numpy.generic) or any(View.of(each).storage not in given for each in results):
        return True
    in_place = result is None or "out" in call.kwargs or isinstance(call.function, numpy.ufunc)
    return in_place and step.callee is not None and step.callee.name.startswith("numpy.")


def _bytes(views: list[View]) -> dict[int, int]:
    return {view.storage: view.bytes for view in sorted(views, key=lambda view: view.bytes)}


def _kind_of_values(tensor: torch.Tensor, sample: torch.Tensor) -> str:
    if not tensor.is_floating_point():
        return "not floating"
    if len(sample) > 1 and bool((sample == sample[0]).all()):
        return "constant"
    return "whole numbers" if len(sample) > 16 and bool((sample == sample.round()).all()) else "varied"
