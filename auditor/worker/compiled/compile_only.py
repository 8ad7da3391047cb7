"""Makes a worker on a modelled GPU compile the kernels that its candidate builds and launches, and run none.

So the compilers get the very sources, flags and arguments that they would get on a GPU, and an error that the candidate
catches is told from one that ends it.
"""

import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from kaudit.auditor.config.cards import find_card
from kaudit.auditor.ipc.compiled_code import Fact, Kind, Notes, Place, Reading
from kaudit.auditor.worker.compiled.cuda import CudaReader
from kaudit.auditor.worker.compiled.places import Places
from kaudit.auditor.worker.compiled.triton_kernels import TritonCompiler
from kaudit.auditor.worker.compiled.units import Unit, file_units, inline_unit
from kaudit.auditor.worker.compiled.written import written_units
from kaudit.auditor.worker.emulation.mapping import tensors_in
from kaudit.auditor.worker.emulation.patching import Patches

_POSITIONAL = {
    "load": ("name", "sources", "extra_cflags", "extra_cuda_cflags"),
    "load_inline": ("name", "cpp_sources", "cuda_sources"),
}
_READS_VALUES = "item tolist numpy nonzero unique __bool__ __float__ __index__ __int__"


class CompileOnly:
    def __init__(self, root: Path, card: str, files: Sequence[str]) -> None:
        """Made before the candidate is loaded. `files` are those that it reaches."""
        self._notes, self._places = Notes(), Places(root, files)
        self._cuda = CudaReader(find_card(card), self._places, self._notes)
        self._triton = TritonCompiler(find_card(card), self._places, self._notes, self._on_launch)
        self._extensions: list[_Extension] = []
        self._saw_a_build = self._skipped_work = self._guessing = False
        patches = Patches()
        os.environ.pop("TRITON_INTERPRET", None)
        patches.on_import("triton", partial(self._triton.install, patches))
        for name in _POSITIONAL:
            patches.wrap_on_import("torch.utils.cpp_extension", name, partial(self._build, name))
        for name in _READS_VALUES.split():
            patches.wrap(torch.Tensor, name, self._read_value)

    def reading(self, *, returned: bool) -> Reading:
        """`returned` says that a call of the candidate came to its end."""
        if not self._saw_a_build:
            for unit in written_units(self._places.root, self._places.files):
                self._cuda.read(unit, as_built=False)
        if returned and not self._guessing:
            self._triton.note_unlaunched()
            for each in self._extensions:
                if not each.was_called:
                    self._notes.working_kernels -= each.working_kernels
                    self._notes.add(Kind.NEVER_LAUNCHED, "A call uses nothing of the extension built here.", each.place)
        return self._notes.reading()

    def _on_launch(self, fault: Fact | None) -> None:
        self._notes.fatal = None if self._guessing else fault
        self._skipped_work |= fault is None

    def _read_value(self, read: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # No kernel has written its output, so from here on the host may take a path that it never would.
        self._guessing |= self._skipped_work
        return read(*args, **kwargs)

    def _build(self, function: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        options, place = dict(zip(_POSITIONAL[function], args, strict=False)) | kwargs, self._places.caller()
        units: list[Unit] = file_units(options, place) if function == "load" else []
        if options.get("cuda_sources"):
            units.append(inline_unit(options, place))
        if not units:
            return original(*args, **kwargs)
        self._saw_a_build, before = True, self._notes.working_kernels
        self._notes.fatal = None
        for unit in units:
            if error := self._cuda.read(unit, as_built=len(args) <= len(_POSITIONAL[function])):
                self._on_launch(error)
                raise RuntimeError(f"Error building extension '{options.get('name')}'")
        extension = _Extension(place, self._notes.working_kernels - before, self._on_extension_call)
        if options.get("is_python_module", True):
            self._extensions.append(extension)
        return extension.module

    def _on_extension_call(self) -> None:
        self._notes.fatal, self._guessing = None, True


class _Extension:
    """Stands for a built module. Each of its functions returns a tensor like its first, to let the caller go on."""

    def __init__(self, place: Place | None, working_kernels: int, on_call: Callable[[], None]) -> None:
        self.place = place
        self.working_kernels = working_kernels
        self.was_called = False
        self._on_call = on_call
        self.module = ModuleType("extension")
        vars(self.module)["__getattr__"] = self._function

    def _function(self, name: str) -> Callable[..., Any]:
        if name.startswith("__"):
            raise AttributeError(name)
        return self._call

    def _call(self, *args: Any, **kwargs: Any) -> Any:
        self.was_called = True
        self._on_call()
        return next(map(torch.zeros_like, tensors_in(args, kwargs)), 0)
