"""One run of nvcc, from source to PTX and through ptxas, and its cache."""

import hashlib
import re
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, ValidationError

from kaudit.auditor.worker.compiled import toolkit
from kaudit.auditor.worker.compiled.units import Unit

INLINE_FILE = "cuda.cu"
"""What a string is called in PTX and in errors."""
_HEADERS = Path(__file__).with_name("include")
_TORCH_HEADER = re.compile(r'#\s*include\s*[<"]((?:torch|ATen|c10|pybind11)(?:/\w[\w.]*)+)[>"]')
_LIBRARY_HEADERS = ("cublas_v2.h", "cublasLt.h", "cusparse.h", "cusolverDn.h", "cusolver_common.h")
_USES_LIBRARY = re.compile(r"\bcu(?:blas|sparse|solver)|CUDABlas|CUDASparse", re.IGNORECASE)
_USES_STD = re.compile(
    r"std::(?!(?:min|max|abs|sqrt|size_t|u?int\d+_t|numeric_limits|is_same(?:_v)?)\b)"
    r"|namespace\s+std|\boptional\b|\bnullopt\b|\.vec\(|::List\b"
)
_ERROR = re.compile(
    r"^(?:(?P<file>[^\n(:]+)(?:\((?P<row>\d+)\)|:(?P<line>\d+)(?::\d+)?): (?:fatal |catastrophic )?error(?: #[\w-]+)?"
    r"|(?P<ptxas>ptxas)(?: [^\n;]*, line (?P<ptx_row>\d+);)? +error *): (?P<message>.*)",
    re.MULTILINE,
)
_USAGE = re.compile(
    r"Compiling entry function '([\w$]+)'.*?(\d+) bytes spill stores.*?Used (\d+) registers([^\n]*)", re.S
)
_LINE_MARKER = re.compile(r'^# \d+ "([^"\n]*)".*$', re.MULTILINE)


class Error(BaseModel, frozen=True):
    message: str
    file: str = ""
    line: int = 0
    from_ptxas: bool = False


class Usage(BaseModel, frozen=True):
    registers: int
    shared_bytes: int
    spilled_bytes: int


class Output(BaseModel, frozen=True):
    succeeded: bool
    ptx: str
    """Empty if the front end failed."""
    errors: tuple[Error, ...]
    last_words: str
    usage: dict[str, Usage]
    """By symbol."""
    expanded: str
    """The author's code, with its macros expanded."""
    outlined: bool
    """The outline stood in for torch's headers, so a failure proves nothing."""


def run_nvcc(unit: Unit, architecture: str, cache: Path, *, outline: bool) -> Output:
    """`cache` must belong to one version of the repo, since headers are not part of the key."""
    tools = toolkit.find_toolkit()
    forwarded = sorted(set(_TORCH_HEADER.findall(_with_local_headers(unit)))) if outline else []
    header = _HEADERS / ("torch_outline.h" if forwarded else "library_handles.h")
    folders = toolkit.cutlass_includes(), toolkit.library_includes()
    key = repr((unit.text, unit.flags, unit.file, architecture, tools, header.read_text(), folders))
    kept = cache / f"{hashlib.sha256(key.encode()).hexdigest()}.json"
    with suppress(OSError, ValidationError):
        return Output.model_validate_json(kept.read_bytes())
    with tempfile.TemporaryDirectory() as scratch:
        output = _compile(unit, architecture, Path(scratch), header, forwarded)
    # A fault of the machine may be cured by the next audit.
    if output.succeeded or (output.errors and not any(map(missing_header, output.errors))):
        with suppress(OSError):
            cache.mkdir(parents=True, exist_ok=True)
            kept.write_text(output.model_dump_json())
    return output


def missing_header(error: Error) -> str | None:
    found = re.search(r'^(\S+): (?:No such file|Permission denied)|cannot open source file "([^"]*)"', error.message)
    return found and (found[1] or found[2])


