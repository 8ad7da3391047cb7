"""`kaudit fix`."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from kaudit.auditor.commands import flags
from kaudit.auditor.commands.terminal import say, showing_progress, write
from kaudit.auditor.errors import UsageError
from kaudit.auditor.files.writing import replace_atomically
from kaudit.auditor.options import Options
from kaudit.auditor.repair import diffs
from kaudit.auditor.repair.patches import path_in_repo
from kaudit.reports.escaping import defuse_commands, visible


def fix(
    path: Annotated[Path, Argument(help="A kernel repo, or one benchmark script.")] = Path(),
    diff: Annotated[bool, Option("--diff", help="Print a patch for `git apply`, and change no file.")] = False,
    unsafe_fixes: Annotated[
        bool, Option("--unsafe-fixes", help="Also apply fixes that change what is computed or compared.")
    ] = False,
    static_only: flags.StaticOnly = False,
    select: flags.Select = None,
    ignore: flags.Ignore = None,
    config: flags.Config = None,
    device: flags.Device = Options.device,
    seed: flags.Seed = None,
    timeout: flags.Timeout = Options.timeout,
    quick: flags.Quick = False,
    no_cache: flags.NoCache = False,
    require_sandbox: flags.RequireSandbox = False,
    allow_read: flags.AllowRead = None,
    pythonpath: flags.PythonPath = None,
    run: flags.Run = None,
    only: flags.Only = None,
    budget: flags.Budget = None,
    target_gpu: flags.TargetGpu = None,
    baseline: flags.Baseline = None,
) -> None:
    """Repair the biases of benchmark scripts, and audit them again. This executes their code, unless --static-only."""
    options = flags.options_from(locals(), use_cache=not no_cache)
    # These import libcst, which is slow to load.
    from kaudit.auditor.commands import fix_summary
    from kaudit.auditor.pipeline import fixing

    with showing_progress() as progress:
        done = fixing.fix(path, options, progress, unsafe=unsafe_fixes)
    left_alone = [f"{name} changed while it was audited" for name in done.stale]
    for name, (before, after) in sorted(done.files.items()):
        if diff:
            _print_diff(path_in_repo(done.before, name), before, after)
        elif problem := _edit(done.root / name, before, after):
            left_alone.append(f"{name} {problem}")
            done.repairs = [each for each in done.repairs if each.path != name]
    for line in fix_summary.repairs(done, "would fix" if diff else "fixed"):
        say(line, error=diff)
    if left_alone:
        raise UsageError(f"not fixed: {'; '.join(left_alone)}")
    for line in (*fix_summary.verification(done), *fix_summary.rest(done)):
        say(line, error=diff)
    raise typer.Exit(int(any(each.fails for each in done.remaining)))


def _edit(file: Path, before: bytes, after: bytes) -> str | None:
    """Returns why it could not."""
    try:
        if file.exists() and not os.access(file, os.W_OK):
            return "is read-only"
        return None if replace_atomically(file, after, only_if=before) else "changed since it was read"
    except OSError as error:
        return f"cannot be written: {error.strerror}"


def _print_diff(path: str, before: bytes, after: bytes) -> None:
    patch = diffs.unified(path, before, after)
    text = patch.decode(errors="replace").replace("\r\n", "\n")
    shown = defuse_commands(visible(text, keep="\n\t\f\ufeff"))
    if sys.stdout.isatty():
        write(shown)
    else:
        # git needs the file's own bytes, and no terminal or CI runner may obey them.
        write(patch if shown == text else diffs.binary(path, before, after))
