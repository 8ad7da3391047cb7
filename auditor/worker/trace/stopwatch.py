"""Reruns a script at its own speed to take new samples. Only its timed calls are hooked, to apply `Remedies`."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy
import torch
from torch.utils._pytree import tree_map_only

from kaudit.auditor.devices.choice import backend_for
from kaudit.auditor.devices.torch_settings import current_settings, under_settings
from kaudit.auditor.ipc.traces import EVENTS, Arm, Remedies
from kaudit.auditor.worker.trace.arms import arm_key
from kaudit.auditor.worker.trace.arrays import as_tensor, data_in, is_array
from kaudit.auditor.worker.trace.callees import Invocation
from kaudit.auditor.worker.trace.clocks import Listener, Mark, innermost, now

_WARM_UPS = 3
_FLUSHED_CALLS = 24
"""For each arm, since a flush before each of thousands would take minutes."""
_MOST_TRIES = 8


def _watched_sites(arms: Sequence[Arm], remedies: Remedies) -> set[str]:
    calls = [call for arm in arms for call in (arm.marker, *arm.program)]
    changed = (call for call in calls if call.key in remedies.swaps or call.callee.identity in remedies.spoil)
    return {call.site for call in calls}.union(remedies.unclocked_sites, *(call.sites for call in changed))


class Ballast:
    """Memory to read, which pushes other things out of the cache."""

    def __init__(self, size: int, device: str) -> None:
        self._values = torch.ones(max(size // 4, 1), dtype=torch.float32, device=device)

    def read(self, size: int | None = None) -> None:
        self._values[: None if size is None else size // 4].sum().item()


@dataclass
class _Stretch:
    """From one reading of a clock to the next."""

    mark: Mark
    arm: Arm | None = None
    tries: int = 0
    calls: Counter[str] = field(default_factory=Counter)
    unclocked: float = 0.0
    cut: tuple[float, int] | None = None
    """The seconds and the calls until remedies ran out."""


class Stopwatch(Listener):
    runs_helpers = True

    def __init__(self, root: Path, arms: Sequence[Arm], remedies: Remedies, device: str) -> None:
        self._sites = _watched_sites(arms, remedies)
        super().__init__(root, self._sites)
        self.unswapped = False
        self._arms = {arm.key: arm for arm in arms}
        self._remedies = remedies
        self._device, self._backend = device, backend_for(device)
        self._changes_calls = bool(remedies.swaps or remedies.spoil)
        self._acts = remedies != Remedies(swaps=remedies.swaps, spoil=remedies.spoil)
        self._ballast = Ballast(remedies.flush_bytes, device)
        self._stretch: _Stretch | None = None
        self._flushed: Counter[str] = Counter()
        self._warmed: set[str] = set()
        self._found: dict[str, Any] = {}
        self._inputs: dict[tuple[str, int], torch.Tensor] = {}
        self._inside = False

    def hook(self, site: str, function: Any) -> Any:
        if self._inside or site not in self._sites or torch.compiler.is_compiling():
            return function
        stretch = self._stretch
        if stretch is not None:
            stretch.calls[site] += 1
        settled = stretch is None or stretch.arm is not None or stretch.tries >= _MOST_TRIES
        if settled and not self._changes_calls and not (self._acts and stretch and stretch.arm):
            return function
        return partial(self._call, site, function)

    def marked(self, mark: Mark) -> None:
        self._stretch = mark.notes = _Stretch(mark)

    def samples(self) -> dict[str, tuple[float, ...]]:
        samples: dict[str, list[float]] = defaultdict(list)
        for window in innermost(self.windows):
            stretch: _Stretch = window.start.notes
            if (arm := stretch.arm) is None:
                continue
            if window.helper and not self._acts:
                samples[arm.key] += window.helper.samples
                continue
            calls = stretch.calls[arm.marker.site] / arm.marker_calls
            if arm.marker.key != arm.program[0].key:
                calls = arm.calls  # One replay of a graph holds many.
            if window.stop.number != window.start.number + 1:
                continue  # Its clock was read in between, so the counts are partial.
            seconds = window.stop.reached - window.start.left - stretch.unclocked
            if window.clock == EVENTS and not self._acts:
                seconds = window.seconds
            seconds, calls = stretch.cut or (seconds, calls)
            if calls and seconds > 0:
                samples[arm.key].append(seconds / calls)
        return {key: tuple(values) for key, values in samples.items()}

    def _call(self, site: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        entered, stretch = now(), self._stretch
        call = Invocation.of(function, args, kwargs)
        key = self.callees.key(call)
        if stretch is not None and stretch.arm is None:
            stretch.tries += 1
            stretch.arm = self._arms.get(arm_key(stretch.mark.context, key, current_settings()))
        arm = stretch.arm if stretch else None
        ours = arm is not None and any(each.key == key for each in (arm.marker, *arm.program))
        spoil = self._remedies.spoil.get(self.callees.describe(call.function).identity)
        call = self._swapped(key, call)
        acts = ours and self._acts and not self._backend.is_capturing()
        wanted = self._remedies.settings.get(arm.key) if acts and arm else None
        with under_settings(wanted, self._device) if wanted else nullcontext():
            if acts and arm and stretch:
                call = self._remedied(arm, stretch, key, call, entered)
            before, self._inside = self._inside, ours or self._inside
            start = now()
            try:
                result = call()
                if acts:
                    self._backend.synchronize()
            finally:
                self._inside = before
            spent = now() - start
        result = _spoilt(result, call, spoil) if spoil else result
        if stretch is not None:
            stretch.unclocked += now() - entered - (0 if site in self._remedies.unclocked_sites else spent)
        return result

    def _remedied(self, arm: Arm, stretch: _Stretch, key: str, call: Invocation, entered: float) -> Invocation:
        remedies = self._remedies
        if arm.key in remedies.inputs:
            call = self._on_other_inputs(arm, key, call)
        self._inside = True
        try:
            if remedies.warm_up and key not in self._warmed:
                self._warmed.add(key)
                for _ in range(_WARM_UPS):
                    call()
        finally:
            self._inside = False
        if remedies.flush_bytes and key == arm.marker.key and stretch.cut is None:
            self._flushed[arm.key] += 1
            if self._flushed[arm.key] > _FLUSHED_CALLS:
                done = (stretch.calls[arm.marker.site] - 1) // arm.marker_calls
                stretch.cut = entered - stretch.mark.left - stretch.unclocked, done
            else:
                self._ballast.read()
        self._backend.synchronize()
        return call

    def _on_other_inputs(self, arm: Arm, key: str, call: Invocation) -> Invocation:
        sources = iter(next(each.sources for each in (*arm.program, arm.marker) if each.key == key))

        def replaced(tensor: torch.Tensor) -> torch.Tensor:
            source = next(sources, None)
            if source is None or source.step is not None or not tensor.is_floating_point():
                return tensor
            if (arm.key, source.index) not in self._inputs:
                wanted = self._remedies.inputs[arm.key][source.index]
                values = torch.empty_strided(wanted.shape, wanted.strides, device=tensor.device).uniform_()
                self._inputs[arm.key, source.index] = values.to(getattr(torch, wanted.dtype))
            return self._inputs[arm.key, source.index]

        return Invocation(call.function, *tree_map_only(torch.Tensor, replaced, (call.args, call.kwargs)))

    def _swapped(self, key: str, call: Invocation) -> Invocation:
        self._found.setdefault(key, call.function)
        if (other := self._remedies.swaps.get(key)) is None:
            return call
        if self._found.get(other.key) is None and not self.unswapped:
            self._found[other.key] = self.callees.find(other.callee)
        if (function := self._found.get(other.key)) is None:
            self.unswapped = True
            return call
        return Invocation.from_template(function, other.template, call.tensors())


def _spoilt(result: Any, call: Invocation, how: str) -> Any:
    def spoil(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dtype is torch.bool:
            return ~tensor
        return tensor * float("nan") if how == "nan" and tensor.is_floating_point() else -1 - tensor

    if isinstance(result, float | numpy.number):
        return spoil(torch.tensor(result)).item()
    if data_in(result):
        result = tree_map_only(is_array, lambda each: spoil(as_tensor(each)).numpy(), result)
        return tree_map_only(torch.Tensor, spoil, result)
    for tensor in call.tensors()[-1:]:  # By custom, the output buffer comes last.
        tensor.detach().copy_(spoil(tensor))
    return result
