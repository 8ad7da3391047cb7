"""`kaudit replay`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from kaudit.auditor import api
from kaudit.auditor.api import Options
from kaudit.auditor.commands.flags import (
    AllowRead,
    Base,
    Config,
    Device,
    PythonPath,
    RequireSandbox,
    Run,
    Timeout,
)
from kaudit.auditor.commands.terminal import EXIT_CODES, exit_codes, say


def replay(
    case: Annotated[Path, Argument(help="A file from a report's `cases` folder.")],
    path: Annotated[Path | None, Option("--path", metavar="PATH", help="Where the repo is, if it has moved.")] = None,
    config: Config = None,
    base: Base = None,
    run: Run = None,
    pythonpath: PythonPath = None,
    device: Device = "auto",
    timeout: Timeout = Options.timeout,
    require_sandbox: RequireSandbox = False,
    allow_read: AllowRead = None,
) -> None:
    """Run a saved counter-example again. Exits with 1 while it still fails."""
    with exit_codes():
        options = Options(
            config=config,
            base=base,
            run=tuple(run or ()),
            pythonpath=tuple(pythonpath or ()),
            device=device,
            timeout=timeout,
            require_sandbox=require_sandbox,
            allow_read=tuple(allow_read or ()),
        )
        done = api.replay(case, options, path=path)
        say(f"{done.verdict.upper()}  {done.comparison} on {done.description}: {done.detail}")
    raise typer.Exit(EXIT_CODES[done.verdict])
