"""Calls a JSON definition's reference and its solutions alike: on the inputs, then a buffer for each output."""

from collections.abc import Callable
from typing import Any

import torch

from kaudit.auditor import embedded
from kaudit.auditor.harness.worker.loading import Lacking, Repo
from kaudit.auditor.tasks.definitions import Spec
from kaudit.auditor.tasks.task import Entry

_COMPILED = (".cu", ".cpp", ".cc", ".cxx", ".c")
_SOL_EXTENSION = "benchmark_kernel"


def returning_values(repo: Repo, entry: Entry, definition: dict[str, Any]) -> Callable[..., Any]:
    return _returning(repo.resolve(entry), definition, as_declared=True)


def as_solution(repo: Repo, entry: Entry, recipe: dict[str, Any]) -> Callable[..., Any]:
    spec, definition = Spec(**recipe["spec"]), recipe["definition"]
    document, inner = embedded.split(entry.path)
    repo.add_to_path(embedded.inner_path(document, ""))
    run = repo.resolve(entry) if (inner or "").endswith(".py") else getattr(_build(repo, document, spec), entry.name)
    if not spec.destination_passing_style:
        return _returning(run, definition, as_declared=False)
    count = len(definition["inputs"])

    def call(*arguments: Any) -> Any:
        run(*arguments)
        return arguments[count:]

    return call


def _returning(run: Callable[..., Any], definition: dict[str, Any], *, as_declared: bool) -> Callable[..., Any]:
    """`as_declared` casts results to the outputs' dtypes, as the formats do with a reference's."""
    count, outputs = len(definition["inputs"]), definition["outputs"]

    def call(*arguments: Any) -> Any:
        result = run(*arguments[:count])
        if isinstance(result, dict) and result.keys() == outputs.keys():
            result = [result[name] for name in outputs]
        values = result if isinstance(result, list | tuple) else [result]
        if len(values) != len(outputs):
            return result
        return [
            torch.as_tensor(value, dtype=buffer.dtype)
            if isinstance(value, int | float) or (as_declared and isinstance(value, torch.Tensor))
            else value
            for value, buffer in zip(values, arguments[count:], strict=True)
        ]

    return call


def _build(repo: Repo, document: str, spec: Spec) -> Any:
    if (spec.binding or ("torch" if spec.languages else "tvm-ffi")) != "torch":
        raise Lacking('is bound through TVM FFI, which kaudit cannot build. It builds `"binding": "torch"`')
    from torch.utils.cpp_extension import load

    folder, options = repo.root / embedded.inner_path(document, ""), spec.compile_options
    files = folder.iterdir() if spec.languages else folder.rglob("*")
    return load(
        _SOL_EXTENSION,
        sorted(str(file) for file in files if file.suffix in _COMPILED),
        extra_cflags=options and list(options.cflags),
        extra_cuda_cflags=options and list(options.cuda_cflags),
        extra_ldflags=options and list(options.ld_flags),
        extra_include_paths=[str(folder)],
    )
