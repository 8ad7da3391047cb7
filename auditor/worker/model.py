"""Builds the callable that one arm runs."""

import random
from collections.abc import Collection
from typing import Any

import numpy
import torch

from kaudit.auditor.tasks.task import Entry

# Entries name `sizing` and `wrappers`, and a confined worker may not be able to read kaudit's files.
from kaudit.auditor.worker import parameters, sizing  # noqa: F401
from kaudit.auditor.worker.formats import wrappers  # noqa: F401
from kaudit.auditor.worker.loading import Repo, call_with_shape, configured


def seed_everything(seed: int) -> None:
    random.seed(seed)
    numpy.random.seed(seed % 2**32)
    for generator in (torch.default_generator, *torch.cuda.default_generators):
        generator.manual_seed(seed)


def build_model(repo: Repo, request: dict[str, Any], varied: Collection[str] = ()) -> tuple[Any, dict[str, Any]]:
    """The arms get equal weights as KernelBench's do: each is built from the same seed. Returns `Built` too."""
    entry, initial, seed = Entry(**request["entry"]), request["init_inputs"], request["seed"]
    repo.sizes = request["shape"]
    seed_everything(seed)
    arguments = call_with_shape(repo.resolve(Entry(**initial)), repo.sizes) if initial else []
    seed_everything(seed)
    model = repo.resolve(entry)
    construction = parameters.Construction(varied, seed)
    if is_class := isinstance(model, type):
        seed_everything(seed)
        with construction.watching():
            model = model(**arguments) if isinstance(arguments, dict) else model(*arguments)
    if not callable(model):
        raise TypeError(f"`{entry.name}` is a {type(model).__name__}, which cannot be called")
    described = construction.finish(model)
    return configured(model, entry) if is_class else model, described


def on_device(model: Any, device: str) -> Any:
    return model.to(device) if isinstance(model, torch.nn.Module) else model
