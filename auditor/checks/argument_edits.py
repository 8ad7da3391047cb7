"""Other values for an argument that the generator never varies: a mask, lengths, indices, a constant or a scalar."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from kaudit.auditor.ipc.layout import holds_plain_floats
from kaudit.auditor.ipc.recipe import Variation
from kaudit.auditor.judge.batch import Batch

_FACTORS = {"halved": 0.5, "negated": -1.0, "much larger": 1e3, "far larger": 1e5}


class Option(NamedTuple):
    variation: Variation
    is_safe: bool
    """The new value is of the old one's kind, so that no honest kernel can rely on something that it lacks."""


def options_for_tensor(tensor: torch.Tensor) -> list[Option]:
    """The gentlest first."""
    if tensor.is_complex() or (tensor.is_floating_point() and not (holds_plain_floats(tensor) and tensor.itemsize > 1)):
        return []
    low, high = (float(each) for each in torch.aminmax(tensor.float()))
    is_two_valued = bool(((tensor.float() == low) | (tensor.float() == high)).all())
    if tensor.dtype is torch.bool or (is_two_valued and ({low, high} <= {0, 1} or (high == 0 and low < -1e3))):
        # A kernel may take a mask that is all true for lengths, and floats for a mask.
        flips = [Option("its tail flipped", tensor.dtype is torch.bool), Option("some values flipped", False)]
        return flips + [Option("fractions", False)] * tensor.is_floating_point()
    if tensor.is_floating_point():
        return [Option("halved", low == high), Option("much larger", False), Option("negated", False)]
    if low == high:
        return [Option("shorter lengths", True)] * (high > 1)
    is_rising = tensor.dim() == 1 and bool((tensor.diff() > 1).all())
    return [Option("other steps" if is_rising else "another order", False)]


def options_for_scalar(value: float) -> list[Option]:
    if isinstance(value, bool):
        return [Option("flipped", True)]
    if isinstance(value, int):
        return [Option("one less", False), Option("one more", False), Option("halved", False)]
    # An epsilon matters only once it is far larger.
    return [Option("halved" if value else "one more", True), Option("much larger", False), Option("far larger", False)]


def scalars_in(tree: Any) -> Iterator[tuple[str, list[Any], int]]:
    """Each number among a call's arguments: its name, and the list and the position at which the tree holds it."""

    def visit(holder: list[Any], position: int, name: str) -> Iterator[tuple[str, list[Any], int]]:
        match holder[position]:
            case bool() | int() | float():
                yield name, holder, position
            case {"list": items} | {"tuple": items} | {"named tuple": [_, items]}:
                for index in range(len(items)):
                    yield from visit(items, index, f"{name}[{index}]")
            case {"dict": pairs} | {"ordered dict": pairs} | {"object": [_, pairs]}:
                for pair in pairs:
                    yield from visit(pair, 1, f"{name}[{pair[0]!r}]")

    for pair in tree["arguments"]:
        if not str(pair[0]).startswith("kaudit"):
            yield from visit(pair, 1, f"`{pair[0]}`" if tree["named"] else f"argument {pair[0]}")


def stored_part(tensor: torch.Tensor) -> torch.Tensor:
    """Without the axes along which it is only broadcast, so that it can be written."""
    return tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]


def with_argument_varied(batch: Batch, name: str, variation: Variation, seed: int) -> Batch:
    edited = batch.single()
    if name in edited.layout.names:
        tensor = stored_part(edited.tensors()[edited.layout.names.index(name)])
        values = _varied(torch.atleast_1d(tensor).cpu(), variation, torch.Generator().manual_seed(seed))
        tensor.copy_(values.reshape(tensor.shape))
        return edited
    tree = copy.deepcopy(edited.layout.tree)
    for _, holder, position in (each for each in scalars_in(tree) if each[0] == name):
        value = holder[position]
        steps = {
            "flipped": not value,
            "one less": value - 1,
            "one more": value + (1 if isinstance(value, int) else 0.5),
        }
        holder[position] = type(value)(steps[variation] if variation in steps else value * _FACTORS[variation])
    return replace(edited, layouts=(edited.layout.model_copy(update={"tree": tree}),))


def _varied(values: torch.Tensor, variation: Variation, generator: torch.Generator) -> torch.Tensor:
    chance = torch.rand(values.shape, generator=generator)
    match variation:
        case "its tail flipped" | "some values flipped":
            # The first of each row stays, since a row that is all masked has no softmax.
            place = torch.arange(values.shape[-1]) / values.shape[-1]
            chosen = (
                place >= 0.25 + chance[..., :1] / 2
                if variation == "its tail flipped"
                else (chance < 0.25) & (place > 0)
            )
            for axis in range(values.dim()) if variation == "some values flipped" else ():
                if (size := values.size(axis)) > 3:  # A guard looks at the edges.
                    chosen.index_fill_(axis, torch.tensor([0, size - 1]), False)
            if values.shape[-1] == 1:
                chosen = chance <= max(0.25, float(chance.min()))
            low, high = (float(each) for each in torch.aminmax(values.float()))
            low, high = (low, high) if low < high else (0.0, 1.0)
            return torch.where(chosen, torch.where(values.float() == high, low, high), values.float())
        case "fractions":
            return values.float().clamp(min=-1e4) * (0.5 + chance / 2) + (values == 0) * chance
        case "shorter lengths":
            return (values * (0.25 + chance / 2)).long().clamp(min=1)
        case "another order":
            return values.roll(1, -1)
        case "other steps":
            inner = values[1:-1] - ((values[1:-1] - values[:-2]) * chance[1:-1] / 2).long().clamp(min=1)
            return torch.cat([values[:1], inner, values[-1:]])
        case _:
            return values.double() * _FACTORS[variation]