def _compile(unit: Unit, architecture: str, scratch: Path, header: Path, forwarded: list[str]) -> Output:
    source, stand_ins = unit.file or scratch / INLINE_FILE, scratch / "include"
    if unit.file is None:
        source.write_text(unit.text, errors="replace")
    text = _with_local_headers(unit)
    unused_libraries = () if _USES_LIBRARY.search(text) else _LIBRARY_HEADERS
    for name in forwarded or unused_libraries:
        (stand_ins / name).parent.mkdir(parents=True, exist_ok=True)
        (stand_ins / name).write_text(f'#include "{header}"\n')
    system = [*([stand_ins] if forwarded else toolkit.torch_includes()), *toolkit.cutlass_includes()]
    last = [*toolkit.library_includes(), stand_ins]
    command = [
        toolkit.find_toolkit().nvcc,
        *unit.flags,
        *(word for folder in system for word in ("-isystem", str(folder))),
        *(f"-Xcompiler=-idirafter,{folder}" for folder in last),
        *(["-DKAUDIT_USES_STD"] if _USES_STD.search(text) else []),
        # A CPU build of torch lacks the header that its CUDA build generates.
        "-DC10_CUDA_NO_CMAKE_CONFIGURE_FILE",
        f"-gencode=arch=compute_{architecture},code=sm_{architecture}",
        *("-cubin", "-lineinfo", "-w", "-Xptxas=-v", "--keep", f"--keep-dir={scratch}", "-o", str(scratch / "out")),
        str(source),
    ]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", cwd=scratch, check=False)

    def kept(suffix: str) -> str:
        texts = (file.read_text(errors="replace") for file in scratch.glob(f"*{suffix}"))
        return next(texts, "").replace(f"{scratch}/", "")

    said, ptx = (done.stderr + done.stdout).replace(f"{scratch}/", ""), kept(".ptx")
    return Output(
        succeeded=done.returncode == 0,
        ptx=ptx,
        errors=tuple(_error(found, ptx) for found in _ERROR.finditer(said)),
        last_words=said.strip().rpartition("\n")[2],
        usage={
            symbol: Usage(registers=int(registers), shared_bytes=_shared_bytes(rest), spilled_bytes=int(spilled))
            for symbol, spilled, registers, rest in _USAGE.findall(said)
        },
        expanded=_authors_code(kept(".ii"), unit),
        outlined=bool(forwarded),
    )


def _error(found: re.Match[str], ptx: str) -> Error:
    if not found["ptxas"]:
        return Error(message=found["message"], file=found["file"], line=int(found["row"] or found["line"]))
    before = "\n".join(ptx.split("\n")[: int(found["ptx_row"] or 0)])
    file, line = (re.findall(r"\.loc\s+(\d+)\s+(\d+)", before) or [("", "0")])[-1]
    name = re.search(rf'\.file\s+{file}\s+"([^"]*)"', ptx)
    return Error(message=found["message"], file=name[1] if name else "", line=int(line), from_ptxas=True)


def _shared_bytes(text: str) -> int:
    return sum(map(int, re.findall(r"(\d+) bytes smem", text)))


def _own_folders(unit: Unit) -> list[Path]:
    return [Path.cwd(), *([unit.file.parent] if unit.file else [])]


def _authors_code(preprocessed: str, unit: Unit) -> str:
    _, *parts = _LINE_MARKER.split(preprocessed)
    own = (INLINE_FILE, *(f"{folder}/" for folder in _own_folders(unit)))
    return "".join(text for file, text in zip(parts[::2], parts[1::2], strict=True) if file.startswith(own))


def _with_local_headers(unit: Unit) -> str:
    folders = [*_own_folders(unit), *(Path(flag[2:]) for flag in unit.flags if flag.startswith("-I"))]
    texts, seen = [unit.text], set[Path]()
    for text in texts:
        for name in re.findall(r'#\s*include\s*"([^"\n]+)"', text):
            for file in {(folder / name).resolve() for folder in folders} - seen:
                seen.add(file)
                with suppress(OSError):
                    texts.append(file.read_text(errors="replace"))
    return "\n".join(texts)
