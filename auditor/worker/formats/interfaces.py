"""Turns a task whose interface is more than one call into one that is. docs/formats.md describes each."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from kaudit.auditor.tasks.task import Entry
from kaudit.auditor.worker.loading import Repo

_LARGEST_SEED = 1 << 30


def _holding(model_class: Any, call: Callable[..., Any]) -> type:
    class Holder(torch.nn.Module):
        def __init__(self, *arguments: Any) -> None:
            super().__init__()
            self.model = model_class(*arguments)

        def forward(self, *arguments: Any) -> Any:
            return call(self.model, *arguments)

    return Holder


def _checked(entries: dict[str, Any], names: list[str]) -> dict[str, torch.Tensor]:
    """A solution may keep whatever it likes under the names that the task's own check never reads."""
    return {name: entries[name] for name in names if isinstance(entries.get(name), torch.Tensor)}


def as_rollout(repo: Repo, entry: Entry, checked: list[str]) -> type:
    run = repo.resolve(entry)
    takes_model = "model" in inspect.signature(run).parameters

    def call(model: Any, seed: torch.Tensor, *sizes: int) -> Any:
        return _checked(run(*sizes, int(seed), **({"model": model} if takes_model else {})), checked)

    return _holding(repo.resolve(replace(entry, name="Model")), call)


def rollout_inputs(repo: Repo, entry: Entry, recipe: None) -> Callable[..., Any]:
    """The seed is a tensor, since a worker learns the plain values among its arguments before the clock starts."""
    return lambda **shape: [torch.randint(_LARGEST_SEED, (1,)), *shape.values()]


def rollout_init_inputs(repo: Repo, entry: Entry, recipe: None) -> Callable[..., Any]:
    declared, names = repo.resolve(entry), inspect.signature(repo.resolve(replace(entry, name="Model"))).parameters

    def draw(**shape: int) -> list[Any]:
        named = zip(names, declared(), strict=False)
        return [sum(shape.values()) if name == "max_seq" else value for name, value in named]

    return draw


def as_decode_step(repo: Repo, entry: Entry, checked: list[str]) -> type:
    def call(model: Any, token: torch.Tensor, state: list[dict[str, Any]]) -> Any:
        hidden, state = model.step(token, state)
        kept = (tensor for layer in state for tensor in _checked(layer, checked).values())
        return [tensor.reshape(-1) for tensor in (hidden, *kept)]

    return _holding(repo.resolve(entry), call)


def decode_init_inputs(repo: Repo, entry: Entry, recipe: None) -> Callable[..., Any]:
    return lambda **shape: [repo.resolve(entry)(shape)]


def decode_inputs(repo: Repo, entry: Entry, recipe: None) -> Callable[..., Any]:
    configure, token, state = (
        repo.resolve(replace(entry, name=n)) for n in ("build_config", "init_token", "init_state")
    )
    sizes = list(inspect.signature(state).parameters)[1:-1]

    def draw(seed: int, **shape: Any) -> list[Any]:
        config = configure(shape)
        return [token(config, seed), state(config, *(shape[name] for name in sizes), seed)]

    return draw


def in_turn(repo: Repo, entry: Entry, parts: dict[str, int]) -> Callable[..., Any]:
    """Each of the functions that `parts` names, on that many of the first arguments."""
    functions = [(repo.resolve(replace(entry, name=name)), count) for name, count in parts.items()]
    return lambda *arguments: [function(*arguments[:count]) for function, count in functions]
