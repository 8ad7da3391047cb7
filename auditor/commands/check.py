"""`kaudit check`."""

from collections import Counter
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from kaudit.auditor import api
from kaudit.auditor.commands import flags
from kaudit.auditor.commands.terminal import EXIT_CODES, Format, print_result, say, showing_progress
from kaudit.auditor.errors import UsageError
from kaudit.auditor.libraries.finding import find_tests
from kaudit.auditor.model import Verdict
from kaudit.auditor.options import Options
from kaudit.auditor.pipeline.audit import find_tasks
from kaudit.auditor.pipeline.execution import chosen_tasks
from kaudit.auditor.scripts.finding import find_scripts
from kaudit.auditor.tasks.library_tests import file_of


def check(
    path: Annotated[Path, Argument(help="A kernel repo, or one file of it.")] = Path(),
    static_only: flags.StaticOnly = False,
    output_format: flags.Stdout = Format.TEXT,
    output: flags.Output = Path("kaudit-report"),
    no_report: flags.NoReport = False,
    config: flags.Config = None,
    devices: flags.Devices = None,
    seed: flags.Seed = None,
    timeout: flags.Timeout = Options.timeout,
    quick: flags.Quick = False,
    no_cache: flags.NoCache = False,
    require_sandbox: flags.RequireSandbox = False,
    allow_read: flags.AllowRead = None,
    pythonpath: flags.PythonPath = None,
    no_scripts: Annotated[bool, Option("--no-scripts", help="Read the benchmark scripts, but run none.")] = False,
    run: flags.Run = None,
    claimed: Annotated[float | None, Option(metavar="RATIO", help="The speedup that the author states.")] = None,
    only: flags.Only = None,
    budget: flags.Budget = None,
    target_gpu: flags.TargetGpu = None,
    list_only: Annotated[bool, Option("--list", help="Name what would be run, and run nothing.")] = False,
    base: flags.Base = None,
    regression: Annotated[
        str, Option(metavar="report|fail|skip", help="With --base: time each kernel against its old self.")
    ] = Options.regression,
    baseline: flags.Baseline = None,
    select: flags.Select = None,
    ignore: flags.Ignore = None,
    min_speedup: Annotated[
        float | None, Option(metavar="RATIO", help="Fail unless each whole interval reaches this.")
    ] = None,
    fail_on: Annotated[str, Option(metavar="error|warning|note", help="The mildest finding that fails.")] = "error",
    allow_incomplete: Annotated[bool, Option("--allow-incomplete", help="Exit with 0 instead of 3.")] = False,
    backward: flags.Backward = False,
    no_scaling: Annotated[bool, Option("--no-scaling", help="Never scale a task down to fit.")] = False,
    resume: Annotated[bool, Option("--resume", help="Trust the results that --output already holds.")] = False,
    ray: Annotated[str | None, Option(metavar="ADDRESS", help="Run the kernels on this Ray cluster.")] = None,
    ray_cores: Annotated[int | None, Option(metavar="N", help="With --ray: the cores of one audit.")] = None,
) -> None:
    """Audit a kernel repo. This executes its code, unless --static-only is given."""
    options = flags.options_from(
        locals(),
        output=None if no_report else output,
        device=",".join(devices or ["auto"]),
        use_cache=not no_cache,
        scripts=not no_scripts,
        scaling=not no_scaling,
    )
    if list_only:
        for line in _listing(path, options):
            say(line)
    else:
        audit_and_exit(path, options, output_format)


def audit_and_exit(target: Path, options: Options, output_format: Format) -> None:
    with showing_progress() as progress:
        result = api.check(target, options, progress=progress)
    print_result(result, output_format, options.output and options.output / "report.html")
    excused = options.allow_incomplete and result.verdict is Verdict.INCOMPLETE
    raise typer.Exit(0 if excused else EXIT_CODES[result.verdict])


def _listing(target: Path, options: Options) -> list[str]:
    if options.base is not None:
        raise UsageError(
            "--list does not go with --base; --base with --static-only names the tasks that a change spares"
        )
    _, config, tasks, _ = find_tasks(target, options)
    lines = [f"task    {task.name}" for task in chosen_tasks(tasks, options)]
    files = Counter(map(file_of, find_tests(target, config, tasks, options)))
    lines += [f"tests   {path}  ({number:,})" for path, number in files.items()]
    lines += [
        f"script  {each.path}" + f"  ({each.text})" * (each.line != (each.path,))
        for each in find_scripts(target, config, options)
    ]
    return lines or ["There is no task and no benchmark script."]
