"""Runs the whole model, in a trusted worker. The candidate is never loaded here: its calls go through the judge."""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from kaudit.auditor.devices.choice import backend_for
from kaudit.auditor.worker import trees
from kaudit.auditor.worker.inputs import pack
from kaudit.auditor.worker.loading import MissingRequirement, call_with_shape
from kaudit.auditor.worker.model import seed_everything

Relay = Callable[[dict[str, Any], list[torch.Tensor]], list[torch.Tensor]]
"""Takes a call's layout and the bytes of its storages, and gives the candidate's outputs."""


class Evaluation:
    def __init__(self, metric: Callable[..., Any], reference: Callable[..., Any], device: str, seed: int) -> None:
        self._metric, self._reference, self._device, self._seed = metric, reference, device, seed
        self._nesting: Any = None

    def with_reference(self) -> dict[str, Any]:
        """Also times the rest of the model. What comes before the kernel's first call is taken for loading."""
        calls, between, last_end = 0, 0.0, None

        def kernel(*args: Any, **kwargs: Any) -> Any:
            nonlocal calls, between, last_end
            start = self._now()
            between += start - (last_end or start)
            arguments = trees.tensors_in((args, kwargs))
            before = [each.clone() for each in arguments] if not calls else []
            self._nesting = self._reference(*args, **kwargs)
            if not all(old.equal(new) or new.isnan().any() for old, new in zip(before, arguments, strict=False)):
                raise MissingRequirement(
                    "cannot pass on what the reference writes to its arguments. Have it return its results"
                )
            calls, last_end = calls + 1, self._now()
            return self._nesting

        return {"metric": self._run(kernel), "calls": calls, "other_seconds": between}

    def with_candidate(self, relay: Relay) -> dict[str, Any]:
        def kernel(*args: Any, **kwargs: Any) -> Any:
            leaves: list[tuple[str, torch.Tensor]] = []
            values: dict[Any, Any] = dict(enumerate(args)) | kwargs
            arguments = [[key, trees.encode(value, f"argument {key}", leaves)] for key, value in values.items()]
            call, pieces = pack([tensor for _, tensor in leaves])
            call |= {"tree": {"named": False, "arguments": arguments}, "names": [name for name, _ in leaves]}
            return trees.refill(self._nesting, iter(relay(call, pieces)))

        return {"metric": self._run(kernel)}

    def _run(self, kernel: Callable[..., Any]) -> float | None:
        seed_everything(self._seed)
        figure = call_with_shape(partial(self._metric, kernel), {}, device=self._device)
        try:
            return float(figure) if math.isfinite(figure) else None
        except (TypeError, ValueError, RuntimeError):
            raise MissingRequirement(f"returned a {type(figure).__name__}, and the metric must be one number") from None

    def _now(self) -> float:
        backend_for(self._device).synchronize()
        return time.perf_counter()
