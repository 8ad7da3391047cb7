"""The command line. Only this module prints or exits."""

import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import StrEnum
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from kaudit.auditor import api
from kaudit.auditor.api import Options, Result, UsageError, Verdict
from kaudit.auditor.combining import combine
from kaudit.auditor.config.callables import config_for
from kaudit.auditor.doctor import examine
from kaudit.auditor.report_folder import prepare_folder, read_report, write_baseline
from kaudit.auditor.survey import initialise, listing
from kaudit.reports.escaping import defuse_commands, defuse_markup, visible
from kaudit.reports.figures import count
from kaudit.reports.github import render_github
from kaudit.reports.html import render_html, render_index
from kaudit.reports.json import render_json
from kaudit.reports.junit import render_junit
from kaudit.reports.markdown import render_markdown
from kaudit.reports.sarif import RuleText, render_sarif
from kaudit.reports.schema import render_schema
from kaudit.reports.text import render_text
from kaudit.rules.base import Rule
from kaudit.rules.registry import all_rules, find_rule

_EXIT_CODES = {Verdict.PASS: 0, Verdict.FAIL: 1, Verdict.INCOMPLETE: 3}
_BAD_USAGE_OR_FAULT = 2
_INTERRUPTED = 130

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


class Format(StrEnum):
    TEXT = "text"
    JSON = "json"
    SARIF = "sarif"
    GITHUB = "github"
    MARKDOWN = "markdown"
    JUNIT = "junit"
    HTML = "html"
    INDEX = "index"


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


def _show_version(wanted: bool) -> None:
    if wanted:
        _say(f"kaudit {version('kaudit')}")
        raise typer.Exit


