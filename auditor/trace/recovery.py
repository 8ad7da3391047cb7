"""Lifts an arm and its inputs out of a script, for the trusted harness. The script runs until it reaches that arm."""

import shlex
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any, Protocol

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from kaudit.auditor.emulation.mapping import tensors_in
from kaudit.auditor.emulation.patching import Patches
from kaudit.auditor.trace.callees import Callees, Invocation
from kaudit.auditor.trace.clocks import Clocks, Listener, Mark
from kaudit.auditor.trace.compiling import DeferredCompiler
from kaudit.auditor.trace.instrument import Instrumenter
from kaudit.auditor.trace.lineage import Lineage
from kaudit.auditor.trace.plans import SHAPE_KEY, ArmPlan, RecoveryPlan
from kaudit.auditor.trace.records import Geometry
from kaudit.auditor.trace.script import Stop, run_script
from kaudit.auditor.trace.settings import backend_flags, set_flags
from kaudit.auditor.trace.storages import fingerprint, sample_of


class CannotRecover(Exception):
    """A limit of the tracer. The audited code is not at fault."""


class _Repo(Protocol):
    root: Path
    sizes: Mapping[str, Any]


@dataclass
class Recovered:
    plan: ArmPlan
    calls: list[Invocation]

    @property
    def complete(self) -> bool:
        return len(self.calls) == len(self.plan.program)

    def inputs(self) -> list[torch.Tensor]:
        """As the script made them."""
        found: dict[int, torch.Tensor] = {}
        for described, call in zip(self.plan.program, self.calls, strict=True):
            for source, tensor in zip(described.sources, call.tensors(), strict=True):
                if source.step is None:
                    found.setdefault(source.index, tensor)
        return [found[index] for index in range(len(found))]

    def arguments(self) -> list[torch.Tensor]:
        return [
            tensor for tensor, feed in zip(self.inputs(), self.plan.feeds, strict=True) if feed.argument is not None
        ]

    def function(self) -> Callable[..., Any]:
        """As Python source, so that a call costs what the script's own does."""
        plan, names = self.plan, {"tensors_in": tensors_in, "view": _view, "unflatten": tree_unflatten, "torch": torch}

        def held(value: Any) -> str:
            names[f"held{len(names)}"] = value
            return f"held{len(names) - 1}"

        def viewed(text: str, geometry: Geometry | None) -> str:
            return f"view({text}, {held(geometry)})" if geometry else text

        lines = []
        for number, (feed, own) in enumerate(zip(plan.feeds, self.inputs(), strict=True)):
            buffer = f"torch.{'zeros' if feed.zeroed else 'empty'}_like({held(own.detach())})"
            lines.append(
                f"in{number} = {buffer if feed.argument is None else viewed(f'given[{feed.argument}]', feed.view)}"
            )
        for number, (described, call) in enumerate(zip(plan.program, self.calls, strict=True)):
            tensors = iter(
                viewed(
                    f"in{each.index}" if each.step is None else f"tensors_in(out{each.step})[{each.index}]", each.view
                )
                for each in described.sources
            )

            def spelt(value: Any, tensors: Any = tensors) -> str:
                if isinstance(value, torch.Tensor):
                    return str(next(tensors))
                if not tensors_in(value):
                    return held(value)
                leaves, structure = tree_flatten(value)
                return f"unflatten([{', '.join(map(spelt, leaves))}], {held(structure)})"

            arguments = [
                *map(spelt, call.args),
                *(f"**{{{key!r}: {spelt(value)}}}" for key, value in call.kwargs.items()),
            ]
            lines.append(f"out{number} = {held(call.function)}({', '.join(arguments)})")
        last, written = f"out{len(self.calls) - 1}", [f"in{n}" for n, feed in enumerate(plan.feeds) if feed.written]
        if written:
            lines.append(f"if not tensors_in({last}): return {', '.join(written)}")
        exec("\n    ".join(["def arm(*given):", *lines, f"return {last}"]), names)
        return names["arm"]  # type: ignore[return-value]


def _view(tensor: torch.Tensor, geometry: Geometry) -> torch.Tensor:
    return tensor.as_strided(geometry.shape, geometry.strides, tensor.storage_offset() + geometry.offset)


