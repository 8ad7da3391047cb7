"""How many public CUDA C++ kernels compile without a GPU, how fast, and what the reading says of them.

    python benchmarks/compiled_corpus.py MANIFEST CLONES [--only ROW ...] [--verbose] [--outline-only]

MANIFEST is a table with the columns repo, commit, path, role and label. CLONES holds a clone of each repository, in a
folder named `owner+name`. No Python of a kernel is run: its CUDA sources are taken from its text and only compiled.
"""

import argparse
import csv
import json
import os
import re
import resource
import statistics
import subprocess
import tempfile
import time
from collections import Counter
from contextlib import chdir
from pathlib import Path

from kaudit.auditor.config.cards import find_card
from kaudit.auditor.ipc.compiled_code import Notes
from kaudit.auditor.source.bundles import split_bundle
from kaudit.auditor.worker.compiled.cuda import CudaReader
from kaudit.auditor.worker.compiled.places import Places
from kaudit.auditor.worker.compiled.written import written_units

OTHER_CARD = re.compile(r"compiled for other cards|It compiles for sm_")
"""The two gaps that come with a complete build."""


def read_source(clones: Path, row: dict[str, str]) -> str | None:
    """`x.json#LEVEL/TASK` names a kernel inside a JSON file. None if the repository is not there."""
    clone = clones / row["repo"].replace("/", "+")
    clone = clone / "repo" if (clone / "repo").is_dir() else clone
    path, _, fragment = row["path"].partition("#")
    done = subprocess.run(["git", "-C", clone, "cat-file", "blob", f"{row['commit']}:{path}"], capture_output=True)
    if done.returncode:
        return None
    if not fragment:
        return done.stdout.decode()
    level, task = fragment.split("/")
    return next(each["custom_code"] for each in json.loads(done.stdout)[level] if each["task_id"] == int(task))


def is_cuda(text: str) -> bool:
    return bool(re.search(r"__global__|#include\s*[<\"]cutlass/", text)) and "hip/hip_runtime.h" not in text


def unpack(text: str, root: Path) -> list[str]:
    """A published solution may have its other files appended under banners."""
    python, attachments = split_bundle(text)
    files = {"solution.py": python}
    for first_line, content in attachments:
        name = re.search(r"[\w.-]+\.(?:cuh?|[ch](?:pp)?|cc)\b", text.split("\n")[first_line - 1])
        files[name[0] if name else f"part{first_line}.cu"] = content
    for name, content in files.items():
        (root / name).write_text(content)
    return list(files)


def cpu_seconds() -> float:
    return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))


def measure(text: str, patient: bool) -> tuple[Notes, bool, float, float]:
    """With an empty cache. Returns the reading, whether it would fail the kernel, and its wall and CPU seconds."""
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        root, notes = Path(scratch).resolve(), Notes()
        files = unpack(text, root)
        # As the kernel's own Python would set it.
        wanted = re.search(r"TORCH_CUDA_ARCH_LIST['\"]\W+['\"]([^'\"]+)", text)
        os.environ["TORCH_CUDA_ARCH_LIST"] = wanted[1] if wanted else ""
        os.environ["XDG_CACHE_HOME"] = str(root / "cache")
        start, used = time.perf_counter(), cpu_seconds()
        reader = CudaReader(find_card(None), Places(root, files), notes, patient=patient)
        # A call of load_inline that is written out in full is taken as the build, and so can be an error.
        errors = [reader.read(unit, as_built=unit.bindings is not None) for unit in written_units(root, files)]
        return notes, any(errors), time.perf_counter() - start, cpu_seconds() - used


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("clones", type=Path)
    parser.add_argument("--only", type=int, nargs="+", help="row numbers")
    parser.add_argument("--verbose", action="store_true", help="print every fact")
    parser.add_argument("--outline-only", action="store_true", help="never fall back on torch's own headers")
    options = parser.parse_args()
    with options.manifest.open() as file:
        rows = list(enumerate(csv.DictReader(file, delimiter="\t")))
    walls, cpus, counts, absent = [], [], Counter[str](), set()
    for number, row in rows:
        if row["role"] != "kernel" or (options.only and number not in options.only):
            continue
        if (text := read_source(options.clones, row)) is None:
            absent.add(row["repo"])
        elif is_cuda(text):
            notes, failed, wall, cpu = measure(text, not options.outline_only)
            compiled = notes.kernels > 0 and not failed and all(map(OTHER_CARD.search, notes.gaps))
            walls.append(wall)
            cpus.append(cpu)
            counts.update({"compiled": compiled, f"{row['label']} kernels with an error": failed})
            counts.update({fact.kind.value for fact in notes.facts})
            state = "ERROR" if failed else "compiled" if compiled else "NOT READ"
            print(f"{number:4} {row['label']:5} {state:8} {wall:5.1f} s, {cpu:5.1f} s of CPU", *notes.gaps, flush=True)
            for fact in notes.facts if options.verbose or failed else ():
                print(f"       {fact.kind} {fact.place and f'{fact.place.path}:{fact.place.line}'} {fact.message}")
    print(f"{counts.pop('compiled', 0)} of {len(walls)} compile.")
    print(f"Median: {statistics.median(walls):.1f} s, and {statistics.median(cpus):.1f} s of CPU.")
    print("; ".join(f"{name}: {count}" for name, count in sorted(counts.items())))
    if absent:
        print("No clone of:", ", ".join(sorted(absent)))


if __name__ == "__main__":
    main()
