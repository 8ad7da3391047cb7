"""The commands for stored reports: `report`, `schema` and `accept`."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from kaudit.auditor.commands import flags
from kaudit.auditor.commands.terminal import Format, print_result, say, write
from kaudit.auditor.pipeline.combining import combine
from kaudit.auditor.pipeline.report_folder import read_report, write_baseline
from kaudit.reports.figures import count
from kaudit.reports.schema import render_schema


def report(
    stored: Annotated[list[Path] | None, Argument(help="A report.json or its folder; one for each device.")] = None,
    output_format: flags.Stdout = Format.TEXT,
) -> None:
    """Print stored reports in any format, side by side. Nothing is run, and the exit code is not the verdict's."""
    paths = stored or [Path("kaudit-report")]
    parts = [(read_report(path), path if path.is_dir() else path.parent) for path in paths]
    if len(parts) > 1:
        print_result(combine([(result, os.path.relpath(folder)) for result, folder in parts]), output_format, None)
    else:
        page = parts[0][1] / "report.html"
        print_result(parts[0][0], output_format, page if page.is_file() else None)


def schema() -> None:
    """Print the JSON Schema of report.json."""
    write(render_schema())


def accept(
    reason: Annotated[str, Option(metavar="TEXT", help="Why. Every later report shows it.")],
    stored: flags.Stored = Path("kaudit-report"),
    baseline: Annotated[Path, Option(metavar="FILE", help="The file to write.")] = Path("kaudit-baseline.json"),
    prune: Annotated[bool, Option("--prune", help="Drop the entries that this report does not have.")] = False,
) -> None:
    """Add a report's errors and warnings to a baseline file, for `check --baseline`."""
    say(f"{baseline} holds {count(write_baseline(read_report(stored), baseline, reason, prune=prune), 'finding')}.")
