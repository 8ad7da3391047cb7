"""Runs the task's input generator, and packs what it makes into the judge's buffer."""

import inspect
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy
import torch

from kaudit.auditor.devices.choice import backend_for
from kaudit.auditor.ipc import layout
from kaudit.auditor.ipc.recipe import Recipe
from kaudit.auditor.numerics.distance import same_bits
from kaudit.auditor.worker import trees
from kaudit.auditor.worker.gradients import Leaves, Upstream
from kaudit.auditor.worker.loading import MissingRequirement, with_offers
from kaudit.auditor.worker.primitives import KeptDraws, SwappedPrimitives

_SEEDS, _FUZZED_SEEDS = 2**31, 2**10
"""How many a generator is offered. Some add the seed to their values, where a large one rounds all else away."""
_Call = tuple[dict[str, Any], list[torch.Tensor]]
"""Its layout, and the bytes of each of its storages."""


class InputMaker:
    def __init__(
        self,
        generator: Any,
        shape: dict[str, Any],
        device: str,
        outputs: list[int | str],
        constants: list[int | str],
        constant_seed: int,
    ) -> None:
        self._generator, self._call = generator, with_offers(generator)
        self._shape = shape
        self._device = device
        self._outputs = outputs
        self._constants = constants
        self._constant_seed = constant_seed
        self._constant_values: dict[object, Leaves] = {}
        self._globals: dict[str, Any] = getattr(inspect.unwrap(generator), "__globals__", {})
        self._has_discrete_inputs = True
        """Until a draw has shown otherwise."""
        self._draws_on_device = backend_for(device).queues_work
        self._upstream: Upstream | None = None
        self._kept = KeptDraws()
        self._ahead: tuple[Recipe, list[_Call]] = Recipe(), []
        self._has_varied = False
        """The recipe has changed a value of the last call."""
        parameters = inspect.signature(generator).parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            for key in shape:
                if not (key.isdigit() or key in parameters or key in self._globals):
                    raise MissingRequirement(
                        f"has no argument and no module-level variable `{key}`, which `shapes` names"
                    )

    def sizes(self) -> dict[str, int]:
        """The whole numbers that decide the inputs' sizes, as far as they can be seen."""
        used = getattr(getattr(inspect.unwrap(self._generator), "__code__", None), "co_names", ())
        found = {name: self._globals.get(name) for name in used} | self._shape
        return {name: size for name, size in found.items() if type(size) is int}

    def add_upstream(self, reference: Any, wanted: list[int | str] | None) -> Upstream:
        """From now on each call has random upstream gradients too. By default masks and labels get no gradient."""
        if self._outputs:
            raise MissingRequirement(
                "cannot differentiate a kernel that writes to `outputs`. Wrap it in one that returns them"
            )
        tree, leaves, owners = self._generate(self._shape, Recipe(), self._constant_seed)
        chosen = [position for position, (_, tensor) in enumerate(leaves) if not _is_discrete(tensor)]
        if wanted is not None:
            chosen = [each for each in _owned_by(wanted, owners, tree) if not _is_integral(leaves[each][1])]
        self._upstream = Upstream(reference, self._device, tree, leaves, chosen)
        return self._upstream

    def draw(self, into: torch.Tensor, recipe: Recipe, count: int) -> dict[str, Any]:
        """Up to `count` calls. If not even one fits, only its layout is given."""
        seeds = random.Random(recipe.seed)
        layouts: dict[str, tuple[int, dict[str, Any]]] = {}
        calls: list[int] = []
        offset = 0
        (expected, ready), self._ahead = self._ahead, (recipe, [])
        with self._resized(dict(recipe.sizes)) as shape:
            for number in range(count):
                seed = seeds.getrandbits(62)
                is_ready = expected == recipe and number < len(ready)
                call, pieces = ready[number] if is_ready else self._one_call(shape, recipe, seed)
                fits = offset + call["size"] <= len(into)
                if calls and not fits:
                    break
                index, _ = layouts.setdefault(repr(call), (len(layouts), call))
                if not fits:
                    break
                for (start, size), piece in zip(call["storages"], pieces, strict=True):
                    if is_ready:  # With torch, its other threads would go on spinning beside the next draw.
                        into[offset + start : offset + start + size].numpy()[:] = piece.numpy()
                    else:
                        into[offset + start : offset + start + size].copy_(piece)
                calls.append(index)
                offset += call["size"]
        return {"layouts": [call for _, call in layouts.values()], "calls": calls, "is_varied": self._has_varied}

    def draw_ahead(self, recipe: Recipe) -> Iterator[None]:
        """Each step makes one more of the calls that `draw` would make. The recipe must change nothing."""
        seeds, ready = random.Random(recipe.seed), list[_Call]()
        self._ahead = recipe, ready
        while True:
            call, pieces = self._one_call(self._shape, recipe, seeds.getrandbits(62))
            ready.append((call, pieces))
            yield
            # Only now, since a generator may use its tensors again in its next call.
            ready[-1] = call, [torch.from_numpy(piece.numpy().copy()) for piece in pieces]

    @contextmanager
    def _resized(self, sizes: dict[str, int]) -> Iterator[dict[str, Any]]:
        before = {name: self._globals[name] for name in sizes if name in self._globals}
        self._globals.update({name: sizes[name] for name in before})
        try:
            yield self._shape | {name: size for name, size in sizes.items() if name in self._shape}
        finally:
            self._globals.update(before)

    def _one_call(self, shape: dict[str, Any], recipe: Recipe, seed: int) -> _Call:
        seeds = _FUZZED_SEEDS if recipe.changes_values else _SEEDS
        tree, leaves, owners = self._generate(shape, recipe, seed, seeds)
        outputs, constants = _owned_by(self._outputs, owners, tree), _owned_by(self._constants, owners, tree)
        has_varied = self._has_varied
        if has_varied and self._has_discrete_inputs:
            # Masks, labels and indices are often made from random floats, and must stay what they are.
            _, declared, _ = self._generate(shape, Recipe(), seed, seeds)
            self._has_discrete_inputs = any(_is_discrete(tensor) for _, tensor in declared)
            leaves = [old if _is_discrete(old[1]) else new for new, old in zip(leaves, declared, strict=True)]
            pairs = enumerate(zip(leaves, declared, strict=True))
            has_varied = any(not same_bits([new[1]], [old[1]]) for n, (new, old) in pairs if n not in constants)
        if constants and recipe.sizes not in self._constant_values:
            _, values, _ = self._generate(shape, Recipe(), self._constant_seed)
            self._constant_values[recipe.sizes] = [values[position] for position in constants]
        for position, leaf in zip(constants, self._constant_values.get(recipe.sizes, ()), strict=True):
            leaves[position] = leaf
        self._has_varied = has_varied
        if recipe.strided:
            leaves = [(name, _strided(tensor)) for name, tensor in leaves]
        call, pieces = pack([tensor for _, tensor in leaves])
        return call | {
            "tree": tree,
            "names": [name for name, _ in leaves],
            "outputs": outputs,
            "constants": constants,
        }, pieces

    def _generate(
        self, shape: dict[str, Any], recipe: Recipe, seed: int, seeds: int = _SEEDS
    ) -> tuple[Any, Leaves, list[int | str]]:
        random.seed(seed)
        numpy.random.seed(seed % 2**32)
        primitives = SwappedPrimitives(recipe, seed, self._kept if recipe.changes_values or recipe.strided else None)
        try:
            with torch.device(self._device) if self._draws_on_device else nullcontext(), primitives:
                made = self._call(shape, device=self._device, seed=seed % seeds)
        except (RuntimeError, TypeError):
            if not self._draws_on_device:
                raise
            self._draws_on_device = False  # Slower, but some generators work only on the CPU.
            return self._generate(shape, recipe, seed, seeds)
        named = isinstance(made, Mapping)
        arguments = dict(made if named else enumerate(made if isinstance(made, list | tuple) else [made]))
        leaves: Leaves = []
        owners: list[int | str] = []
        encoded = []
        for key, value in arguments.items():
            encoded.append([key, trees.encode(value, f"`{key}`" if named else f"argument {key}", leaves)])
            owners += [key] * (len(leaves) - len(owners))
        tree = {"named": named, "arguments": encoded}
        if self._upstream is not None:
            shapes = self._upstream.shapes(tree, leaves)
            with primitives:
                upstream = [torch.randn(size, dtype=dtype, device=self._device) for size, dtype in shapes]
            encoded.append(self._upstream.argument(upstream, leaves))
        self._has_varied = primitives.has_varied
        return tree, leaves, owners


