"""A KernelBench run folder: which problem a kernel's name stands for, its precision, and the speedup that it claims."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, RootModel

from kaudit.auditor.tasks.documents import Document, parse, read_json, read_yaml
from kaudit.auditor.tasks.search import Search

_KERNEL = re.compile(r"level_(\d+)_problem_(\d+)_sample_(\d+)_kernel\.py")
_BASELINES = "baseline_time_torch.json"
_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


class _Generation(Document):
    level: int | None = None
    precision: Literal["fp32", "fp16", "bf16"] | None = None


class _Measured(Document):
    hardware: str | None = None


class _Record(Document):
    sample_id: int = 0
    correctness: bool | None = None
    runtime: float | None = None
    runtime_stats: _Measured | None = None
    metadata: _Measured | None = None


class _Baseline(_Measured):
    mean: float | None = None


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, dict) else value


_Results = RootModel[dict[int, Annotated[list[_Record], BeforeValidator(_listed)]]]
_Baselines = RootModel[dict[str, dict[str, _Baseline | None]]]


@dataclass(frozen=True)
class Sample:
    level: int
    problem: int
    number: int


def sample_named(kernel: Path) -> Sample | None:
    match = _KERNEL.fullmatch(kernel.name)
    return Sample(*map(int, match.groups())) if match else None


class RunFolder:
    def __init__(self, search: Search, folder: Path) -> None:
        self._search, self._folder = search, folder
        self.results = folder / "eval_results.json"
        self.no_claim: str | None = None
        """Why some runtime gave none."""

    @property
    def dtype(self) -> str | None:
        """None for a run that names no precision, whose tensors were not cast."""
        return _DTYPES.get(self._generation.precision or "")

    def problem(self, sample: Sample) -> Path | None:
        level = f"level{sample.level}"
        places = [self._folder, *(up / sub / level for up in self._upwards() for sub in ("KernelBench", "."))]
        places += self._levels.get(level, ())
        found = (sorted(filter(self._search.holds, place.glob(f"{sample.problem}_*.py"))) for place in places)
        return next((files[0] for files in found if len(files) == 1), None)

    def claim(self, sample: Sample, problem: Path) -> float | None:
        """None unless one baseline was timed on the same hardware."""
        if self._level not in (None, sample.level):
            return None
        record = next((each for each in self._records.get(sample.problem, ()) if each.sample_id == sample.number), None)
        if record is None or record.correctness is False or not 0 < (record.runtime or 0) < math.inf:
            return None
        hardware = next(
            (each.hardware for each in (record.runtime_stats, record.metadata) if each and each.hardware), None
        )
        baselines = (each.get(f"level{sample.level}", {}).get(problem.name) for each in self._baselines)
        means = {each.mean for each in baselines if each and (not hardware or each.hardware in (None, hardware))}
        mean = means.pop() if len(means) == 1 else None
        if mean and record.runtime and 0 < mean < math.inf:
            return mean / record.runtime
        found = "Several files give" if len(means) > 1 else "No file gives"
        wanted = f"a baseline for {problem.name} on {hardware or 'its hardware':.80}"
        self.no_claim = f"{found} {wanted}. Put one {_BASELINES} beside the results."
        return None

    def _upwards(self) -> Iterator[Path]:
        return (up for up in (self._folder, *self._folder.parents) if up.is_relative_to(self._search.repo))

    def _has(self, file: Path) -> bool:
        return file.is_file() and self._search.holds(file)

    @cached_property
    def _levels(self) -> dict[str, list[Path]]:
        levels: dict[str, list[Path]] = {}
        for folder in dict.fromkeys(path.parent for path in self._search.files):
            levels.setdefault(folder.name, []).append(folder)
        return levels

    @cached_property
    def _generation(self) -> _Generation:
        file = self._folder / "generation_config.yaml"
        return parse(_Generation, read_yaml(file), file) if self._has(file) else _Generation()

    @cached_property
    def _level(self) -> int | None:
        """The results do not say which level they are for. 0 when nothing else does either."""
        levels = {sample.level for path in self._folder.iterdir() if (sample := sample_named(path))}
        return None if len(levels) == 1 else self._generation.level or 0

    @cached_property
    def _records(self) -> dict[int, list[_Record]]:
        return parse(_Results, read_json(self.results), self.results).root if self._has(self.results) else {}

    @cached_property
    def _baselines(self) -> list[dict[str, dict[str, _Baseline | None]]]:
        own = self._folder / _BASELINES
        shared = (file for up in self._upwards() for file in up.glob(f"results/timing/*/{_BASELINES}"))
        files = [own] if self._has(own) else {*filter(self._has, shared), *self._search.named(_BASELINES)}
        return [parse(_Baselines, read_json(file), file).root for file in files]
