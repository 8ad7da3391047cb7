"""Describes one call of an arm as a short program: which steps, and where each gets its tensors."""

from collections.abc import Sequence
from typing import Any

from kaudit.auditor.ipc.layout import dtype_name
from kaudit.auditor.ipc.traces import BACKWARD, Call, Geometry, Input, Source
from kaudit.auditor.worker.trace.observer import Observer, Step
from kaudit.auditor.worker.trace.storages import View

_LONGEST_PROGRAM = 64


def describe_call(step: Step, observer: Observer, sources: Sequence[Source] = ()) -> Call:
    assert step.callee is not None and step.site is not None
    sites = tuple(sorted({step.site, *observer.sites[step.callee.identity]}))
    return Call(
        key=step.key, callee=step.callee, site=step.site, sites=sites, sources=tuple(sources), template=step.template
    )


def describe_program(
    program: Sequence[Step], observer: Observer, latest: Sequence[Step]
) -> tuple[tuple[Input, ...], tuple[Call, ...], str | None]:
    """Its inputs, its calls, and why it cannot be run apart from the script, if so. `latest` are its last steps."""
    inputs: dict[View, Input] = {}
    results: dict[int, tuple[int, int, View]] = {}
    calls: list[Call] = []
    obstacle = f"it has more than {_LONGEST_PROGRAM} steps" if len(program) > _LONGEST_PROGRAM else None
    for step in program[:_LONGEST_PROGRAM]:
        if step.kind != "call" or step.callee is None:
            obstacle = f"line {step.place.line} changes a tensor outside any call"
            continue
        if step.callee.name in BACKWARD and not (step.inputs and step.inputs[0].storage in results):
            obstacle = "it times a backward pass without its forward pass"
        if step.returns_scalar and step is not program[-1]:
            obstacle = f"line {step.place.line} hands on a numpy scalar, which is followed only inside a function"
        sources = []
        for position, view in enumerate(step.inputs):
            if view.storage in results:
                number, index, whole = results[view.storage]
                part = None if view == whole else Geometry(**_geometry(view, whole.offset))
                sources.append(Source(step=number, index=index, view=part))
                continue
            values: Any = step.values[position] if step.values else "varied"
            kind = {"requires_grad": step.trained[position], "is_array": step.arrays[position], **_geometry(view)}
            seen = inputs.setdefault(view, Input(**kind, storage=view.storage, bytes=view.bytes, values=values))
            if position in observer.writes[step.key]:
                update = {"written": True, "accumulates": _accumulates(step, position, latest)}
                inputs[view] = seen.model_copy(update=update)
            sources.append(Source(index=list(inputs).index(view)))
        given = {view.storage for view in inputs}
        for index, view in enumerate(step.outputs):
            if view.storage not in given:
                results.setdefault(view.storage, (len(calls), index, view))
        calls.append(describe_call(step, observer, sources))
    return tuple(inputs.values()), tuple(calls), obstacle or (None if inputs else "it is given no tensor")


def describe_pick(program: Sequence[Step]) -> Source | None:
    picked, outputs = program[-1].picked, program[-1].outputs
    alike = [index for index, view in enumerate(outputs) if picked and view.storage == picked.storage]
    if picked is None or not alike:
        return None
    if picked in outputs:
        return Source(step=len(program) - 1, index=outputs.index(picked))
    return Source(step=len(program) - 1, index=alike[0], view=Geometry(**_geometry(picked, outputs[alike[0]].offset)))


def _geometry(view: View, origin: int = 0) -> dict[str, Any]:
    dtype, offset = dtype_name(view.dtype), view.offset - origin
    return {"dtype": dtype, "shape": view.shape, "strides": view.strides, "offset": offset}


def _accumulates(step: Step, position: int, latest: Sequence[Step]) -> bool:
    """Each call finds what the one before left, and changes it again."""
    alike = [each for each in latest if each.key == step.key and each.after][-2:]
    if len(alike) < 2:
        return False
    earlier, later = alike
    return earlier.after[position] == later.before[position] != later.after[position]
