"""Draws the inputs of a JSON definition's workloads."""

import json
import math
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from kaudit.auditor.ipc.layout import dtype_named
from kaudit.auditor.tasks.definitions import Definition, Given, Operand
from kaudit.auditor.tasks.task import WORKLOAD, Entry
from kaudit.auditor.worker.loading import MissingRequirement, Repo

Size = list[int]

_STORED_DTYPES = {
    **{"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "BOOL": "bool", "U8": "uint8"},
    **{"I64": "int64", "I32": "int32", "I16": "int16", "I8": "int8", "F8_E4M3": "float8_e4m3fn"},
    "F8_E5M2": "float8_e5m2",
}
_BY_NAME: dict[str, Callable[[Size], torch.Tensor]] = {
    # SOL-ExecBench gives exactly 1 and 0, which would let a kernel ignore these two.
    r".*norm\d*_weight": lambda size: 1 + torch.randn(size) / 10,
    r".*norm\d*_bias": lambda size: torch.randn(size) / 10,
    r"(x|text|aspect_ratio|drop|attention)_mask": lambda size: torch.randint(2, size),
    r"cos|cos_cached|rope_cos": lambda size: torch.randn(size).clamp(-math.pi, math.pi).cos(),
    r"sin|sin_cached|rope_sin": lambda size: torch.randn(size).clamp(-math.pi, math.pi).sin(),
    r"(.*_)?(rstd|std|var|variance)\d*": lambda size: torch.randn(size).abs() + 0.1,
    r"A": lambda size: torch.rand(size) * 0.999 - 1,
    r"A_log": lambda size: torch.rand(size) * 4 - 5,
    r"g": lambda size: torch.rand(size) * -5,
    r"A_cumsum": lambda size: (torch.rand(size) * -0.1).cumsum(-1),
    r"(attn|attention|routing)_weights": lambda size: torch.randn(size).softmax(-1),
}
_WEIGHT_MATRIX = r"(weight|.*_(weights?|projs?|weight_matrix))\d*"


def from_workloads(repo: Repo, entry: Entry, recipe: dict[str, Any]) -> Callable[..., Any]:
    """The generator gives the inputs, and then a buffer for each output."""
    definition, is_sol = Definition(**recipe["definition"], reference=""), recipe["by_name"]
    workloads = [{name: Given(**given) for name, given in each.items()} for each in recipe["given"]]

    def draw(device: str, **shape: Any) -> list[Any]:
        given = workloads[int(shape.pop(WORKLOAD, 1)) - 1]
        axes = definition.all_axes({name: int(size) for name, size in shape.items()})
        made: dict[str, Any] = {name: each.value for name, each in given.items() if each.type == "scalar"}
        if definition.custom_inputs_entrypoint and any(each.type == "custom" for each in given.values()):
            generate = repo.resolve(replace(entry, name=definition.custom_inputs_entrypoint))
            made |= generate(axes | made, torch.device(device))
        for name, operand in definition.inputs.items():
            if name in given and given[name].type == "safetensors":
                made[name] = _stored(repo.root / given[name].path, given[name].tensor_key).to(device)
            elif name not in made:
                size = _size(operand, axes)
                values = _by_name(name, operand, size) if is_sol else None
                values = _random(_dtype(operand), size) if values is None else values
                if definition.op_type == "sampling" and name == "probs":
                    values = values.softmax(-1)
                made[name] = values.item() if operand.shape is None else values.to(_dtype(operand))
        blank = torch.zeros if is_sol else torch.empty
        buffers = (blank(_size(each, axes), dtype=_dtype(each)) for each in definition.outputs.values())
        return [*(made[name] for name in definition.inputs), *buffers]

    return draw


def _size(operand: Operand, axes: dict[str, int]) -> Size:
    return [axes[size] if size in axes else int(size) for size in operand.shape or ()]


def _dtype(operand: Operand) -> torch.dtype:
    if operand.dtype.startswith("float4"):
        raise MissingRequirement(f"cannot draw {operand.dtype} values")
    return dtype_named(operand.dtype)


def _random(dtype: torch.dtype, size: Size) -> torch.Tensor:
    if dtype.is_floating_point:
        return torch.randn(size).clamp(-2, 2) if dtype.itemsize == 1 else torch.randn(size)
    bound = 128 if dtype.itemsize == 1 else 1024
    return torch.randint(2, size) if dtype is torch.bool else torch.randint(-bound, bound, size)


def _by_name(name: str, operand: Operand, size: Size) -> torch.Tensor | None:
    """SOL-ExecBench chooses a floating input's values by its name and its description."""
    dtype, said = _dtype(operand), (operand.description or "").lower()
    if not dtype.is_floating_point or dtype.itemsize == 1:
        return None
    is_causal = name in ("attention_mask", "causal_mask") or ("attention mask" in said and "causal" in said)
    if is_causal and len(size) > 1 and size[-1] == size[-2]:
        return torch.full(size, torch.finfo(dtype).min, dtype=dtype).triu(1)
    if name.endswith("_mask") and re.search(r"binary|\{0, 1\}|0 or 1|1\.0 for valid|0\.0 for masked", said):
        return torch.randint(2, size)
    if make := next((make for pattern, make in _BY_NAME.items() if re.fullmatch(pattern, name)), None):
        return make(size)
    if "softmax" in said and "output" in said:
        return torch.randn(size).softmax(-1)
    return (
        torch.randn(size) / math.sqrt(size[-1] or 1) if len(size) > 1 and re.fullmatch(_WEIGHT_MATRIX, name) else None
    )


def _stored(file: Path, key: str) -> torch.Tensor:
    """A safetensors file is the length of a JSON header, that header, and the tensors' bytes."""
    with file.open("rb") as stream:
        header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        if key not in header:
            raise MissingRequirement(f"found no tensor {key!r} in {file.name}")
        start, end = header[key]["data_offsets"]
        stream.seek(start, 1)
        data = bytearray(stream.read(end - start))
    dtype, size = dtype_named(_STORED_DTYPES[header[key]["dtype"]]), header[key]["shape"]
    return torch.frombuffer(data, dtype=dtype).view(size) if data else torch.empty(size, dtype=dtype)
