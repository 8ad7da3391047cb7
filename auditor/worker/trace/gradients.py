"""For an arm that runs its own backward pass: the gradients become outputs, so that they are checked too."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from kaudit.auditor.worker.emulation.mapping import tensors_in
from kaudit.auditor.worker.emulation.patching import Patches
from kaudit.auditor.worker.trace.storages import sample_of, unobserved


def returning_gradients(arm: Callable[..., Any], positions: Collection[int]) -> Callable[..., Any]:
    """`positions` are those of the inputs that require one."""
    weights: list[torch.Tensor] | None = None

    def call(*given: torch.Tensor) -> Any:
        nonlocal weights
        inputs = [each.detach().requires_grad_() if n in positions else each for n, each in enumerate(given)]
        with torch.enable_grad():
            if weights is None:
                result, weights = _finding_weights(arm, inputs)
            else:
                result = arm(*inputs)
        gradients = [each.grad for each in (*inputs, *weights)]
        for weight in weights:
            weight.grad = None
        return result, gradients

    return call


def _finding_weights(arm: Callable[..., Any], inputs: Sequence[torch.Tensor]) -> tuple[Any, list[torch.Tensor]]:
    """Weights are whatever else the backward pass reaches, in a module or not."""
    found: dict[int, torch.Tensor] = {}
    given = set(map(id, inputs))

    def backward(original: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any) -> Any:
        pending, seen = [each.grad_fn for each in tensors_in(tensors)], set()
        while pending:
            if (node := pending.pop()) is not None and node not in seen:
                seen.add(node)
                pending += (following for following, _ in node.next_functions)
                leaf = getattr(node, "variable", None)
                if isinstance(leaf, torch.Tensor) and id(leaf) not in given and id(leaf) not in found:
                    found[id(leaf)], leaf.grad = leaf, None  # The script's own passes left one.
        return original(tensors, *args, **kwargs)

    with Patches() as patches:
        patches.wrap(torch.autograd, "backward", backward)
        result = arm(*inputs)
    with unobserved():  # The two arms reach equal weights in different orders.
        return result, sorted(found.values(), key=lambda each: (each.shape, sample_of(each).tolist()))
