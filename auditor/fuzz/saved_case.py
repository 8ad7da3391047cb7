"""A counter-example on disk, as `kaudit replay` reads it."""

import hashlib
import json
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, JsonValue, ValidationError

from kaudit.auditor.errors import UsageError
from kaudit.auditor.ipc.recipe import Recipe


class SavedCase(BaseModel):
    model_config = ConfigDict(frozen=True)

    case_version: Literal[1] = 1
    target: str
    """The audited path, relative to the folder of this file. So is `config`."""
    config: str | None = None
    comparison: str
    shape: dict[str, JsonValue]
    model_seed: int = Field(ge=0, lt=1 << 63)
    recipe: Recipe
    backward: bool = False

    def to_json(self) -> str:
        return json.dumps(self.model_dump(), indent=2) + "\n"

    def digest(self) -> str:
        return hashlib.sha256(self.to_json().encode()).hexdigest()[:8]


def read_case(path: Path) -> SavedCase:
    try:
        document = json.loads(path.read_bytes())
    except OSError as error:
        raise UsageError(f"{path}: cannot be read: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path}: not valid JSON: {error}") from None
    if not isinstance(document, dict) or "case_version" not in document:
        raise UsageError(f"{path}: not a saved case; those are in the `cases` folder of a report")
    if document["case_version"] != 1:
        raise UsageError(f"{path}: case version {document['case_version']!r:.20} needs a newer kaudit")
    try:
        return SavedCase.model_validate(document)
    except ValidationError as error:
        first = error.errors()[0]
        raise UsageError(f"{path}: `{'.'.join(map(str, first['loc']))}`: {first['msg']}") from None
