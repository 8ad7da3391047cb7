"""The command line. Each subcommand is in `commands/`."""

import atexit
import gc
import signal
import sys
from importlib.metadata import version
from typing import Annotated

import typer
from typer import Option

from kaudit.auditor.commands import check, compare, doctor, fix, init, replay, report, rules
from kaudit.auditor.commands.terminal import exit_codes, say

_OBJECTS_A_COLLECTION = 50_000

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (
    check.check,
    fix.fix,
    compare.compare,
    report.report,
    report.schema,
    report.accept,
    replay.replay,
    init.init,
    rules.rules,
    rules.explain,
    doctor.doctor,
):
    app.command()(exit_codes()(command))


def _show_version(wanted: bool) -> None:
    if wanted:
        say(f"kaudit {version('kaudit')}")
        raise typer.Exit


@app.callback()
def _kaudit(
    _: Annotated[bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version.")] = False,
) -> None:
    """Is this kernel's speedup real?

    Exit codes: 0 pass, 1 fail, 2 bad usage or a fault of kaudit's, 3 incomplete.
    """


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for stream in (sys.stdout, sys.stderr):
        if reconfigure := getattr(stream, "reconfigure", None):
            # A report that is redirected to a file must be UTF-8, whatever the locale.
            reconfigure(errors="backslashreplace", encoding=None if stream.isatty() else "utf-8")
    # Collecting would take a quarter of the time of importing torch and of exiting.
    gc.set_threshold(_OBJECTS_A_COLLECTION)
    atexit.register(gc.freeze)
    app(prog_name="kaudit")


if __name__ == "__main__":
    main()
