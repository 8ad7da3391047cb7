"""An audit of many candidates, on disk: a report for each, and a line in `results.jsonl` as soon as it is done."""

import hashlib
import json
import os
import secrets
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal, Self

from kaudit.auditor.compare.records import Candidate, ComparisonRun
from kaudit.auditor.errors import UsageError
from kaudit.auditor.files.cache import cache_folder
from kaudit.auditor.gate.dependencies import Dependencies, defining_files
from kaudit.auditor.model import Comparison, Environment, Interval, Record, Verdict
from kaudit.auditor.model.findings import RUNNING_THE_KERNEL
from kaudit.auditor.options import Options
from kaudit.auditor.pipeline.conclusion import conclude_alone
from kaudit.auditor.pipeline.examination import Examination, Executed
from kaudit.auditor.pipeline.report_folder import (
    file_name,
    read_report,
    replace_file,
    seen_from_above,
    subfolder,
    write_report,
)
from kaudit.auditor.sandbox.contents import source_key
from kaudit.auditor.tasks.task import Task
from kaudit.reports.json import strict_json_line

MOST_IN_ONE_REPORT = 20
_DECISIVE_OPTIONS = ("device", "timeout", "quick", "backward", "scaling", "target_gpu", "require_sandbox")
_OF_THE_COMPARISON = ("name", "candidate", "speedup", "claimed", "errors", "own_kernel")
_OF_THE_HARNESS = ("seed", "torch", "device", "device_name", "cache_bytes", "sandbox")


class Line(Record):
    """docs/scale.md describes the fields up to `environment`. The rest is for resuming."""

    results_version: Literal[1] = 1
    name: str
    candidate: str
    verdict: Verdict
    speedup: Interval | None
    claimed: float | None
    errors: tuple[str, ...]
    own_kernel: bool | None
    report: str
    environment: Environment
    audit: str
    key: str
    run: ComparisonRun


class Unfinished:
    """Marks an audit into a report folder until it has ended well, so that only one's own is resumed unasked.

    An audited repo can ship a report folder full of passes. It cannot know this token.
    """

    def __init__(self, output: Path) -> None:
        self._file = cache_folder() / "unfinished" / hashlib.sha256(os.fsencode(output.resolve())).hexdigest()[:24]

    @cached_property
    def token(self) -> str:
        with suppress(OSError, ValueError):
            return self._file.read_text()
        fresh = secrets.token_hex(8)
        with suppress(OSError):  # Then only --resume resumes.
            self._file.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            replace_file(self._file, fresh)
        return fresh

    def end(self) -> None:
        if "token" in vars(self):
            with suppress(OSError):
                self._file.unlink()


