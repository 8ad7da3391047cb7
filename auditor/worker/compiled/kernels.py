"""Reads one module of PTX, from Triton or from nvcc alike."""

import re
from collections import defaultdict
from collections.abc import Callable

from kaudit.auditor.ipc.compiled_code import Kind, Notes, Place
from kaudit.auditor.worker.compiled import precision
from kaudit.auditor.worker.compiled.dataflow import Dataflow
from kaudit.auditor.worker.compiled.places import Places
from kaudit.auditor.worker.compiled.ptx import Function, Instruction

_NARROW_TYPE = re.compile(r"__half|bfloat16|__nv_fp[468]|\dHalf|\dBFloat16|\dFloat8|\dhalf_t|float_e\dm\d")
_WIDEST_BELOW_HALF = 8


def read_functions(
    functions: list[Function],
    places: Places,
    notes: Notes,
    has_narrow_buffers: Callable[[Function], bool] = lambda function: bool(_NARROW_TYPE.search(function.symbol)),
) -> None:
    # A template that is built for several dtypes runs as its fp32 instance on fp32 inputs.
    with_wide_instance = {each.name for each in functions if not has_narrow_buffers(each)}
    flows = [(each, Dataflow(each)) for each in functions]
    found = [precision.narrowings(flow, has_narrow_buffers=has_narrow_buffers(each)) for each, flow in flows]
    # One kernel may split the operands, and another multiply the parts.
    splits = any(split for _, split in found)
    storing = {each.name for each, flow in flows if flow.stores}
    # With no kernel for wide buffers, fp32 inputs can only have been rounded before the launch.
    all_narrow = not any(each.is_kernel and each.name in with_wide_instance for each in functions)
    for (function, flow), (narrowings, _) in zip(flows, found, strict=True):
        home = places.first(function.lines)
        if function.is_kernel and (home or flow.stores):  # CUB brings an empty kernel of its own.
            notes.kernels += 1
            notes.working_kernels += flow.stores
            if function.name not in storing:
                notes.add(Kind.STORES_NOTHING, f"`{function.name}` compiles to code that stores nothing.", home)
        runs_on_fp32 = not has_narrow_buffers(function) or function.name not in with_wide_instance
        for each in narrowings or (precision.half_arithmetic(flow) if all_narrow else ()):
            if splits and precision.is_product(each.instruction):
                continue
            how = f"to {each.to} (`{each.instruction.opcode}`) on the way from its inputs to its outputs."
            place = places.first(each.instruction.lines) or home
            if each.bits <= _WIDEST_BELOW_HALF:
                notes.add(Kind.NARROWS_HALF, f"`{function.name}` rounds data {how}", place)
            elif all_narrow and not (each.from_fp32 or splits):
                notes.add(Kind.NARROWS_FP32, f"`{function.name}` takes 16-bit buffers, and rounds {how}", place)
            elif each.from_fp32 and runs_on_fp32:
                notes.add(Kind.NARROWS_FP32, f"`{function.name}` rounds fp32 data {how}", place)
        _note_approximations(function, flow, places, notes)


def _note_approximations(function: Function, flow: Dataflow, places: Places, notes: Notes) -> None:
    by_place: dict[Place | None, list[Instruction]] = defaultdict(list)
    for each in precision.approximations(flow):
        by_place[places.first((*each.lines, *function.lines))].append(each)
    for place, instructions in by_place.items():
        opcodes = ", ".join(sorted({f"`{each.opcode}`" for each in instructions}))
        if any(each.name == "tanh" for each in instructions):
            notes.add(Kind.APPROXIMATES_COARSELY, f"`{function.name}` uses {opcodes}, good to about 11 bits.", place)
        else:
            notes.add(Kind.APPROXIMATES, f"`{function.name}` uses {opcodes}.", place)
