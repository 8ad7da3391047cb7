"""All that kaudit prints, and its exit codes."""

import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import StrEnum
from functools import partial
from pathlib import Path

import typer

from kaudit.auditor.api import Result, UsageError, Verdict
from kaudit.reports.escaping import defuse_commands, defuse_markup, visible
from kaudit.reports.github import render_github
from kaudit.reports.html import render_html, render_index
from kaudit.reports.json import render_json
from kaudit.reports.junit import render_junit
from kaudit.reports.markdown import render_markdown
from kaudit.reports.sarif import render_sarif
from kaudit.reports.text import render_text
from kaudit.rules.registry import all_rules

EXIT_CODES = {Verdict.PASS: 0, Verdict.FAIL: 1, Verdict.INCOMPLETE: 3}
_BAD_USAGE_OR_FAULT = 2
_INTERRUPTED = 130


class Format(StrEnum):
    TEXT = "text"
    JSON = "json"
    SARIF = "sarif"
    GITHUB = "github"
    MARKDOWN = "markdown"
    JUNIT = "junit"
    HTML = "html"
    INDEX = "index"


def print_result(result: Result, output_format: Format, page: Path | None) -> None:
    color = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    index = page and page.with_name("index.html")
    ranking = str(index) if index and len(result.comparisons) > 1 and index.is_file() else None
    text = partial(render_text, report_path=str(page) if page else None, index_path=ranking, color=color)
    writers: dict[Format, Callable[[Result], str]] = {
        Format.TEXT: text,
        Format.JSON: render_json,
        Format.SARIF: lambda result: render_sarif(result, {rule.id: rule for rule in all_rules()}),
        Format.GITHUB: lambda result: render_github(result) + text(result),
        Format.MARKDOWN: render_markdown,
        Format.JUNIT: render_junit,
        Format.HTML: lambda result: defuse_markup(render_html(result)),
        Format.INDEX: lambda result: defuse_markup(render_index(result)),
    }
    write(writers[output_format](result))


def say(line: str, *, error: bool = False) -> None:
    (sys.stderr.write if error else write)(defuse_commands(visible(line)) + "\n")


def write(text: str | bytes) -> None:
    try:
        if isinstance(text, bytes):
            sys.stdout.buffer.write(text)
        else:
            sys.stdout.write(text)
        sys.stdout.flush()
    except OSError as error:
        # Python flushes again when it exits, and would turn that failure into the exit code.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):  # A reader such as `head` has what it wants.
            say(f"kaudit: cannot write to stdout: {error.strerror}", error=True)
            raise typer.Exit(_BAD_USAGE_OR_FAULT) from None


@contextmanager
def showing_progress() -> Iterator[Callable[[str], None]]:
    if not sys.stderr.isatty():
        start = time.monotonic()
        yield lambda step: say(f"[{time.monotonic() - start:5.1f} s] {step}", error=True)
        return
    from rich.console import Console
    from rich.text import Text

    # A slow spinner, since its thread shares the judge's process while the clock runs.
    with Console(stderr=True).status("", refresh_per_second=2) as status:
        yield lambda step: status.update(Text(visible(step)))


@contextmanager
def exit_codes() -> Iterator[None]:
    """Wraps every subcommand, and turns an exception into one line on stderr and an exit code."""
    try:
        yield
    except typer.Exit:
        raise
    except UsageError as error:
        say(f"kaudit: {error}", error=True)
        raise typer.Exit(_BAD_USAGE_OR_FAULT) from None
    except KeyboardInterrupt:
        say(
            "kaudit: interrupted; there is no verdict. A report that was asked for holds what was found so far.",
            error=True,
        )
        raise typer.Exit(_INTERRUPTED) from None
    except Exception as error:
        # Python's own exit code for this is 1, which would read as "the kernel failed".
        if os.environ.get("KAUDIT_DEBUG"):
            traceback.print_exc()
        cause = f"{type(error).__name__}: {error}"
        say(f"kaudit: internal error, not the kernel's fault: {cause}. KAUDIT_DEBUG=1 shows where.", error=True)
        raise typer.Exit(_BAD_USAGE_OR_FAULT) from None
