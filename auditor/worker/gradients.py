"""A forward and a backward pass as one call.

The upstream gradients are one more input, and the gradients more outputs. So they are drawn afresh, fuzzed, timed and
checked like any others.
"""

import json
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from kaudit.auditor.worker import parameters, trees
from kaudit.auditor.worker.loading import MissingRequirement

ARGUMENT = "kaudit_backward"

Leaves = list[tuple[str, torch.Tensor]]


def with_backward(model: Callable[..., Any], trained: Sequence[torch.Tensor]) -> Callable[..., Any]:
    """A call without the extra argument stays a forward pass."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if (plan := kwargs.pop(ARGUMENT, None)) is None:
            return model(*args, **kwargs)
        with torch.enable_grad():
            result, inputs = _forward(model, args, kwargs, plan["inputs"], copies=plan["copies"])
            outputs = trees.tensors_in(result)
            wanted = dict(zip(plan["outputs"], plan["upstream"], strict=True))
            if any(place >= len(outputs) or outputs[place].shape != each.shape for place, each in wanted.items()):
                raise ValueError(
                    "its outputs do not have the shapes that the reference's had, so they take no gradient"
                )
            if live := [place for place in wanted if outputs[place].requires_grad]:
                torch.autograd.backward([outputs[place] for place in live], [wanted[place] for place in live])
        return result, [_take_gradient(leaf) for leaf in (*inputs, *trained)]

    return call


def _forward(
    model: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], places: Collection[int], *, copies: bool
) -> tuple[Any, list[torch.Tensor]]:
    """`copies` is for a reference that writes to its inputs, which autograd forbids for a leaf."""
    flat, nesting = tree_flatten((args, kwargs))
    inputs = [flat[place].detach().requires_grad_() for place in places]
    for place, leaf in zip(places, inputs, strict=True):
        flat[place] = leaf.clone() if copies else leaf
    args, kwargs = tree_unflatten(flat, nesting)
    return model(*args, **kwargs), inputs


def _take_gradient(leaf: torch.Tensor) -> torch.Tensor:
    gradient, leaf.grad = leaf.grad, None
    return torch.zeros_like(leaf) if gradient is None else gradient


def counterparts(model: Any, trained: Sequence[dict[str, Any]]) -> list[str]:
    """The model's names for the reference's parameters. A weight that was made a buffer counts too."""
    own = _weights(model)
    marks = {name: parameters.fingerprint(weight) for name, weight in own.items()}
    named = {each["name"] for each in trained if each["name"] in own and [*own[each["name"]].shape] == each["shape"]}
    found = []
    for each in trained:
        alike = [name for name, mark in marks.items() if mark == each["fingerprint"] and name not in named]
        alike = [name for name in alike if [*own[name].shape] == each["shape"]]
        if each["name"] not in named and len(alike) != 1:
            raise MissingRequirement(
                f"has {'several parameters' if alike else 'no parameter'} like the reference's `{each['name']}`, so "
                "that gradient cannot be compared. Give it the same name and shape"
            )
        found.append(each["name"] if each["name"] in named else alike[0])
    return found


def weights_named(model: Any, names: Sequence[str]) -> list[torch.Tensor]:
    own = _weights(model)
    return [own[name] for name in names]


def _weights(model: Any) -> dict[str, torch.Tensor]:
    buffers = model.named_buffers() if isinstance(model, torch.nn.Module) else ()
    return {name: each for name, each in buffers if each.is_floating_point() and each.numel()} | dict(
        parameters.floating_parameters(model)
    )


class Upstream:
    """The input generator's part. It asks the reference what has a gradient, and what shapes its outputs have."""

    def __init__(self, reference: Any, device: str, tree: Any, leaves: Leaves, chosen: Collection[int]) -> None:
        """`chosen` are the leaves that may get a gradient."""
        self._reference, self._device = reference, device
        self._shapes: dict[str, list[tuple[torch.Size, torch.dtype]]] = {}
        if isinstance(reference, torch.nn.Module) and any(map(torch.nn.parameter.is_lazy, reference.parameters())):
            raise MissingRequirement("cannot pair the gradients of the reference's lazy modules. Give them their sizes")
        weights = parameters.floating_parameters(reference)
        described = [
            {"name": name, "shape": tuple(each.shape), "fingerprint": parameters.fingerprint(each)}
            for name, each in weights
        ]
        try:
            names, outputs = self._probe(tree, leaves, chosen, copies=False)
            copies = False
        except RuntimeError:
            names, outputs = self._probe(tree, leaves, chosen, copies=True)
            copies = True
        self.trained = [each for each, (_, weight) in zip(described, weights, strict=True) if weight.grad is not None]
        self.names = [*names.values(), *(f"the parameter `{each['name']}`" for each in self.trained)]
        if not self.names:
            raise MissingRequirement(
                "found that the reference gives no gradient for any input or parameter. Leave out --backward"
            )
        self._plan: dict[str, Any] = {"inputs": list(names), "outputs": outputs, "copies": copies}
        for _, weight in weights:
            weight.grad = None

    def shapes(self, tree: Any, leaves: Leaves) -> list[tuple[torch.Size, torch.dtype]]:
        key = json.dumps([tree, [tensor.shape for _, tensor in leaves]])
        if key not in self._shapes:
            args, kwargs = trees.as_call(tree, self._copies(leaves))
            outputs = trees.tensors_in(self._reference(*args, **kwargs))
            self._shapes[key] = [(outputs[place].shape, outputs[place].dtype) for place in self._plan["outputs"]]
        return self._shapes[key]

    def argument(self, upstream: list[torch.Tensor], leaves: Leaves) -> list[Any]:
        """The extra argument's entry in a call's tree. Its tensors go to `leaves`."""
        entry = [ARGUMENT, trees.encode(self._plan | {"upstream": upstream}, "", leaves)]
        names = (f"the upstream gradient of output {place}" for place in self._plan["outputs"])
        leaves[-len(upstream) :] = zip(names, upstream, strict=True)
        return entry

    def _probe(
        self, tree: Any, leaves: Leaves, chosen: Collection[int], *, copies: bool
    ) -> tuple[dict[int, str], list[int]]:
        """The inputs that get a gradient, by their place among the arguments, and the outputs that take one."""
        tensors = self._copies(leaves)
        args, kwargs = trees.as_call(tree, tensors)
        names = {id(tensors[position]): leaves[position][0] for position in chosen}
        places = {n: names[id(each)] for n, each in enumerate(tree_flatten((args, kwargs))[0]) if id(each) in names}
        with torch.enable_grad():
            result, inputs = _forward(self._reference, args, kwargs, places, copies=copies)
            live = {place: each for place, each in enumerate(trees.tensors_in(result)) if each.requires_grad}
            if live:
                torch.autograd.backward(list(live.values()), list(map(torch.ones_like, live.values())))
        reached = {place: places[place] for place, leaf in zip(places, inputs, strict=True) if leaf.grad is not None}
        return reached, list(live)

    def _copies(self, leaves: Leaves) -> list[torch.Tensor]:
        return [tensor.to(self._device, copy=True) for _, tensor in leaves]