def _owned_by(arguments: list[int | str], owners: list[int | str], tree: Any) -> list[int]:
    for argument in arguments:
        if argument not in owners:
            known = ", ".join(repr(key) for key, _ in tree["arguments"])
            raise MissingRequirement(
                f"gave no tensor as argument {argument!r}, which the configuration names; it gave {known}"
            )
    return [position for position, owner in enumerate(owners) if owner in arguments]


def _is_integral(tensor: torch.Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


def _is_discrete(tensor: torch.Tensor) -> bool:
    if tensor.is_complex():
        return False
    if not layout.holds_plain_floats(tensor):
        return True
    head = tensor.reshape(-1)[:4096].double()
    return bool((head == head.round()).all()) and bool((tensor.double() == tensor.double().round()).all())


def _strided(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dim() >= 2:
        return tensor.mT.contiguous().mT
    return tensor.repeat_interleave(2)[::2] if tensor.dim() else tensor


def pack(tensors: list[torch.Tensor]) -> _Call:
    sharing: dict[int, list[int]] = {}
    for position, tensor in enumerate(tensors):
        if tensor.layout is not torch.strided:
            raise MissingRequirement("gave a sparse tensor. Pass its indices and values as separate inputs")
        sharing.setdefault(tensor.untyped_storage().data_ptr() or -position, []).append(position)
    described = [layout.describe(tensor) for tensor in tensors]
    storages, pieces, size = [], [], 0
    for index, positions in enumerate(sharing.values()):
        views = [tensors[position] for position in positions]
        starts = [int(view.storage_offset()) * view.itemsize for view in views]
        spans = [layout.span(view.shape, view.stride(), view.itemsize) for view in views]
        first = min(starts) // layout.ALIGNMENT * layout.ALIGNMENT
        length = max(start + span for start, span in zip(starts, spans, strict=True)) - first
        for position, start in zip(positions, starts, strict=True):
            described[position] |= {"storage": index, "start": start - first}
        piece = torch.empty(0, dtype=torch.uint8, device=views[0].device)
        pieces.append(piece.set_(views[0].untyped_storage(), first, (length,), (1,)))
        storages.append((size, length))
        size += layout.aligned(length)
    return {"tensors": described, "storages": storages, "size": max(size, layout.ALIGNMENT)}, pieces
