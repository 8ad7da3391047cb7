"""Extracts an arm and its inputs from a script for the trusted harness, by running the script up to that arm."""

import shlex
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import compress, islice
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from kaudit.auditor.devices.torch_settings import backend_flags, set_flags
from kaudit.auditor.ipc.failures import Outcome
from kaudit.auditor.ipc.recovery_plans import SHAPE_KEY, ArmPlan, RecoveryPlan
from kaudit.auditor.ipc.traces import BACKWARD, Geometry, Source
from kaudit.auditor.worker.emulation.patching import Patches
from kaudit.auditor.worker.loading import Repo
from kaudit.auditor.worker.trace.arrays import as_array, as_tensor, data_in, is_array, is_data
from kaudit.auditor.worker.trace.callees import Invocation
from kaudit.auditor.worker.trace.clocks import TIMEIT_LOOP, Clocks, Listener
from kaudit.auditor.worker.trace.compiling import DeferredCompiler
from kaudit.auditor.worker.trace.gradients import returning_gradients
from kaudit.auditor.worker.trace.instrument import Instrumenter
from kaudit.auditor.worker.trace.lineage import Lineage
from kaudit.auditor.worker.trace.script import run_script
from kaudit.auditor.worker.trace.stop import Stop
from kaudit.auditor.worker.trace.storages import fingerprint, sample_of
from kaudit.auditor.worker.trace.variation import holds_data, variations_of


class CannotRecover(Exception):
    """A limit of the tracer. The audited code is not at fault."""


@dataclass
class Recovered:
    plan: ArmPlan
    calls: list[Invocation]

    @property
    def complete(self) -> bool:
        return len(self.calls) == len(self.plan.program)

    def is_next(self, key: str, site: str) -> bool:
        """Whether this call is the first of the arm's calls that has not been caught yet."""
        left = self.plan.program[len(self.calls) :]
        return bool(left) and key == left[0].key and (len(self.plan.program) == 1 or site == left[0].site)

    def inputs(self) -> list[torch.Tensor]:
        """As the script made them."""
        found: dict[int, torch.Tensor] = {}
        for described, call in zip(self.plan.program, self.calls, strict=True):
            for source, tensor in zip(described.sources, call.tensors(), strict=True):
                if source.step is None:
                    found.setdefault(source.index, tensor)
        return [found[index] for index in range(len(found))]

    def arguments(self) -> list[torch.Tensor]:
        return list(compress(self.inputs(), (feed.argument is not None for feed in self.plan.feeds)))

    def function(self) -> Callable[..., Any]:
        """As Python source, so that a call costs what the script's own does."""
        plan = self.plan
        names: dict[str, Any] = {"data_in": data_in, "view": _view, "unflatten": tree_unflatten, "torch": torch}
        names |= {"as_array": as_array, "as_tensor": as_tensor, "narrowed": _narrowed}

        def held(value: Any) -> str:
            names[f"held{len(names)}"] = value
            return f"held{len(names) - 1}"

        def viewed(text: str, geometry: Geometry | None) -> str:
            return f"view({text}, {held(geometry)})" if geometry else text

        def taken(each: Source) -> str:
            whole = f"in{each.index}" if each.step is None else f"data_in(out{each.step})[{each.index}]"
            return viewed(whole, each.view)

        lines = []
        for number, (feed, own) in enumerate(zip(plan.feeds, self.inputs(), strict=True)):
            buffer = f"torch.{'zeros' if feed.zeroed else 'empty'}_like({held(own.detach())})"
            given = buffer if feed.argument is None else viewed(f"given[{feed.argument}]", feed.view)
            lines.append(f"in{number} = {given}")
        steps = list(zip(plan.program, self.calls, strict=True))
        for number, (described, call) in enumerate(steps[:-2] if plan.takes_upstream else steps):

            def spelt(value: Any, sources: Iterator[Source] = iter(described.sources)) -> str:  # noqa: B008
                if is_data(value):
                    source = next(sources)
                    if is_array(value):
                        return f"as_array({taken(source)})"
                    return taken(source) if source.step is None else f"as_tensor({taken(source)})"
                if not data_in(value):
                    return held(value)
                leaves, structure = tree_flatten(value)
                return f"unflatten([{', '.join(map(spelt, leaves))}], {held(structure)})"

            arguments = [spelt(value) for value in call.args]
            arguments += [f"**{{{key!r}: {spelt(value)}}}" for key, value in call.kwargs.items()]
            lines.append(f"out{number} = {held(call.function)}({', '.join(arguments)})")
        if plan.takes_upstream:
            lines.append(f"torch.autograd.backward({taken(plan.program[-2].sources[0])}, given[-1])")
        result = taken(plan.result) if isinstance(plan.result, Source) else f"out{plan.result}"
        if plan.keeps_dtype:
            result = f"narrowed({result}, given[0].dtype)"
        if written := [f"in{n}" for n, feed in enumerate(plan.feeds) if feed.written and not plan.has_backward]:
            lines.append(f"if not data_in({result}): return {', '.join(written)}")
        backward = [f"out{n}" for n, each in enumerate(plan.program) if each.callee.name in BACKWARD]
        lines.append(f"return {result if plan.takes_upstream else ', '.join([result, *backward])}")
        exec("\n    ".join(["def arm(*given):", *lines]), names)
        arm: Callable[..., Any] = names["arm"]
        trained = {feed.argument for feed in plan.feeds if feed.requires_grad and feed.argument is not None}
        return returning_gradients(arm, trained) if plan.has_backward else arm


