"""Prints the public names of the kaudit that is installed, one to a line. `stored/public-*.txt` is a release's list."""

import dataclasses
import inspect
import typing
from enum import Enum

import typer

import kaudit.auditor
from kaudit.auditor import api, cli, model
from kaudit.auditor.config import schema
from kaudit.rules.registry import all_rules


def surface():
    for module in (kaudit.auditor, api, model):
        for name in module.__all__:
            yield f"{module.__name__}.{name}"
    for module in (api, model):
        for name in module.__all__:
            yield from members(name, getattr(module, name))
    for name, command in typer.main.get_command(cli.app).commands.items():
        yield from (f"kaudit {name} {flag}" for each in command.params for flag in each.opts)
        formats = typing.get_type_hints(command.callback).get("output_format", ())
        yield from (f"kaudit {name} --format {each}" for each in formats)
    for name, table in vars(schema).items():
        if inspect.isclass(table) and table.__module__ == schema.__name__:
            yield from (f"config {name}.{field.alias or key}" for key, field in table.model_fields.items())
    yield from (f"rule {rule.id} {rule.category}" for rule in all_rules())


def members(name, value):
    if inspect.isfunction(value):
        for position, each in enumerate(inspect.signature(value).parameters.values()):
            place = "by name" if each.kind is each.KEYWORD_ONLY else position
            yield f"{name}({each.name}, {place}{'' if each.default is each.empty else ', optional'})"
    elif inspect.isclass(value) and issubclass(value, Enum):
        yield from (f"{name}.{each.name} = {each.value}" for each in value)
    elif inspect.isclass(value):
        fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
        yield from (f"{name}.{key}" for key in (*getattr(value, "model_fields", ()), *(each.name for each in fields)))
        for key, member in vars(value).items():
            if not key.startswith(("_", "model_")) or (key == "__init__" and not fields):
                yield f"{name}.{key}"
                yield from members(f"{name}.{key}", member)


if __name__ == "__main__":
    print("\n".join(sorted(set(surface()))))  # noqa: T201
