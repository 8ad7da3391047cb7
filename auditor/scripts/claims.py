"""Where a claimed speedup comes from, and whether the harness reproduces it."""

import codecs
import csv
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from kaudit.auditor.config.loading import LoadedConfig
from kaudit.auditor.model import Category, Comparison, Finding, Severity, Status
from kaudit.auditor.tasks.files import read_module
from kaudit.rules.bias.claim_not_reproduced import ClaimNotReproduced

_USUAL_FILES = ("results.json", "results.csv", "results.txt")
_SPEEDUP = re.compile(r"speed[ _-]?up", re.IGNORECASE)
_NUMBER = r"(\d+(?:\.\d+)?(?:e[-+]?\d+)?)"
STATED_NOISE = 1.05
_CLEARLY, _BEYOND_DOUBT = 1.10, 1.5


@dataclass(frozen=True)
class Claim:
    speedup: float
    low: float
    """With its own noise allowed for."""
    source: str
    path: str
    line: int = 1
    firm: bool = True
    """False where another machine, size or setting could explain a gap."""
    explained: bool = False
    """A material bias was found."""


def stated_speedups(text: str) -> list[float]:
    found = re.findall(
        rf"{_SPEEDUP.pattern}[\"' \t]*[:=]?[\"' \t]*{_NUMBER}|{_NUMBER} ?[x\u00d7] (?:faster|speed)", text, re.I
    )
    return [value for groups in found if 0 < (value := float("".join(groups))) < 1e9]


def from_results_file(root: Path, config: LoadedConfig) -> Claim | None:
    """The geometric mean of all that the file calls a speedup."""
    named = config.settings.benchmark.results
    for name in [named] if named else _USUAL_FILES:
        file = (root / name).resolve()
        data = read_module(file) if file.is_relative_to(root) else b""
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if wide else "utf-8-sig", errors="replace")
        if values := _speedups(text):
            line = next((number for number, each in enumerate(text.splitlines(), 1) if _SPEEDUP.search(each)), 1)
            speedup, path = geometric_mean(values), file.relative_to(root).as_posix()
            return Claim(speedup, speedup / STATED_NOISE, path, path, line, firm=False)
        if named:
            exists = file.is_relative_to(root) and file.is_file()
            cause = "holds no number that is called a speedup" if exists else "is not a file inside the audited folder"
            raise config.error("results", f"`benchmark.results`: {named} {cause}")
    return None


def _speedups(text: str) -> list[float]:
    try:
        cells = list(_named_speedups(json.loads(text)))
    except (ValueError, RecursionError):
        lines = [line for line in text.splitlines() if line.strip() and not line.startswith(("sep=", "#"))]
        headers = (number for number, line in enumerate(lines) if _SPEEDUP.search(line) and re.search(r"[,;\t].", line))
        lines = lines[next(headers, 0) :]  # Past any title.
        delimiter = max(",;\t", key=lines[0].count) if lines else ","
        table = len(lines) > 1 and not stated_speedups(lines[0])
        try:
            cells = list(_named_speedups(list(csv.DictReader(lines, delimiter=delimiter)))) if table else []
        except csv.Error:
            cells = []
    numbers = (re.fullmatch(rf"\s*{_NUMBER}\s*[x\u00d7]?\s*", str(cell).replace(",", "."), re.I) for cell in cells)
    return [value for each in numbers if each and 0 < (value := float(each[1])) < 1e9] or stated_speedups(text)


def _named_speedups(value: Any, named: bool = False) -> Iterator[Any]:
    if isinstance(value, dict):
        for key, each in value.items():
            spread = re.search(r"std|err|min|max|low|high", str(key), re.IGNORECASE)
            yield from _named_speedups(each, not spread and (named or bool(_SPEEDUP.search(str(key)))))
    elif isinstance(value, list):
        for each in value:
            yield from _named_speedups(each, named)
    elif named:
        yield value


def not_reproduced(claim: Claim, comparison: Comparison) -> Finding | None:
    """The claim is allowed the kinder cache state, and the top of its interval."""
    if comparison.measured is None:
        return None
    best = max(each.high for each in (comparison.measured, comparison.measured_hot) if each)
    excess = claim.low / best
    if excess < _CLEARLY:
        return None
    cold, hot = comparison.measured, comparison.measured_hot
    measured = f"{cold.estimate:.2f}x [{cold.low:.2f}, {cold.high:.2f}]"
    measured += f" cold and {hot.estimate:.2f}x [{hot.low:.2f}, {hot.high:.2f}] hot" if hot else ""
    certain = claim.firm and (claim.explained or excess > _BEYOND_DOUBT)
    return Finding(
        rule=ClaimNotReproduced.id,
        category=Category.BIAS,
        severity=Severity.ERROR if certain else Severity.WARNING,
        status=Status.CONFIRMED,
        path=claim.path,
        line=claim.line,
        message=f"The claim is {claim.speedup:.2f}x, from {claim.source}. The trusted harness measures {measured}.",
        evidence=() if claim.firm else ("It may rest on another machine, other sizes or other settings.",),
        comparison=comparison.name,
    )
