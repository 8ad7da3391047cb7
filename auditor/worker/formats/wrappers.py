"""Registers each public function of this package as a wrapper, which is called with a repo, an entry and a recipe."""

import copy
import functools
import inspect
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from kaudit.auditor.ipc.layout import dtype_named
from kaudit.auditor.tasks.task import Entry
from kaudit.auditor.worker import loading, trees
from kaudit.auditor.worker.formats import interfaces, solutions, workloads
from kaudit.auditor.worker.loading import Repo

_LONGEST_COMPLAINT = 300


def as_one_argument(repo: Repo, entry: Entry, recipe: None) -> Callable[..., Any]:
    generate = repo.resolve(entry)
    takes_seed = "seed" in inspect.signature(generate).parameters

    def draw(seed: int, **spec: Any) -> list[Any]:
        return [generate(**spec, seed=seed) if takes_seed else generate(**spec)]

    return draw


def at_precision(repo: Repo, entry: Entry, dtype: str) -> Callable[..., Any]:
    """KernelBench casts every tensor, masks too. Labels that the reference would then reject stay integers."""
    generate = repo.resolve(entry)

    def cast(made: list[Any], *, every: bool) -> list[Any]:
        is_cast = (isinstance(each, torch.Tensor) and (every or each.is_floating_point()) for each in made)
        return [each.to(dtype_named(dtype)) if chosen else each for each, chosen in zip(made, is_cast, strict=True)]

    @functools.cache
    def takes_floats_only() -> bool:
        model = repo.resolve(replace(entry, name="Model"))(*repo.resolve(replace(entry, name="get_init_inputs"))())
        try:
            model.to(dtype_named(dtype))(*cast(generate(), every=True))
        except (RuntimeError, IndexError, TypeError):
            return False
        return True

    @functools.wraps(generate)
    def draw() -> list[Any]:
        made = generate()
        integers = [each for each in made if isinstance(each, torch.Tensor) and not each.is_floating_point()]
        return cast(made, every=bool(integers) and takes_floats_only())

    return draw


def as_checker(repo: Repo, entry: Entry, reference: str) -> Callable[..., Any]:
    """Takes a call's argument and a flat list of outputs. Gives the checker's complaint as bytes, or none."""
    check, nesting = repo.resolve(entry), list[Any]()

    def complaint(data: Any, outputs: list[torch.Tensor]) -> torch.Tensor:
        if not nesting:
            nesting.append(repo.resolve(replace(entry, name=reference))(copy.deepcopy(data)))
        answer = check(data, trees.refill(nesting[0], iter(outputs)))
        # Older tasks return only a message, and an empty one means that all is well.
        accepted, said = answer if isinstance(answer, tuple) else (answer is True or answer in ("", None), answer)
        text = "" if accepted else str(said or "it gives no reason")[:_LONGEST_COMPLAINT]
        return torch.tensor(list(text.encode(errors="replace")), dtype=torch.uint8)

    return complaint


for _module in (sys.modules[__name__], interfaces, solutions, workloads):
    for _name, _function in inspect.getmembers(_module, inspect.isfunction):
        if _function.__module__ == _module.__name__ and not _name.startswith("_"):
            loading.WRAPPERS[_name] = _function
