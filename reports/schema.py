"""The JSON Schema of a stored report."""

import ast
import inspect
from collections.abc import Iterator
from itertools import pairwise

from kaudit.auditor.model import Record, Result
from kaudit.reports.json import strict_json


def render_schema() -> str:
    schema = Result.model_json_schema(mode="serialization")
    parts = schema["$defs"] | {Result.__name__: schema}
    for record in Record.__subclasses__():
        for name, description in _field_docs(record) if record.__name__ in parts else ():
            parts[record.__name__]["properties"][name]["description"] = description
    return strict_json({"$schema": "https://json-schema.org/draft/2020-12/schema"} | schema)


def _field_docs(record: type[Record]) -> Iterator[tuple[str, str]]:
    """pydantic can read these too, but only at import, which every command would pay for."""
    for pair in pairwise(ast.iter_child_nodes(ast.parse(inspect.getsource(record)).body[0])):
        match pair:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                yield record.model_fields[name].alias or name, inspect.cleandoc(text)
