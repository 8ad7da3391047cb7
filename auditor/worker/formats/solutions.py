"""Calls a JSON definition's reference and its solutions alike: on the inputs, then a buffer for each output."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from kaudit.auditor.files import embedded
from kaudit.auditor.tasks.definitions import CompileOptions, Spec
from kaudit.auditor.tasks.task import Entry
from kaudit.auditor.worker.loading import MissingRequirement, Repo

_COMPILED = (".cu", ".cpp", ".cc", ".cxx", ".c")
_SOL_EXTENSION = "benchmark_kernel"
_USUAL_CUTLASS = "/usr/local/cutlass"
_NAMES_ARCHITECTURE = ("-gencode", "-arch", "--generate-code")
_FIRST_WITH_OWN_FEATURES = 9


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
        raise MissingRequirement('is bound through TVM FFI, which kaudit cannot build. It builds `"binding": "torch"`')
    from torch.utils import cpp_extension

    folder, options = repo.root / embedded.inner_path(document, ""), spec.compile_options
    files, includes = folder.rglob("*"), [folder]
    if spec.languages:
        cutlass = Path(os.environ.get("CUTLASS_DIR", _USUAL_CUTLASS))
        files, options = folder.iterdir(), _for_this_card(options)
        includes += [cutlass / "include", cutlass / "tools/util/include"]
    # A machine may have only the driver's libcuda.so.1, and `-lcuda` then needs the toolkit's stub.
    stubs = [f"-L{home}/lib64/stubs"] if (home := cpp_extension.CUDA_HOME) else []
    return cpp_extension.load(
        _SOL_EXTENSION,
        sorted(str(file) for file in files if file.suffix in _COMPILED),
        extra_cflags=options and list(options.cflags),
        extra_cuda_cflags=options and list(options.cuda_cflags),
        extra_ldflags=options and [*options.ld_flags, *stubs],
        extra_include_paths=list(map(str, includes)),
    )


def _for_this_card(options: CompileOptions | None) -> CompileOptions | None:
    """SOL-ExecBench names the architecture unless the solution does. torch's own choice lacks wgmma and tcgen05."""
    flags = options.cuda_cflags if options else ()
    if not torch.cuda.is_available() or any(word in flag for flag in flags for word in _NAMES_ARCHITECTURE):
        return options
    major, minor = torch.cuda.get_device_capability()
    target = f"{major}{minor}{'a' if major >= _FIRST_WITH_OWN_FEATURES else ''}"
    flags = (f"-gencode=arch=compute_{target},code=sm_{target}", *flags)
    return (options or CompileOptions()).model_copy(update={"cuda_cflags": flags})
