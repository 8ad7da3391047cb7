"""Reads the YAML and JSON files of task formats, and explains any mistake in them."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from kaudit.auditor.errors import UsageError
from kaudit.auditor.files import embedded
from kaudit.auditor.files.reading import decode, read_if_small, read_text

_LARGEST = 256 << 20
_LARGEST_YAML = 1 << 20

Bound = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Document(BaseModel):
    """The part of a file that kaudit needs. Other keys are the format's own business."""

    model_config = ConfigDict(frozen=True, extra="ignore", defer_build=True, coerce_numbers_to_str=True)


Parsed = TypeVar("Parsed", bound=BaseModel)


def mentions(path: Path, *words: str) -> bool:
    """A look at a file that may belong to something else, so nothing about it is an error."""
    limit = embedded.LARGEST_DOCUMENT if path.suffix == ".json" else _LARGEST
    text = decode(read_if_small(path, limit) or b"", "replace")
    return all(word in text for word in words)


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path, _LARGEST))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path}: not valid JSON: {error}") from None


def read_json_lines(path: Path) -> Iterator[tuple[str, Any]]:
    """Each record with its place, as `file:line`."""
    for number, line in enumerate(read_text(path, _LARGEST).split("\n"), 1):
        try:
            if line.strip():
                yield f"{path}:{number}", json.loads(line)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            raise UsageError(f"{path}:{number}: not valid JSON: {cause}. Each line must hold one record") from None


def read_yaml(path: Path) -> Any:
    import yaml  # Late, since most audits read none.

    text = read_text(path, _LARGEST_YAML)
    try:
        documents = [each for each in yaml.safe_load_all(text) if each is not None]
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        cause = getattr(error, "problem", None) or str(error).partition("\n")[0]
        if "\u00a0" in text:
            cause += ". It holds a no-break space, as pasted text often does"
        raise UsageError(f"{path}{f':{mark.line + 1}' if mark else ''}: not valid YAML: {cause}") from None
    if len(documents) != 1:
        raise UsageError(f"{path}: it must hold one YAML document, and holds {len(documents)}")
    return documents[0]


def parse(kind: type[Parsed], data: Any, place: Path | str) -> Parsed:
    try:
        return kind.model_validate(data)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        key = ".".join(map(str, first["loc"]))
        cause = "must be a table of keys and values" if first["type"] == "model_type" else first["msg"]
        cause = "is missing" if first["type"] == "missing" else cause.removeprefix("Value error, ")
        raise UsageError(f"{place}: {f'`{key}`' if key else 'the content'}: {cause[0].lower()}{cause[1:]}") from None