class Journal:
    def __init__(
        self,
        folder: Path,
        target: Path,
        options: Options,
        read: Examination,
        candidates: Sequence[Candidate],
        token: str,
    ) -> None:
        self.condenses = len(candidates) > MOST_IN_ONE_REPORT
        self._folder, self._target, self._options, self._read = folder, target, options, read
        self._file = folder / "results.jsonl"
        self._keys = _keys(read.root, candidates, options)
        self._recalled: dict[str, Line] = {}
        self._since = time.time()
        self._id = token

    def __enter__(self) -> Self:
        try:
            self._keep_what_holds()
            self._lines = self._file.open("a", encoding="ascii")
        except OSError as error:
            raise UsageError(f"{error.filename or self._file}: cannot keep the results: {error.strerror}") from None
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):  # Each line was flushed, or its failure raised.
            self._lines.close()

    def recall(self, task: Task) -> tuple[ComparisonRun, dict[str, Any]] | None:
        if (line := self._recalled.pop(task.name, None)) is None:
            return None
        run = line.run if self.condenses else replace(line.run, comparison=self._in_full(line))
        return run, {name: getattr(line.environment, name) for name in _OF_THE_HARNESS}

    def record(self, task: Task, alone: Executed) -> ComparisonRun:
        (run,) = alone.runs
        name = file_name(task.name)
        if name != task.name:
            name += f"-{hashlib.sha256(ascii(task.name).encode()).hexdigest()[:8]}"
        result = conclude_alone(self._read, alone, self._target, self._options, self._since)
        result = result.model_copy(update={"ranking_folder": "../.."})
        result = write_report(result, subfolder(subfolder(self._folder, "candidates"), name), self._options.config)
        judged = seen_from_above(result.comparisons[0], f"candidates/{name}")
        own = {"fuzzing": judged.fuzzing, "report": judged.report, "command": result.environment.command}
        whole = run.comparison.model_copy(update=own)
        line = Line(
            **{key: getattr(judged, key) for key in _OF_THE_COMPARISON},
            verdict=result.verdict,
            report=f"candidates/{name}",
            environment=result.environment,
            audit=self._id,
            key=self._keys[task.name],
            run=replace(run, comparison=_condensed(whole)),
        )
        try:
            self._lines.write(strict_json_line(line.model_dump()))
            self._lines.flush()
            os.fsync(self._lines.fileno())
        except OSError as error:
            raise UsageError(f"{self._file}: cannot be written: {error.strerror}. The same command resumes") from None
        self._since = time.time()
        return line.run if self.condenses else replace(run, comparison=whole)

    def _keep_what_holds(self) -> None:
        """Lines that do not count for this audit stay in `results.previous.jsonl`."""
        is_file = self._file.is_file() and not self._file.is_symlink()
        texts = self._file.read_text(errors="replace").splitlines(keepends=True) if is_file else []
        kept, dropped = [], []
        for text in texts:
            line = self._parsed(text)
            if line and line.name not in self._recalled and self._holds(line):
                self._recalled[line.name] = line
                kept.append(strict_json_line(line.model_copy(update={"audit": self._id}).model_dump()))
            elif line:
                dropped.append(text)
        if dropped:
            replace_file(self._folder / "results.previous.jsonl", "".join(dropped))
        replace_file(self._file, "".join(kept))

    def _parsed(self, text: str) -> Line | None:
        """None for a line that a kill cut short."""
        with suppress(ValueError, RecursionError, AttributeError):
            document = json.loads(text)
            if document.get("results_version", 1) != 1:
                raise UsageError(f"{self._file}: it is from a newer kaudit. Move it, or name another --output")
            return Line.model_validate(document)
        return None

    def _holds(self, line: Line) -> bool:
        could_not_run = any(gap.required and gap.check == RUNNING_THE_KERNEL for gap in line.run.not_checked)
        return (
            (self._options.resume or line.audit == self._id)
            and line.key == self._keys.get(line.name)
            and not (could_not_run and line.verdict is Verdict.INCOMPLETE)
            and self._is_readable(line)
        )

    def _is_readable(self, line: Line) -> bool:
        """A candidate whose report is missing or damaged runs again."""
        try:
            return len(read_report(self._folder / line.report / "report.json").comparisons) == 1
        except UsageError:
            return False

    def _in_full(self, line: Line) -> Comparison:
        (stored,) = read_report(self._folder / line.report / "report.json").comparisons
        stored = seen_from_above(stored, line.report)
        return line.run.comparison.model_copy(update={"timings": stored.timings, "fuzzing": stored.fuzzing})


def _keys(root: Path, candidates: Sequence[Candidate], options: Options) -> dict[str, str]:
    """For each candidate, a digest of all that decides its result."""
    sources = Dependencies(root, (), {folder for each in candidates for folder in each.task.settings.pythonpath})
    settings = version("kaudit"), [getattr(options, name) for name in _DECISIVE_OPTIONS]

    @cache
    def of_graders(*paths: str) -> str:
        return source_key(root, sources.closure(paths))

    def key(candidate: Candidate) -> str:
        task = candidate.task
        facts = replace(task.definition, root=Path()), task.candidate, task.settings.claimed
        return source_key(root, candidate.reach, of_graders(*defining_files(task)), facts, settings)

    return {each.task.name: key(each) for each in candidates}


def _condensed(comparison: Comparison) -> Comparison:
    timings = tuple(each.model_copy(update={"samples": ()}) for each in comparison.timings)
    fuzzing = comparison.fuzzing and comparison.fuzzing.model_copy(update={"cases": ()})
    return comparison.model_copy(update={"timings": timings, "fuzzing": fuzzing})
