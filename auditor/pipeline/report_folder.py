"""A result on disk: the page, the JSON, each counter-example as a saved case, and the accepted findings."""

import os
import posixpath
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from kaudit.auditor.errors import UsageError
from kaudit.auditor.files.reading import parse_stored, read_text
from kaudit.auditor.fuzz.saved_case import SavedCase
from kaudit.auditor.gate.accepted import read_baseline, with_findings
from kaudit.auditor.ipc.recipe import Recipe
from kaudit.auditor.model import Comparison, CounterExample, Result
from kaudit.reports.html import render_html, render_index
from kaudit.reports.json import render_json

_UNFINISHED = "unfinished"


@contextmanager
def owning(folder: Path) -> Iterator[None]:
    """Keeps other audits out of the folder, and marks its report as outdated until `write_report` replaces that."""
    prepare_folder(folder)
    with ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            with suppress(OSError):  # Not every file system has locks.
                try:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise UsageError(f"{folder}: another audit is writing there. Name another --output") from None
        with _writing(folder):
            if (folder / "report.json").exists():
                replace_file(folder / _UNFINISHED, "An audit has started since report.json was written.\n")
        yield


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"{error.filename or folder}: cannot write the report: {error.strerror}") from None


def prepare_folder(folder: Path) -> None:
    """Before the audit, so that no one waits for a result that cannot be saved."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise UsageError(f"{folder}: cannot write the report there: {cause}") from None


def subfolder(folder: Path, name: str) -> Path:
    """Never by way of a link that an audited repo left in its report folder."""
    if (folder / name).is_symlink():
        (folder / name).unlink()
    prepare_folder(folder / name)
    return folder / name


def file_name(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_]+", "-", name).strip("-")[-60:]


def seen_from_above(comparison: Comparison, folder: str) -> Comparison:
    """A comparison whose report lies in `folder`, for the report that links to it."""
    fuzzing = comparison.fuzzing
    if fuzzing is not None:
        examples = (
            each.model_copy(update={"file": each.file and posixpath.join(folder, each.file)})
            for each in fuzzing.counter_examples
        )
        fuzzing = fuzzing.model_copy(update={"counter_examples": tuple(examples)})
    report = posixpath.normpath(posixpath.join(folder, comparison.report or ""))
    return comparison.model_copy(update={"fuzzing": fuzzing, "report": report})


def write_report(result: Result, folder: Path, config: Path | None = None) -> Result:
    """Returns the result with the saved cases' file names. `config` is a config file that a replay should use."""
    prepare_folder(folder)
    with _writing(folder):
        comparisons = tuple(_with_cases(each, Path(result.target), folder, config) for each in result.comparisons)
        # A candidate's own report links to the ranking, even if the audit ended after that one.
        ranks = len(comparisons) > 1 or any(each.report for each in comparisons)
        ranking_folder = "." if ranks else result.ranking_folder
        result = result.model_copy(update={"comparisons": comparisons, "ranking_folder": ranking_folder})
        replace_file(folder / "report.json", render_json(result))
        replace_file(folder / "report.html", render_html(result))
        if ranks:
            replace_file(folder / "index.html", render_index(result))
        elif (folder / _UNFINISHED).exists():  # It is an earlier audit's.
            (folder / "index.html").unlink(missing_ok=True)
        (folder / _UNFINISHED).unlink(missing_ok=True)
    return result


def read_report(file: Path) -> Result:
    """`file` may also be the report's folder."""
    if file.is_dir() and (file / _UNFINISHED).exists():
        cure = f"Run it again, or name {file / 'report.json'} to read the one before"
        raise UsageError(f"{file}: the last audit into this folder has not written its report. {cure}")
    file = file / "report.json" if file.is_dir() else file
    return parse_stored(Result, read_text(file), file, what="kaudit report", version_key="schema")


def write_baseline(result: Result, file: Path, reason: str, *, prune: bool) -> int:
    """Adds the result's findings to a baseline file, and returns how many that holds."""
    if not reason.strip():
        raise UsageError("--reason is empty; say why these findings are accepted")
    baseline = with_findings(
        read_baseline(file).findings if file.exists() else (), result.findings, reason, prune=prune
    )
    try:
        replace_file(file, baseline.to_json())
    except OSError as error:
        raise UsageError(f"{file}: cannot be written: {error.strerror}") from None
    return len(baseline.findings)


def _with_cases(comparison: Comparison, target: Path, folder: Path, config: Path | None) -> Comparison:
    if comparison.fuzzing is None:
        return comparison
    cases = folder / "cases"

    def save(example: CounterExample) -> CounterExample:
        if example.file is not None:  # The kernel's own report has it.
            return example
        subfolder(folder, "cases")
        case = SavedCase(
            target=os.path.relpath(target.resolve(), cases.resolve()),
            config=os.path.relpath(config.resolve(), cases.resolve()) if config else None,
            comparison=comparison.name,
            shape=example.shape,
            model_seed=example.model_seed,
            recipe=Recipe.model_validate(example.recipe),
            backward=comparison.backward,
        )
        # Named by content, so that a later audit never overwrites a case that someone still needs.
        name = f"{file_name(comparison.name)}-{case.digest()}.json"
        replace_file(cases / name, case.to_json())
        return example.model_copy(update={"file": f"cases/{name}"})

    examples = tuple(map(save, comparison.fuzzing.counter_examples))
    return comparison.model_copy(
        update={"fuzzing": comparison.fuzzing.model_copy(update={"counter_examples": examples})}
    )


def replace_file(path: Path, text: str) -> None:
    """Whole or not at all, and never through a link that an audited repo left in its report folder."""
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with partial.open("x", encoding="utf-8", errors="backslashreplace") as file:
            file.write(text)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
