"""Builds the callable that one arm runs."""

import random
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


def build_model(repo: Repo, request: dict[str, Any]) -> tuple[Any, list[dict[str, Any]]]:
    """The arms get equal weights as KernelBench's do: each is built from the same seed."""
    entry, initial, seed = Entry(**request["entry"]), request["init_inputs"], request["seed"]
    repo.sizes = request["shape"]
    seed_everything(seed)
    arguments = call_with_shape(repo.resolve(Entry(**initial)), repo.sizes) if initial else []
    seed_everything(seed)
    model = repo.resolve(entry)
    watcher = parameters.ReadWatcher()
    if isinstance(model, type):
        seed_everything(seed)
        with watcher:
            model = model(**arguments) if isinstance(arguments, dict) else model(*arguments)
        model = configured(model, entry)
    if not callable(model):
        raise TypeError(f"`{entry.name}` is a {type(model).__name__}, which cannot be called")
    return model, [
        {"name": name, "fingerprint": parameters.fingerprint(value), "read_early": watcher.was_read(value)}
        for name, value in parameters.floating_parameters(model)
    ]


def on_device(model: Any, device: str) -> Any:
    return model.to(device) if isinstance(model, torch.nn.Module) else model