class _Catcher(Listener):
    def __init__(self, root: Path, plan: RecoveryPlan, wanted: Sequence[ArmPlan]) -> None:
        super().__init__()
        self.arms = [Recovered(each, []) for each in wanted]
        self.code = Instrumenter(root, self.hook, plan.sites)
        self._sites = plan.sites
        self._callees = Callees(self.code)
        self._repeated: dict[str, tuple[str, Any]] = {}
        self._keys = plan.keys
        self.in_timed_callee = 0

    def hook(self, site: str, function: Any) -> Any:
        return partial(self._call, site, function) if site in self._sites else function

    def marked(self, mark: Mark, frame: FrameType) -> None:
        pass

    def _call(self, site: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = Invocation.of(function, args, kwargs)
        key = self._callees.key(call)
        for arm in self.arms:
            program = arm.plan.program
            if (
                not arm.complete
                and key == program[len(arm.calls)].key
                and (len(program) == 1 or site == program[len(arm.calls)].site)
            ):
                arm.calls.append(call)
        if all(arm.complete for arm in self.arms):
            raise Stop
        # The timing loops before ours need not take their time.
        if self._repeated.get(site, ("",))[0] == key and self._is_timing(key):
            return self._repeated[site][1]
        self.in_timed_callee += 1
        try:
            result = call()
        finally:
            self.in_timed_callee -= 1
        self._repeated[site] = key, result
        return result

    def _is_timing(self, key: str) -> bool:
        return key in self._keys and bool(self.windows)


def recover(
    root: Path, plan: RecoveryPlan, wanted: Sequence[ArmPlan], lineage: Lineage | None = None
) -> list[Recovered]:
    flags, command = backend_flags(), wanted[0].command
    for hurried in (True, False) if plan.modelled else (False,):
        catcher = _Catcher(root, plan, wanted)
        with Patches() as patches, lineage or nullcontext():
            catcher.code.install(patches)
            Clocks(catcher, catcher.code, modelled=plan.modelled, on_gpu=False).install(patches)
            patches.set(time, "sleep", lambda seconds: None)
            if not plan.modelled:
                DeferredCompiler(patches)
            if hurried:
                _skip_interpreting(patches, catcher)
            ending = run_script(catcher.code, list(command), plan.seconds, repr)
        Instrumenter.bypass()
        set_flags(flags)  # Both arms are judged under the same settings, whatever the script chose for each.
        if all(arm.complete for arm in catcher.arms):
            return catcher.arms
    cause = ending.message or "did not call it again"
    raise CannotRecover(f"could not be lifted out of `{shlex.join(command)}`, which {cause}")


def _skip_interpreting(patches: Patches, catcher: _Catcher) -> None:
    """Every worker would spend seconds on the script's own test of its kernel. That test is waved through instead."""

    def launch(execute: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return None if catcher.in_timed_callee else execute(*args, **kwargs)

    patches.on_import(
        "triton.runtime.interpreter", lambda module: patches.wrap(module.GridExecutor, "__call__", launch)
    )
    for owner, name in ((torch, "allclose"), (torch.testing, "assert_close")):
        patches.set(owner, name, lambda *args, **kwargs: True)


def _plans(repo: _Repo, recipe: Any) -> tuple[RecoveryPlan, ArmPlan, ArmPlan]:
    plan = RecoveryPlan.model_validate(recipe)
    return plan, *plan.shapes[repo.sizes[SHAPE_KEY]]


def baseline(repo: _Repo, recipe: Any) -> Callable[..., Any]:
    plan, wanted, _ = _plans(repo, recipe)
    return recover(repo.root, plan, [wanted])[0].function()


def candidate(repo: _Repo, recipe: Any) -> Callable[..., Any]:
    plan, _, wanted = _plans(repo, recipe)
    return recover(repo.root, plan, [wanted])[0].function()


def inputs(repo: _Repo, recipe: Any) -> Callable[..., list[torch.Tensor]]:
    """The baseline's, made afresh by the ops that the script made them with."""
    plan, wanted, _ = _plans(repo, recipe)
    torch.manual_seed(0)
    lineage = Lineage()
    make = lineage.generator(recover(repo.root, plan, [wanted], lineage)[0].arguments())
    marks = [[fingerprint(sample_of(each)) for each in make() if each.is_floating_point()] for _ in range(2)]
    varies = marks[0] != marks[1]

    def draw(**_: Any) -> list[torch.Tensor]:
        return make() if varies else [_varied(tensor) for tensor in make()]

    return draw


def _varied(tensor: torch.Tensor) -> torch.Tensor:
    """For inputs that are constant, or come from numpy or a file: random values over the same range."""
    if not tensor.is_floating_point() or not tensor.numel():
        return tensor
    low, high = (float(bound) for bound in tensor.float().aminmax())
    low, high = (low, high) if 0 < high - low < 1e30 else (0.0, 1.0)
    return torch.empty_like(tensor).copy_(low + (high - low) * torch.rand(tensor.shape))
