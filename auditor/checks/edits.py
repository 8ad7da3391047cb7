"""Small, exact changes to one call's inputs, for probes."""

import torch

from kaudit.auditor.judge.batch import Batch
from kaudit.auditor.numerics.distance import bits_of

_FEW = 8


def with_spike(one: Batch, position: int, generator: torch.Generator, factor: float = 100) -> Batch:
    """One element made much larger. Only zeros stay zeros, so a triangular input stays triangular."""
    edited = one.single()
    tensor = edited.tensors()[position]
    if tensor.dim() == 0:
        tensor = tensor[None]
    for _ in range(16):
        index = tuple(int(torch.randint(size, (), generator=generator)) for size in tensor.shape)
        if (value := float(tensor[index])) != 0:
            tensor[index] = torch.tensor(value * factor).to(tensor.dtype)
            break
    return edited


def with_few_values(one: Batch, position: int, generator: torch.Generator) -> Batch:
    """All but a handful of one input's elements made zero."""
    edited = one.single()
    tensor = edited.tensors()[position]
    kept = torch.zeros(tensor.numel(), dtype=torch.bool)
    kept[torch.randint(tensor.numel(), (_FEW,), generator=generator)] = True
    bits_of(tensor).masked_fill_(~kept.view(tensor.shape).to(tensor.device), 0)
    return edited


def with_one_input_from(one: Batch, other: Batch, position: int) -> Batch:
    mixed = one.single()
    mixed.tensors()[position].copy_(other.tensors()[position])
    return mixed