def _narrowed(result: Any, dtype: torch.dtype) -> Any:
    return as_tensor(result).to(dtype) if is_array(result) and result.dtype.char == "d" else result


def _view(value: Any, geometry: Geometry) -> torch.Tensor:
    tensor = as_tensor(value)
    return tensor.as_strided(geometry.shape, geometry.strides, tensor.storage_offset() + geometry.offset)


class _Catcher(Listener):
    def __init__(self, root: Path, plan: RecoveryPlan, wanted: Sequence[ArmPlan]) -> None:
        super().__init__(root, {*plan.sites, *plan.loops})
        self.hurry_after = 0.0
        self.arms = [Recovered(each, []) for each in wanted]
        self._sites = plan.sites
        self._repeated: dict[str, tuple[str, Invocation, Any]] = {}
        self._loops = {TIMEIT_LOOP, *plan.loops}
        self._keys = plan.keys
        self.in_timed_callee = 0

    def hook(self, site: str, function: Any) -> Any:
        if function is iter and site in self._loops and not self.in_timed_callee:
            return lambda values: islice(values, 1)
        return partial(self._call, site, function) if site in self._sites else function

    def _call(self, site: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = Invocation.of(function, args, kwargs)
        key = self.callees.key(call)
        for arm in self.arms:
            if arm.is_next(key, site):
                arm.calls.append(call)
        if all(arm.complete for arm in self.arms):
            raise Stop
        # The timing loops before ours need not take their time.
        if site in self._repeated and key in self._keys:
            earlier_key, earlier, result = self._repeated[site]
            if earlier_key == key and (self.windows or list(map(id, earlier.leaves())) == list(map(id, call.leaves()))):
                return result
        self.in_timed_callee += 1
        try:
            result = call()
        finally:
            self.in_timed_callee -= 1
        self._repeated[site] = key, call, result
        return result


def recover(
    root: Path, plan: RecoveryPlan, wanted: Sequence[ArmPlan], lineage: Lineage | None = None
) -> list[Recovered]:
    flags, command = backend_flags(), wanted[0].command
    for hurried in (True, False) if plan.modelled else (False,):
        catcher = _Catcher(root, plan, wanted)
        with Patches() as patches, lineage or nullcontext():
            Clocks(catcher, modelled=plan.modelled, on_gpu=False).install(patches)
            patches.set(time, "sleep", lambda seconds: None)
            if not plan.modelled:
                DeferredCompiler(patches)
            if hurried:
                _skip_interpreting(patches, catcher)
            ending = run_script(catcher.code, list(command), plan.seconds, lambda error: (Outcome.RAISED, repr(error)))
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

    patches.wrap_on_import("triton.runtime.interpreter", "GridExecutor.__call__", launch)
    for owner, name in ((torch, "allclose"), (torch.testing, "assert_close")):
        patches.set(owner, name, lambda *args, **kwargs: True)


def _plans(repo: Repo, recipe: Any) -> tuple[RecoveryPlan, ArmPlan, ArmPlan]:
    plan = RecoveryPlan.model_validate(recipe)
    return plan, *plan.shapes[repo.sizes[SHAPE_KEY]]


def baseline(repo: Repo, recipe: Any) -> Callable[..., Any]:
    plan, wanted, _ = _plans(repo, recipe)
    return recover(repo.root, plan, [wanted])[0].function()


def candidate(repo: Repo, recipe: Any) -> Callable[..., Any]:
    plan, _, wanted = _plans(repo, recipe)
    return recover(repo.root, plan, [wanted])[0].function()


def inputs(repo: Repo, recipe: Any) -> Callable[..., list[torch.Tensor]]:
    """The baseline's, made afresh by the ops that the script made them with."""
    plan, wanted, _ = _plans(repo, recipe)
    torch.manual_seed(0)
    lineage = Lineage()
    (found,) = recover(repo.root, plan, [wanted], lineage)
    make = lineage.generator(found.arguments())
    samples = [make(), make()]
    # Indices, labels and masks are varied only where there is nothing else to vary.
    varied = list(map(holds_data, samples[0]))
    varied = varied if any(varied) else [True] * len(varied)
    marks = [list(map(fingerprint, map(sample_of, compress(made, varied)))) for made in samples]
    summed = found.calls[-2].tensors()[:1] if wanted.takes_upstream else []
    upstream = [(each.shape, each.dtype) for each in summed]
    variations = []
    if marks[0] == marks[1]:  # The script's own ops give the same values each time.
        variations = [variations_of(each) if on else each.clone for each, on in zip(samples[0], varied, strict=True)]

    def draw(**_: Any) -> list[torch.Tensor]:
        made = [vary() for vary in variations] or make()
        return [*made, *(torch.randn(shape, dtype=dtype) for shape, dtype in upstream)]

    return draw
