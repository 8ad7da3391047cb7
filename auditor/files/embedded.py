"""Source files inside JSON, as SOL-ExecBench and FlashInfer-Bench keep them. `solution.json!/kernel.py` names one."""

import json
import posixpath
from functools import lru_cache
from pathlib import Path
from typing import Any

from kaudit.auditor.files.reading import decode, read_if_small

MARK = "!"
REFERENCE = "reference.py"
LARGEST_DOCUMENT = 16 << 20


def inner_path(document: str, name: str) -> str:
    return f"{document}{MARK}/{name}"


def split(path: str) -> tuple[str, str | None]:
    """The file on disk, and the path within it, if any."""
    head, mark, inner = f"{path}/".partition(f".json{MARK}/")
    return (f"{head}.json", inner.rstrip("/")) if mark else (path, None)


def stays_inside(name: str) -> bool:
    return bool(name) and "\0" not in name and not posixpath.isabs(name) and ".." not in name.split("/")


def plain_name(name: str) -> str:
    name = name.replace("\\", "/")
    return posixpath.normpath(name) if stays_inside(name) else name


def sources_in(document: Path) -> dict[str, bytes]:
    """Empty for any other JSON, and for what cannot be read: finding the tasks reports that."""
    try:
        text = decode(read_if_small(document, LARGEST_DOCUMENT) or b"")
        listed = _listed(text) if '"entry_point"' in text or '"axes"' in text else {}
    except (ValueError, RecursionError):
        return {}
    found = {name: _beside(document, name) if content is None else content for name, content in listed.items()}
    return {name: content for name, content in found.items() if content is not None}


def read(path: Path) -> bytes | None:
    """None unless `path` names a source inside a document."""
    document, inner = split(path.as_posix())
    return None if inner is None else sources_in(Path(document)).get(inner)


@lru_cache(maxsize=16)
def _listed(text: str) -> dict[str, bytes | None]:
    texts: dict[str, Any] = {}
    match json.loads(text):
        case {"spec": {"entry_point": _}, "sources": list(sources)}:
            named = (each for each in sources if isinstance(each, dict) and isinstance(each.get("path"), str))
            texts = {plain_name(each["path"]): each.get("content") for each in named}
        case {"axes": _, "reference": str(reference)}:
            texts = {REFERENCE: reference}
    return {
        name: content.encode(errors="replace") if isinstance(content, str) else None
        for name, content in texts.items()
        if stays_inside(name) and name != "." and not any(other.startswith(f"{name}/") for other in texts)
    }


def _beside(document: Path, name: str) -> bytes | None:
    """SOL-ExecBench fills in a missing content from the file of that name."""
    try:
        file = (document.parent / name).resolve()
        is_plain = file.is_relative_to(document.parent.resolve()) and not name.startswith(".")
        return read_if_small(file, LARGEST_DOCUMENT) if is_plain else None
    except (OSError, RuntimeError):
        return None
