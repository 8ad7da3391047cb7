"""Follows one run of a test through torch's ops and Triton's launches."""

import sys
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

import torch

from kaudit.auditor.emulation.gpu import EagerMode
from kaudit.auditor.emulation.mapping import tensors_in
from kaudit.auditor.library.comparisons import COMPARING, Comparisons
from kaudit.auditor.library.draws import DRAWS, NORMAL, UNIFORM, redraw, reseeded
from kaudit.auditor.library.origins import Origin, has_memory, joined, origin_of, set_origin
from kaudit.auditor.library.records import Request
from kaudit.auditor.library.stacks import Stacks
from kaudit.auditor.trace.records import Place
from kaudit.auditor.trace.stop import Stop
from kaudit.auditor.trace.storages import unobserved

if TYPE_CHECKING:
    from kaudit.auditor.emulation.triton_cpu.accesses import Accesses

# Counts and not times, so that a test gets the same sizes on every machine.
_MOST_ELEMENTS = 1 << 20
_MOST_COST = 4000
"""In interpreted loads and stores, with the arithmetic between them. About two seconds."""
_COST_OF_AN_OP = 0.2
_BLANK = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_FILLS = {"zeros", "ones", "full", "zero_", "fill_"}


class TooLarge(Stop):
    pass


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
                self.comparisons.note(name, given[0], given[1], result, sys._getframe())
            made = list(filter(has_memory, tensors_in(result)))
            # These only lend their shape and dtype.
            sources = [] if name.endswith("_like") or name.startswith("new_") else given
            if name == "copy_" and made and made[0].nbytes == made[0].untyped_storage().nbytes():
                sources = given[1:]
            origin = joined(sources, (each.dtype for each in made))
            for each in made:
                set_origin(each, origin)
            return result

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
        code, frame = kernel.fn.__code__, sys._getframe()
        head = self._stacks.place(code.co_filename, code.co_firstlineno)
        self.op = self.op or self._stacks.op(frame)
        self.kernels |= {head: None} if head else {}
        self.files |= dict.fromkeys(each.path for each in (*self._stacks.in_repo(frame), head) if each)
        stores: dict[int, tuple[str, int]] = {}
        if accesses is None:
            result = run()
        else:
            with accesses.of([(start, start + size) for start, size in spans], self._spend) as launch:
                result = run()
            stores = {spans[number][0]: line for number, line in launch.stores.items()}
            self.stray = self.stray or (launch.stray and self._stacks.place(*launch.stray))
        self._launches += 1
        with unobserved():
            origin = replace(joined(tensors), launch=self._launches, backward=torch._C._current_graph_task_id() >= 0)
            for tensor, old, (start, _) in zip(tensors, before, spans, strict=True):
                if start in stores or origin_of(tensor).blank or not torch.equal(old, _bytes(tensor)):
                    store = self._stacks.place(*stores[start]) if start in stores else head
                    set_origin(tensor, replace(origin, store=store))
        return result


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
