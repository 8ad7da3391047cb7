"""`kaudit replay`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from kaudit.auditor import api
from kaudit.auditor.api import Options
from kaudit.auditor.commands import flags
from kaudit.auditor.commands.terminal import EXIT_CODES, say


def replay(
    case: Annotated[Path, Argument(help="A file from a report's `cases` folder.")],
    path: Annotated[Path | None, Option("--path", metavar="PATH", help="Where the repo is, if it has moved.")] = None,
    config: flags.Config = None,
    base: flags.Base = None,
    run: flags.Run = None,
    pythonpath: flags.PythonPath = None,
    device: flags.Device = "auto",
    timeout: flags.Timeout = Options.timeout,
    require_sandbox: flags.RequireSandbox = False,
    allow_read: flags.AllowRead = None,
) -> None:
    """Run a saved counter-example again. Exits with 1 while it still fails."""
    done = api.replay(case, flags.options_from(locals()), path=path)
    say(f"{done.verdict.upper()}  {done.comparison} on {done.description}: {done.detail}")
    raise typer.Exit(EXIT_CODES[done.verdict])
