"""The whole result as strict JSON."""

import json
import math

from kaudit.auditor.model import Result
from kaudit.reports.escaping import defuse_commands


def render_json(result: Result) -> str:
    """The output is ASCII, so it is as safe on a terminal or in a CI log as in a file."""
    return strict_json(result.model_dump())


def strict_json(document: object) -> str:
    text = json.dumps(_strict(document), indent=2, allow_nan=False)
    return defuse_commands(text, hash_sign=r"\u0023") + "\n"


def strict_json_line(document: object) -> str:
    return json.dumps(_strict(document), allow_nan=False) + "\n"


def _strict(value: object) -> object:
    """Spell out what strict parsers refuse: lone surrogates, and the non-finite numbers that a recipe may hold."""
    match value:
        case str():
            return value.encode(errors="backslashreplace").decode()
        case float() if not math.isfinite(value):
            return str(value)
        case dict():
            return {_strict(key): _strict(item) for key, item in value.items()}
        case list() | tuple():
            return [_strict(item) for item in value]
        case frozenset():
            return sorted(map(str, map(_strict, value)))
        case _:
            return value
