"""Compiles a unit of CUDA C++ and reads it. Tells the author's errors from the toolchain's and the card's."""

import os
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from kaudit.auditor.config.cards import Card
from kaudit.auditor.ipc.compiled_code import Fact, Kind, Notes
from kaudit.auditor.worker.compiled import launches, limits, ptx
from kaudit.auditor.worker.compiled.kernels import read_functions
from kaudit.auditor.worker.compiled.nvcc import INLINE_FILE, Output, missing_header, run_nvcc
from kaudit.auditor.worker.compiled.places import Places
from kaudit.auditor.worker.compiled.toolkit import INSTALL, MissingToolchain, find_toolkit
from kaudit.auditor.worker.compiled.units import HALF_GUARDS, Unit

_FAMILIES = ("90a", "100a", "120a")
"""Each has instructions that the others lack."""
_FEWER_PASSES = "--Ofast-compile=mid"
"""An older nvcc refuses it at once, and then compiles as usual."""
_FAST_MATH = re.compile(r"--?(?:use_fast_math|ftz=true|prec-(?:div|sqrt)=false)")


class CudaReader:
    def __init__(self, card: Card, places: Places, notes: Notes, *, patient: bool = True) -> None:
        """Only a `patient` one waits for torch's own headers."""
        self._card = card
        self._places = places
        self._notes = notes
        self._patient = patient
        # In a worker this lies in the candidate's own build cache.
        self._cache = Path(os.environ["XDG_CACHE_HOME"], "nvcc")

    def read(self, unit: Unit, *, as_built: bool) -> Fact | None:
        """Returns the error that certainly stops its build. Only a unit that is `as_built` can have one."""
        places = Places(self._places.root, self._places.files, unit.text)
        try:
            targets = self._targets(unit)
        except MissingToolchain as cure:
            self._notes.skip(str(cure))
            return None
        output = self._outlined(unit, targets[0])
        # Instructions of another card get as far as ptxas, and can be tried without waiting for torch's headers.
        if output.ptx and output.errors and self._read_for_another_card(unit, targets, output, places, self._outlined):
            return None
        output = self._settled(unit, targets[0])
        if output.succeeded:
            self._read(unit, output, places)
            return None
        error = output.errors[0] if output.errors else None
        place = places.first([(error.file, error.line)]) if error else None
        in_own_code = error and (place or error.file == INLINE_FILE or error.from_ptxas)
        if output.outlined or not (error and in_own_code) or any(map(missing_header, output.errors)):
            self._notes.skip(_cure(output))
            self._read_anyway(unit, targets[0], output, places)
            return None
        unlike = [each for each in targets[1:] if error not in self._outlined(unit, each).errors]
        if self._read_for_another_card(unit, [targets[0], *unlike], output, places, self._settled):
            return None
        self._read_anyway(unit, targets[0], output, places)
        said = f"nvcc {find_toolkit().version} rejects it for sm_{targets[0]}: {error.message.rstrip('.')}."
        if not as_built:
            self._notes.skip(f"kaudit did not see how a CUDA source is built, and as it is written {said}")
            return None
        return self._notes.add(Kind.DOES_NOT_COMPILE, said, place or unit.place)

    def _targets(self, unit: Unit) -> list[str]:
        """What the build asks for, the card's own first. Where it leaves that to the card, other cards' follow."""
        toolkit, own = find_toolkit(), limits.architecture(self._card)
        # torch builds for the plain architecture. With its suffix, nvcc accepts all that and more.
        names = unit.architectures or [f"{own}a" if f"{own}a" in _FAMILIES else str(own), *_FAMILIES]
        numbers = {name: int(name.rstrip("af")) for name in names}
        if not unit.architectures and own not in toolkit.architectures:
            raise MissingToolchain(f"nvcc {toolkit.version} cannot compile for the {self._card.name}. Use another.")
        known = [name for name, number in numbers.items() if number in toolkit.architectures]
        if not known:
            self._notes.skip(f"nvcc {toolkit.version} lacks sm_{names[0]}, so the code was compiled for other cards.")
            return self._targets(replace(unit, architectures=()))
        return sorted(known, key=lambda name: numbers[name] != own)

    def _outlined(self, unit: Unit, target: str) -> Output:
        """With fewer optimisations, unless the outcome may be due to that: registers, or an operand not folded."""
        draft = run_nvcc(replace(unit, flags=(*unit.flags, _FEWER_PASSES)), target, self._cache, outline=True)
        fits = draft.succeeded and launches.surely_fit(unit, draft, self._card)
        rejected_early = draft.errors and not draft.ptx and not any("asm" in each.message for each in draft.errors)
        return draft if fits or rejected_early else run_nvcc(unit, target, self._cache, outline=True)

    def _settled(self, unit: Unit, target: str) -> Output:
        """What succeeds with the outline is done. What fails is never believed until torch's own headers agree."""
        output = self._outlined(unit, target)
        lacking = [header for header in map(missing_header, output.errors) if header]
        hopeless = lacking and not lacking[0].startswith(("torch/", "ATen/", "c10/", "pybind11/", "Python.h"))
        if not output.errors or hopeless or not self._patient:
            return output
        return run_nvcc(unit, target, self._cache, outline=False)

    def _read_for_another_card(
        self, unit: Unit, targets: list[str], failed: Output, places: Places, build: Callable[[Unit, str], Output]
    ) -> bool:
        """`failed` is for the first of `targets`."""
        for target in targets[1:]:
            if (output := build(unit, target)).succeeded:
                reason = f"It compiles for sm_{target}, and not for sm_{targets[0]}: {failed.errors[0].message}."
                self._notes.skip(f"{reason} Name its card with --target-gpu.")
                self._read(unit, output, places)
                return True
        return False

    def _read_anyway(self, unit: Unit, target: str, output: Output, places: Places) -> None:
        """Code that only ptxas or torch's restrictions on 16-bit types reject still shows what it computes."""
        if not output.ptx and any(re.search("half|bfloat16", each.message) for each in output.errors):
            lenient = replace(unit, flags=tuple(flag for flag in unit.flags if flag not in HALF_GUARDS))
            output = self._outlined(lenient, target)
        if output.ptx:
            self._read(unit, output, places)

    def _read(self, unit: Unit, output: Output, places: Places) -> None:
        functions, notes = ptx.parse(output.ptx), self._notes
        unused = launches.never_launched(unit, output)
        for name, row in unused.items():
            notes.add(Kind.NEVER_LAUNCHED, f"Nothing launches `{name}`.", places.first([row]) or unit.place)
        read_functions([each for each in functions if each.name not in unused], places, notes)
        notes.kernels += len(unused)
        for kind, message, rows in launches.past_limits(unit, functions, output.usage, self._card):
            notes.add(kind, message, places.first(rows) or unit.place)
        if flags := [flag for flag in unit.flags if _FAST_MATH.fullmatch(flag)]:
            notes.add(Kind.APPROXIMATES, f"It is built with `{' '.join(flags)}`.", unit.place)


def _cure(output: Output) -> str:
    for header in filter(None, map(missing_header, output.errors)):
        if header.startswith(("cutlass/", "cute/")):
            return f"It includes {header}. Install `nvidia-cutlass`, or name CUTLASS's folder with --allow-read."
        cure = "Install this Python's headers" if header == "Python.h" else "Install the library that has it"
        return f"It includes {header}, which nvcc does not find. {cure}, or name its folder with --allow-read."
    said = output.errors[0].message if output.errors else output.last_words
    if output.ptx:
        return f"It compiles to PTX, but not on its own to machine code: {said.rstrip('.')}."
    if output.outlined and output.errors:
        return f"It needs more of torch than the outline of its headers that kaudit reads it with: {said.rstrip('.')}."
    return f"nvcc failed outside the kernel's own code: {said.rstrip('.')}. {INSTALL}, and a g++ that it supports."
