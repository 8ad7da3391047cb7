"""Reads what a candidate's runs on a real GPU left in its build cache. None of its Python is loaded."""

import os
import re
import shlex
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from kaudit.auditor.config.cards import find_card
from kaudit.auditor.ipc.compiled_code import Notes, Reading
from kaudit.auditor.worker.compiled.cuda import CudaReader
from kaudit.auditor.worker.compiled.nvcc import INLINE_FILE
from kaudit.auditor.worker.compiled.places import Places
from kaudit.auditor.worker.compiled.triton_kernels import read_triton_module
from kaudit.auditor.worker.compiled.units import Unit, with_flags
from kaudit.auditor.worker.compiled.written import written_units

_TRITON_SECONDS = 1.0


def read_builds(root: Path, card: str, files: Sequence[str]) -> Reading:
    notes, places = Notes(), Places(root, files)
    _read_triton_cache(Path(os.environ["TRITON_CACHE_DIR"]), places, notes)
    reader = CudaReader(find_card(card), places, notes, patient=False)
    units = [unit for file in Path(os.environ["TORCH_EXTENSIONS_DIR"]).rglob("build.ninja") for unit in _units(file)]
    for unit in units or written_units(root, files):
        reader.read(unit, as_built=False)
    return notes.reading()


def _read_triton_cache(cache: Path, places: Places, notes: Notes) -> None:
    """The first build of each kernel, which is for the declared inputs. An autotuner leaves dozens more."""
    first: dict[str, Path] = {}
    for file in sorted(cache.glob("*/*.ptx"), key=lambda file: file.stat().st_mtime):
        first.setdefault(file.stem, file)
    deadline = time.monotonic() + _TRITON_SECONDS
    for name, file in first.items():
        assembly, ir = file.read_text(errors="replace"), file.with_suffix(".ttir")
        if f'"{places.root}/' not in assembly:
            continue
        if time.monotonic() > deadline:
            notes.skip(f"`{name}` and later Triton kernels were left unread, to save time.")
            return
        read_triton_module(assembly, ir.read_text(errors="replace") if ir.exists() else "", places, notes)


def _units(build_file: Path) -> Iterator[Unit]:
    text = build_file.read_text(errors="replace")
    flags = re.findall(r"^cuda_(?:post_)?cflags = (.*)", text, re.MULTILINE)
    # torch names its own headers as system ones, and the outline takes their place.
    words = shlex.split(re.sub(r"-isystem +\S+/torch/include\S*", "", " ".join(flags)))
    for name in re.findall(r": cuda_compile (.+)", text):
        file = Path(name.strip().replace("$ ", " "))
        inline = file == build_file.with_name(INLINE_FILE)
        unit = Unit(file.read_text(errors="replace"), file=None if inline else file)
        yield with_flags(unit, map(shlex.quote, words))
