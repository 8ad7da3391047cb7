"""Follows one run of a test through torch's ops and Triton's launches."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

import torch

from kaudit.auditor.ipc.library_runs import Pair, Request
from kaudit.auditor.ipc.traces import Place
from kaudit.auditor.tasks.library_tests import is_test_code
from kaudit.auditor.worker.emulation.gpu import EagerMode
from kaudit.auditor.worker.emulation.mapping import tensors_in
from kaudit.auditor.worker.library.comparisons import COMPARING, Comparisons
from kaudit.auditor.worker.library.departures import Departures
from kaudit.auditor.worker.library.draws import DRAWS, NORMAL, UNIFORM, redraw, reseeded
from kaudit.auditor.worker.library.origins import Origin, has_memory, joined, origin_of, set_origin
from kaudit.auditor.worker.trace.stacks import Stacks
from kaudit.auditor.worker.trace.stop import Stop
from kaudit.auditor.worker.trace.storages import unobserved

if TYPE_CHECKING:
    from kaudit.auditor.worker.emulation.triton_cpu.accesses import Accesses

# Counts and not times, so that a test gets the same sizes on every machine.
_MOST_ELEMENTS = 1 << 20
_MOST_COST = 4000
"""In interpreted loads and stores, with the arithmetic between them. About two seconds."""
_COST_OF_AN_OP = 0.2
_BLANK = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_FILLS = {"zeros", "ones", "full", "zero_", "fill_"}


class TooLarge(Stop):
    """The test would take too long at these sizes."""


class Watch(EagerMode):
    def __init__(self, stacks: Stacks, request: Request) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.comparisons = Comparisons(stacks, request.wanted)
        self.op = ""
        self.kernels: dict[Place, None] = {}
        self.files: dict[str, None] = {}
        self.stray: Place | None = None
        self._stacks, self._request = stacks, request
        self._most_elements, self._left = _MOST_ELEMENTS * request.effort, float(_MOST_COST * request.effort)
        self._launches = 0
        self._departures = Departures(stacks.prefix) if request.locates else None
        self._function: Place | None = None
        self._functions: dict[Place, str] = {}
        """The library's autograd functions that ran, each with the op by which the test reached it."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func.is_view:
            return func(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            name, given = func.overloadpacket.__name__, list(filter(has_memory, tensors_in(args, kwargs)))
            self._spend(_COST_OF_AN_OP, 0)
            if name in _BLANK or name in DRAWS or name in _FILLS:
                return self._make(name, func, args, kwargs)
            if any(origin_of(each).oversized for each in given):
                if name != "_to_copy":
                    raise TooLarge
                return self._make("empty_like", torch.empty_like, args[:1], {"dtype": kwargs.get("dtype")})
            if any(each.numel() > self._most_elements for each in given):
                raise TooLarge
            result = func(*args, **kwargs)
            if name in COMPARING and len(given) == 2:
                self.comparisons.note(name, given[0], given[1], result)
            made = list(filter(has_memory, tensors_in(result)))
            # These only lend their shape and dtype.
            sources = [] if name.endswith("_like") or name.startswith("new_") else given
            if name == "copy_" and made and made[0].nbytes == made[0].untyped_storage().nbytes():
                sources = given[1:]
            origin = joined(sources, (each.dtype for each in made))
            origin = replace(origin, function=self._function) if self._function else origin
            for each in made:
                set_origin(each, origin)
            if self._departures and not origin.launch:
                self._departures.note_reference(func, args, kwargs, made)
            return result

    def apply(self, run: Callable[[], Any], function: type[torch.autograd.Function]) -> Any:
        code = inspect.unwrap(function.forward).__code__
        head = self._stacks.place(code.co_filename, code.co_firstlineno)
        if self._function or head is None or is_test_code(head.path):
            return run()
        self._functions.setdefault(head, function.__name__ if self.in_test() else self._called_op())
        self.files |= dict.fromkeys(each.path for each in (*self._stacks.places(), head))
        self._function = head
        try:
            return run()
        finally:
            self._function = None

    def in_test(self) -> bool:
        """Whether the innermost frame of the repo is a test's."""
        place = self._stacks.innermost()
        return place is not None and is_test_code(place.path)

    def _called_op(self) -> str:
        """The outermost function or module on the way to a launch that is the library's, and no mere decorator."""
        frames = list(self._stacks.frames())[::-1]
        own = [each for each, place in frames if not is_test_code(place.path)] or [each for each, _ in frames[-1:]]
        for each in own:
            if isinstance(module := each.f_locals.get("self"), torch.nn.Module):
                return type(module).__name__
            if "<" not in each.f_code.co_qualname:
                return each.f_code.co_qualname.removesuffix(".forward")
        return own[0].f_code.co_name if own else ""

    def subject(self) -> tuple[str, tuple[Place, ...]]:
        """The op and its kernels. Where nothing was launched, the library's autograd functions stand for those."""
        if self.op:
            return self.op, tuple(self.kernels)
        return next(iter(self._functions.values()), ""), tuple(self._functions)

    def located(self, pair: Pair) -> Pair:
        if not (self._departures and pair.store):
            return pair
        line = self._departures.before((self._stacks.prefix + pair.store.path, pair.store.line))
        return pair.model_copy(update={"departure": line and self._stacks.place(*line)})

    def _make(self, name: str, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name not in DRAWS:
            result, origin = func(*args, **kwargs), Origin(blank=name in _BLANK)
        else:
            with reseeded(kwargs.get("generator"), self._request.values.seed) as draw:
                result, origin = self._draw(name, func, args, kwargs), Origin(draws=frozenset([draw]))
        if has_memory(result):
            if result.numel() > self._most_elements:
                origin = Origin(oversized=True)
            elif origin.blank:
                result.zero_()  # Or it might hold what the reference has just freed.
            if result.numel() * result.itemsize < result.untyped_storage().nbytes() and name.endswith("_"):
                origin = replace(before := origin_of(result), draws=before.draws | origin.draws, blank=False)
            set_origin(result, replace(origin, dtypes=origin.dtypes | {result.dtype}))
            if self._departures and origin.draws:
                self._departures.keep([result])
        return result

    def _draw(self, name: str, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
        if name in NORMAL | UNIFORM:
            options = {key: value for key, value in kwargs.items() if key != "generator"}
            blank: Any = torch.empty_like if name.endswith("_like") else torch.empty
            result: torch.Tensor = args[0] if name.endswith("_") else blank(args[0], **options)
            if result.numel() > self._most_elements:
                return result
            if result.is_floating_point() and has_memory(result):
                redraw(name, result, args, self._request.values, getattr(torch, self._request.grid))
                return result
        return cast(torch.Tensor, func(*args, **kwargs))

    def _spend(self, cost: float, foreseen: float) -> None:
        self._left -= cost
        if self._left < foreseen:
            raise TooLarge

    def launch(self, run: Callable[[], Any], kernel: Any, arguments: Any, accesses: "Accesses | None") -> Any:
        """`accesses` is for the interpreter. On a GPU a kernel's first line stands for its stores."""
        if not self._request.launches:
            return None
        with unobserved():
            # A tensor descriptor holds its tensor.
            held = (getattr(each, "base", None) for each in arguments if not isinstance(each, torch.Tensor))
            tensors = list(filter(has_memory, tensors_in(arguments, list(held))))
            if any(origin_of(each).oversized or each.numel() > self._most_elements for each in tensors):
                raise TooLarge
            before = [_bytes(each).clone() for each in tensors]
            spans = [(each.untyped_storage().data_ptr(), each.untyped_storage().nbytes()) for each in tensors]
        code = kernel.fn.__code__
        head = self._stacks.place(code.co_filename, code.co_firstlineno)
        self.op = self.op or self._called_op()
        self.kernels |= {head: None} if head else {}
        self.files |= dict.fromkeys(each.path for each in (*self._stacks.places(), head) if each)
        stores: dict[int, Place] = {}
        if accesses is None:
            result = run()
        else:
            following = self._departures.following() if self._departures else nullcontext()
            with accesses.of([(start, start + size) for start, size in spans], self._spend) as launch, following:
                result = run()
            stores = {spans[number][0]: line for number, line in launch.stores.items()}
            self.stray = self.stray or launch.stray
        self._launches += 1
        with unobserved():
            origin = replace(joined(tensors), launch=self._launches, backward=torch._C._current_graph_task_id() >= 0)
            for tensor, old, (start, _) in zip(tensors, before, spans, strict=True):
                if start in stores or origin_of(tensor).blank or not torch.equal(old, _bytes(tensor)):
                    set_origin(tensor, replace(origin, store=stores.get(start, head)))
        return result


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
