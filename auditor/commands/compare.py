"""`kaudit compare`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from kaudit.auditor.api import Options
from kaudit.auditor.commands import flags
from kaudit.auditor.commands.check import audit_and_exit
from kaudit.auditor.commands.terminal import Format
from kaudit.auditor.config.callables import config_for
from kaudit.auditor.pipeline.report_folder import prepare_folder


def compare(
    reference: Annotated[str, Argument(help="What defines the right output, as file.py:name.")],
    candidate: Annotated[str, Argument(help="The kernel, as file.py:name.")],
    inputs: Annotated[
        str | None,
        Option(metavar="FILE.py:NAME", help="Returns one call's arguments. By default the reference's get_inputs."),
    ] = None,
    pythonpath: flags.PythonPath = None,
    output_format: flags.Stdout = Format.TEXT,
    output: flags.Output = Path("kaudit-report"),
    no_report: flags.NoReport = False,
    device: flags.Device = "auto",
    seed: flags.Seed = None,
    timeout: flags.Timeout = Options.timeout,
    quick: flags.Quick = False,
    backward: flags.Backward = False,
) -> None:
    """Audit one callable against another, with no configuration. This executes their code."""
    entries = {"reference": reference, "candidate": candidate} | ({"inputs": inputs} if inputs else {})
    if folder := None if no_report else output:
        prepare_folder(folder)
    with config_for(entries, pythonpath or [], folder) as (target, config):
        # The configuration holds the import path already.
        options = flags.options_from(locals(), config=config, output=folder, pythonpath=(), scripts=False)
        audit_and_exit(target, options, output_format)