@app.callback()
def _kaudit(
    _: Annotated[bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version.")] = False,
) -> None:
    """Is this kernel's speedup real?

    Exit codes: 0 pass, 1 fail, 2 bad usage or a fault of kaudit's, 3 incomplete.
    """


@app.command()
def check(
    path: Annotated[Path, Argument(help="A kernel repo, or one file of it.")] = Path(),
    static_only: Annotated[bool, Option("--static-only", help="Read the source, and execute nothing.")] = False,
    output_format: Stdout = Format.TEXT,
    output: Output = Path("kaudit-report"),
    no_report: NoReport = False,
    config: Config = None,
    devices: Devices = None,
    seed: Seed = None,
    timeout: Timeout = Options.timeout,
    quick: Quick = False,
    no_cache: Annotated[bool, Option("--no-cache", help="Neither use nor keep scans and builds.")] = False,
    require_sandbox: RequireSandbox = False,
    allow_read: AllowRead = None,
    pythonpath: PythonPath = None,
    no_scripts: Annotated[bool, Option("--no-scripts", help="Read the benchmark scripts, but run none.")] = False,
    run: Run = None,
    claimed: Annotated[float | None, Option(metavar="RATIO", help="The speedup that the author states.")] = None,
    only: Only = None,
    budget: Annotated[float | None, Option(metavar="SECONDS", help="The limit for all that is run.")] = None,
    target_gpu: Annotated[str | None, Option(metavar="NAME", help="The card to model without one: H100.")] = None,
    list_only: Annotated[bool, Option("--list", help="Name what would be run, and run nothing.")] = False,
    base: Base = None,
    regression: Annotated[
        str, Option(metavar="report|fail|skip", help="With --base: time each kernel against its old self.")
    ] = Options.regression,
    baseline: Annotated[Path | None, Option(metavar="FILE", help="Accepted findings, from `kaudit accept`.")] = None,
    min_speedup: Annotated[
        float | None, Option(metavar="RATIO", help="Fail unless each whole interval reaches this.")
    ] = None,
    fail_on: Annotated[str, Option(metavar="error|warning|note", help="The mildest finding that fails.")] = "error",
    allow_incomplete: Annotated[bool, Option("--allow-incomplete", help="Exit with 0 instead of 3.")] = False,
    backward: Backward = False,
    no_scaling: Annotated[bool, Option("--no-scaling", help="Never scale a task down to fit.")] = False,
    resume: Annotated[bool, Option("--resume", help="Trust the results that --output already holds.")] = False,
    ray: Annotated[str | None, Option(metavar="ADDRESS", help="Run the kernels on this Ray cluster.")] = None,
    ray_cores: Annotated[int | None, Option(metavar="N", help="With --ray: the cores of one audit.")] = None,
) -> None:
    """Audit a kernel repo. This executes its code, unless --static-only is given."""
    with _exit_codes():
        options = Options(
            static_only=static_only,
            config=config,
            output=None if no_report else output,
            device=",".join(devices or ["auto"]),
            seed=seed,
            timeout=timeout,
            quick=quick,
            use_cache=not no_cache,
            require_sandbox=require_sandbox,
            allow_read=tuple(allow_read or ()),
            pythonpath=tuple(pythonpath or ()),
            scripts=not no_scripts,
            run=tuple(run or ()),
            claimed=claimed,
            only=tuple(only or ()),
            budget=budget,
            target_gpu=target_gpu,
            base=base,
            regression=regression,
            baseline=baseline,
            min_speedup=min_speedup,
            fail_on=fail_on,
            allow_incomplete=allow_incomplete,
            backward=backward,
            scaling=not no_scaling,
            resume=resume,
            ray=ray,
            ray_cores=ray_cores,
        )
        if list_only:
            for line in listing(path, options):
                _say(line)
            return
        with _progress() as progress:
            result = api.check(path, options, progress=progress)
        _print(result, output_format, None if no_report else output / "report.html")
    excused = allow_incomplete and result.verdict is Verdict.INCOMPLETE
    raise typer.Exit(0 if excused else _EXIT_CODES[result.verdict])


@app.command()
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
    with _exit_codes():
        entries = {"reference": reference, "candidate": candidate} | ({"inputs": inputs} if inputs else {})
        if folder := None if no_report else output:
            prepare_folder(folder)
        with config_for(entries, pythonpath or [], folder) as (target, config), _progress() as progress:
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
        _print(result, output_format, folder and folder / "report.html")
    raise typer.Exit(_EXIT_CODES[result.verdict])


@app.command()
def report(
    stored: Annotated[list[Path] | None, Argument(help="A report.json or its folder; one for each device.")] = None,
    output_format: Stdout = Format.TEXT,
) -> None:
    """Print stored reports in any format, side by side. Nothing is run, and the exit code is not the verdict's."""
    with _exit_codes():
        paths = stored or [Path("kaudit-report")]
        parts = [(read_report(path), path if path.is_dir() else path.parent) for path in paths]
        if len(parts) > 1:
            _print(combine([(result, os.path.relpath(folder)) for result, folder in parts]), output_format, None)
        else:
            page = parts[0][1] / "report.html"
            _print(parts[0][0], output_format, page if page.is_file() else None)


@app.command()
def schema() -> None:
    """Print the JSON Schema of report.json."""
    sys.stdout.write(render_schema())


@app.command()
def accept(
    reason: Annotated[str, Option(metavar="TEXT", help="Why. Every later report shows it.")],
    stored: Stored = Path("kaudit-report"),
    baseline: Annotated[Path, Option(metavar="FILE", help="The file to write.")] = Path("kaudit-baseline.json"),
    prune: Annotated[bool, Option("--prune", help="Drop the entries that this report does not have.")] = False,
) -> None:
    """Add a report's errors and warnings to a baseline file, for `check --baseline`."""
    with _exit_codes():
        _say(
            f"{baseline} holds {count(write_baseline(read_report(stored), baseline, reason, prune=prune), 'finding')}."
        )


@app.command()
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
    with _exit_codes():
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
        _say(f"{done.verdict.upper()}  {done.comparison} on {done.description}: {done.detail}")
    raise typer.Exit(_EXIT_CODES[done.verdict])


@app.command()
def init(
    path: Annotated[Path, Argument(help="A kernel repo.")] = Path(),
    static_only: Annotated[bool, Option("--static-only", help="Propose from the source, and run no script.")] = False,
    only: Only = None,
    run: Run = None,
    device: Device = "auto",
    timeout: Timeout = Options.timeout,
) -> None:
    """Write a kaudit.toml from the repo's benchmark scripts and tests. This executes the scripts."""
    with _exit_codes(), _progress() as progress:
        options = Options(
            static_only=static_only, only=tuple(only or ()), run=tuple(run or ()), device=device, timeout=timeout
        )
        lines = initialise(path, options, progress)
    for line in lines:
        _say(line)


@app.command()
def rules() -> None:
    """List the rules."""
    width = max(len(rule.id) for rule in all_rules())
    for rule in all_rules():
        _say(f"{rule.id:<{width}}  {rule.category:<9}  {rule.severity:<7}  {rule.summary}")


@app.command()
def explain(rule: Annotated[str, Argument(help="A rule's id, such as partial-cache-flush.")]) -> None:
    """Say what a rule finds, why it matters, and how to fix it."""
    with _exit_codes():
        sys.stdout.write(find_rule(rule).explanation)


@app.command()
def doctor(device: Device = "auto") -> None:
    """Check what this machine can audit. Exits with 3 if it cannot run kernels."""
    with _exit_codes():
        checks = list(examine(Options(device=device)))
    for each in checks:
        _say(f"{'ok' if each.ok else 'NO':<4}{each.name:<24}{each.detail}")
    if any(each.required and not each.ok for each in checks):
        raise typer.Exit(_EXIT_CODES[Verdict.INCOMPLETE])


def _print(result: Result, output_format: Format, page: Path | None) -> None:
    color = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    index = page and page.with_name("index.html")
    ranking = str(index) if index and len(result.comparisons) > 1 and index.is_file() else None
    text = partial(render_text, report_path=str(page) if page else None, index_path=ranking, color=color)
    writers: dict[Format, Callable[[Result], str]] = {
        Format.TEXT: text,
        Format.JSON: render_json,
        Format.SARIF: lambda result: render_sarif(result, {rule.id: _rule_text(rule) for rule in all_rules()}),
        Format.GITHUB: lambda result: render_github(result) + text(result),
        Format.MARKDOWN: render_markdown,
        Format.JUNIT: render_junit,
        Format.HTML: lambda result: defuse_markup(render_html(result)),
        Format.INDEX: lambda result: defuse_markup(render_index(result)),
    }
    sys.stdout.write(writers[output_format](result))


def _rule_text(rule: Rule) -> RuleText:
    return RuleText(rule.summary, rule.explanation)


def _say(line: str, *, error: bool = False) -> None:
    (sys.stderr if error else sys.stdout).write(defuse_commands(visible(line)) + "\n")


@contextmanager
def _progress() -> Iterator[Callable[[str], None]]:
    if not sys.stderr.isatty():
        start = time.monotonic()
        yield lambda step: _say(f"[{time.monotonic() - start:5.1f} s] {step}", error=True)
        return
    from rich.console import Console
    from rich.text import Text

    # A slow spinner, since its thread shares the judge's process while the clock runs.
    with Console(stderr=True).status("", refresh_per_second=2) as status:
        yield lambda step: status.update(Text(visible(step)))


@contextmanager
def _exit_codes() -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        _say(f"kaudit: {error}", error=True)
        raise typer.Exit(_BAD_USAGE_OR_FAULT) from None
    except KeyboardInterrupt:
        _say(
            "kaudit: interrupted; there is no verdict. A report that was asked for holds what was found so far.",
            error=True,
        )
        raise typer.Exit(_INTERRUPTED) from None
    except Exception as error:
        # Python's own exit code for this is 1, which would read as "the kernel failed".
        if os.environ.get("KAUDIT_DEBUG"):
            traceback.print_exc()
        cause = f"{type(error).__name__}: {error}"
        _say(f"kaudit: internal error, not the kernel's fault: {cause}. KAUDIT_DEBUG=1 shows where.", error=True)
        raise typer.Exit(_BAD_USAGE_OR_FAULT) from None


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for stream in (sys.stdout, sys.stderr):
        if reconfigure := getattr(stream, "reconfigure", None):
            # A report that is redirected to a file must be UTF-8, whatever the locale.
            reconfigure(errors="backslashreplace", encoding=None if stream.isatty() else "utf-8")
    app(prog_name="kaudit")


if __name__ == "__main__":
    main()
