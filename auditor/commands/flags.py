"""The flags that several commands share, and how a command's flags become `Options`."""

from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from kaudit.auditor.commands.terminal import Format
from kaudit.auditor.options import Options

Config = Annotated[Path | None, Option(metavar="FILE", help="Use this configuration instead of the repo's own.")]
Device = Annotated[str, Option(metavar="DEVICE", help="auto, cpu, cpu:FIRST-LAST (cores), cuda or cuda:N.")]
Devices = Annotated[
    list[str] | None,
    Option("--device", metavar="DEVICE", help="auto, or any of cpu, cpu:FIRST-LAST, cuda and cuda:N, with commas."),
]
Timeout = Annotated[float, Option(metavar="SECONDS", help="The limit for one comparison. Builds do not count.")]
AllowRead = Annotated[list[Path] | None, Option(metavar="PATH", help="Let workers read this too. May be repeated.")]
PythonPath = Annotated[
    list[Path] | None, Option(metavar="DIR", help="A folder of the repo to import from. May be repeated.")
]
Output = Annotated[Path, Option(metavar="DIR", help="Where the report goes.")]
NoReport = Annotated[bool, Option("--no-report", help="Write no report folder.")]
Seed = Annotated[int | None, Option(metavar="N", help="Fresh unless given, and always recorded.")]
Quick = Annotated[bool, Option("--quick", help="Fewer samples and fuzz cases; a wider interval.")]
Backward = Annotated[bool, Option("--backward", help="Check gradients, and time forward plus backward.")]
Only = Annotated[list[str] | None, Option(metavar="GLOB", help="Run only these tasks and scripts. May be repeated.")]
Run = Annotated[list[str] | None, Option(metavar="COMMAND", help="Run a benchmark script like this. May be repeated.")]
Base = Annotated[str | None, Option(metavar="REF", help="Take the task and the policy from this git revision.")]
Stdout = Annotated[Format, Option("--format", help="What goes to stdout.")]
Stored = Annotated[Path, Argument(help="A report.json, or its folder.")]
RequireSandbox = Annotated[bool, Option("--require-sandbox", help="Run nothing unless every layer is active.")]
StaticOnly = Annotated[bool, Option("--static-only", help="Read the source, and execute nothing.")]
NoCache = Annotated[bool, Option("--no-cache", help="Neither use nor keep scans and builds.")]
Budget = Annotated[float | None, Option(metavar="SECONDS", help="The limit for all that is run.")]
TargetGpu = Annotated[str | None, Option(metavar="NAME", help="The card to model without one: H100.")]
Baseline = Annotated[Path | None, Option(metavar="FILE", help="Accepted findings, from `kaudit accept`.")]
Select = Annotated[list[str] | None, Option(metavar="RULES", help="Heed only these rules or categories, with commas.")]
Ignore = Annotated[list[str] | None, Option(metavar="RULES", help="Count these rules or categories, but heed none.")]


def options_from(arguments: Mapping[str, Any], **overrides: Any) -> Options:
    """`arguments` is a command's `locals()`. Each one that was given sets the field of the same name."""
    given = {field.name: value for field in fields(Options) if (value := arguments.get(field.name)) is not None}
    repeated: dict[str, Any] = {name: tuple(value) for name, value in given.items() if isinstance(value, list)}
    for name in {"select", "ignore"} & repeated.keys():
        repeated[name] = tuple(rule.strip() for each in repeated[name] for rule in each.split(","))
    return Options(**given | repeated | overrides)
