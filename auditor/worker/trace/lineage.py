"""Records how a script makes its tensors, so that the harness can make fresh ones of the same kind."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from kaudit.auditor.worker.emulation.mapping import tensors_in, writes_in_place
from kaudit.auditor.worker.trace.storages import View, fingerprint, has_memory, is_transformed, sample_of, unobserved

_LONGEST_HISTORY = 256
_numbers = itertools.count()


@dataclass(frozen=True, eq=False)
class _Made:
    """One op, with views in place of its tensors."""

    number: int
    function: Callable[..., Any] | None
    """None for memory that came from elsewhere, such as numpy or a custom kernel. `arguments` is then its storage."""
    arguments: Any
    results: tuple[int, ...]
    needs: tuple["_Made", ...] = ()
    depth: int = 0


@dataclass(frozen=True)
class _Slot:
    view: View


class Lineage(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if is_transformed() or name in ("__get__", "__set__", "backward", "requires_grad_"):
            return func(*args, **kwargs)
        given = [each for each in tensors_in(args, kwargs) if has_memory(each)]
        with unobserved():
            needs = tuple(map(self._origin, given))
        result = func(*args, **kwargs)
        with unobserved():
            old = {View.of(each).storage for each in given}
            made = [each for each in tensors_in(result) if has_memory(each)]
            changed = [each for each in made if View.of(each).storage not in old]
            changed += given[:1] if writes_in_place(name) else tensors_in(kwargs.get("out"))
            depth = 1 + max((each.depth for each in needs), default=0)
            if changed and depth < _LONGEST_HISTORY:
                # A generator of the script's own would give the same values every time.
                free = {key: value for key, value in kwargs.items() if key not in ("generator", "requires_grad")}
                slots = tree_map_only(torch.Tensor, lambda each: _Slot(View.of(each)), (args, free))
                results = tuple(View.of(each).storage for each in made)
                self._note(changed, _Made(next(_numbers), func, slots, results, needs, depth))
        return result

    def generator(self, tensors: Sequence[torch.Tensor]) -> Callable[[], list[torch.Tensor]]:
        with unobserved():
            views, pending = [View.of(each) for each in tensors], list(map(self._origin, tensors))
        history: set[_Made] = set()
        while pending:
            history.add(made := pending.pop())
            pending += (each for each in made.needs if each not in history)
        steps = sorted(history, key=lambda each: each.number)

        def make() -> list[torch.Tensor]:
            storages: dict[int, torch.UntypedStorage] = {}

            def filled(slot: _Slot) -> torch.Tensor:
                return slot.view.on(storages[slot.view.storage])

            for step in steps:
                if step.function is None:
                    storages[step.results[0]] = step.arguments.clone()
                    continue
                args, kwargs = tree_map_only(_Slot, filled, step.arguments) if step.needs else step.arguments
                made = step.function(*args, **kwargs)
                results = [made] if isinstance(made, torch.Tensor) else tensors_in(made)
                for number, result in zip(step.results, results, strict=False):
                    storages[number] = result.untyped_storage()
            return [view.on(storages[view.storage]) for view in views]

        return make

    def _origin(self, tensor: torch.Tensor) -> _Made:
        """The last op that wrote it, unless something that we cannot see has written it since."""
        storage = tensor.untyped_storage()
        made, mark = vars(storage).get("lineage", (None, None))
        if made is None or mark != _mark(storage):
            made = _Made(next(_numbers), None, storage.clone(), (View.of(tensor).storage,))
            self._note([tensor], made)
        assert isinstance(made, _Made)
        return made

    @staticmethod
    def _note(tensors: list[torch.Tensor], made: _Made) -> None:
        for storage in (tensor.untyped_storage() for tensor in tensors):
            vars(storage)["lineage"] = made, _mark(storage)


def _mark(storage: torch.UntypedStorage) -> int:
    return fingerprint(sample_of(torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)))
