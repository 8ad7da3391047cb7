"""Reads single files: as bytes, as text, as Python, or as one of kaudit's stored formats."""

import ast
import json
import re
import warnings
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from kaudit.auditor.errors import UsageError

Stored = TypeVar("Stored", bound=BaseModel)


def read_if_small(path: Path, limit: int) -> bytes | None:
    """None unless it is a regular file of at most `limit` bytes that can be read."""
    with suppress(OSError):
        if path.is_file() and path.stat().st_size <= limit:
            return path.read_bytes()
    return None


def decode(data: bytes, errors: str = "strict") -> str:
    """As editors and shells save text: UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    return data.decode(json.detect_encoding(data), errors)


def read_text(path: Path, limit: int | None = None) -> str:
    """Every line ending becomes a line feed. With a `limit` in bytes, it must be a regular file and no pipe."""
    try:
        if limit and not path.is_file():
            raise UsageError(f"{path}: no such file")
        if limit and path.stat().st_size > limit:
            raise UsageError(f"{path}: larger than the limit of {limit >> 20} MiB")
        data = path.read_bytes()
        return re.sub(r"\r\n?", "\n", decode(data))
    except OSError as error:
        raise UsageError(f"{path}: cannot be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}:{line}: not UTF-8 at byte {error.start}; save it as UTF-8") from None


def parse_python(source: str | bytes) -> ast.Module | None:
    with suppress(SyntaxError, ValueError, RecursionError, MemoryError), warnings.catch_warnings(action="ignore"):
        return ast.parse(source)
    return None


def parse_stored(kind: type[Stored], text: str, file: Path, *, what: str, version_key: str) -> Stored:
    """A wrong version is reported first, since it explains any other error."""
    try:
        return kind.model_validate_json(text)
    except ValidationError as error:
        problem = min(error.errors(), key=lambda each: each["loc"] != (version_key,))
        place = ".".join(map(str, problem["loc"]))
        if place == version_key and problem["type"] != "missing":
            raise UsageError(f"{file}: its version is {problem['input']!r}; this kaudit reads 1") from None
        raise UsageError(f"{file}: not a {what}: {place}{': ' * bool(place)}{problem['msg']}") from None
