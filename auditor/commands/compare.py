"""`kaudit compare`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from kaudit.auditor import api
from kaudit.auditor.api import Options
from kaudit.auditor.commands.flags import (
    Backward,
    Device,
    NoReport,
    Output,
    PythonPath,
    Quick,
    Seed,
    Stdout,
    Timeout,
)
from kaudit.auditor.commands.terminal import EXIT_CODES, Format, exit_codes, print_result, showing_progress
from kaudit.auditor.config.callables import config_for
from kaudit.auditor.pipeline.report_folder import prepare_folder


def compare(
    reference: Annotated[str, Argument(help="What defines the right output, as file.py:name.")],
    candidate: Annotated[str, Argument(help="The kernel, as file.py:name.")],
    inputs: Annotated[
        str | None,
        Option(metavar="FILE.py:NAME", help="Returns one call's arguments. By default the reference's get_inputs."),
    ] = None,
    pythonpath: PythonPath = None,
    output_format: Stdout = Format.TEXT,
    output: Output = Path("kaudit-report"),
    no_report: NoReport = False,
    device: Device = "auto",
    seed: Seed = None,
    timeout: Timeout = Options.timeout,
    quick: Quick = False,
    backward: Backward = False,
) -> None:
    """Audit one callable against another, with no configuration. This executes their code."""
    with exit_codes():
        entries = {"reference": reference, "candidate": candidate} | ({"inputs": inputs} if inputs else {})
        if folder := None if no_report else output:
            prepare_folder(folder)
        with config_for(entries, pythonpath or [], folder) as (target, config), showing_progress() as progress:
            options = Options(
                config=config,
                output=folder,
                device=device,
                seed=seed,
                timeout=timeout,
                quick=quick,
                backward=backward,
                scripts=False,
            )
            result = api.check(target, options, progress=progress)
        print_result(result, output_format, folder and folder / "report.html")
    raise typer.Exit(EXIT_CODES[result.verdict])
