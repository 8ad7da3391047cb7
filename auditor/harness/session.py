"""Everything that one comparison starts: scratch copies, sandboxed workers and their buffers."""

import shutil
import tempfile
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from kaudit.auditor.harness import machine
from kaudit.auditor.harness.arm import Arm
from kaudit.auditor.harness.budget import Budget
from kaudit.auditor.harness.devices.base import Device
from kaudit.auditor.harness.launcher import Launcher
from kaudit.auditor.harness.messages import Built, Confined, Done, Peaks, Sizes
from kaudit.auditor.harness.process import CANDIDATE, WorkerProcess
from kaudit.auditor.harness.recycling import release_scratch
from kaudit.auditor.harness.sandbox.policy import worker_environment
from kaudit.auditor.harness.seeds import Seeds
from kaudit.auditor.harness.shared import GrowingBuffer
from kaudit.auditor.harness.source import InputSource
from kaudit.auditor.harness.workspace import Workspace, content_key, copy_files, files_to_copy, place_files, workspace
from kaudit.auditor.options import Options
from kaudit.auditor.tasks.task import Entry, Shape, Task

BASELINE = "baseline"
BUILD = "build"
SIZER = "sizing run"
CHECKER = "task's checker"
_AMPLE = 8


@dataclass(frozen=True)
class Bench:
    """What all comparisons of an audit share."""

    launcher: Launcher
    device: Device
    options: Options
    seed: int
    peaks: dict[str, Peaks] = field(default_factory=dict)
    modelled_gpu: str | None = None
    """Set where workers map `cuda` to the CPU, and answer as this card would."""


def start_worker(
    bench: Bench, role: str, budget: Budget, space: Workspace, task: Task | None = None
) -> tuple[WorkerProcess, dict[str, bool]]:
    """A confined worker in `space`, and the layers that hold it."""
    limit = machine.available_memory() * 3 // 4
    worker = WorkerProcess(bench.launcher, role, budget, limit, space.cache_changed)
    scratch = Path(tempfile.mkdtemp(dir=bench.launcher.scratch))
    worker.on_close = lambda: shutil.rmtree(scratch, ignore_errors=True)
    on_cpu = bench.device.kind == "cpu"
    confined = worker.ask(
        "confine",
        Confined,
        readable=[str(path.resolve()) for path in bench.options.allow_read],
        writable=[str(scratch), str(space.folder)],
        # The CUDA driver reserves far more address space than it uses. There the judge's watch is the only limit.
        memory_limit=limit if on_cpu else None,
        building=role == BUILD,
        env=worker_environment(scratch, space.cache),
    )
    worker.ask(
        "enter",
        Done,
        root=str(space.repo),
        pythonpath=task.settings.pythonpath if task else [],
        env=task.settings.env if task else {},
        device="cpu" if role == BUILD else bench.device.kind,
        modelled_gpu=None if role == BUILD else bench.modelled_gpu,
    )
    return worker, confined.layers


class Session:
    def __init__(self, bench: Bench, task: Task) -> None:
        self.bench = bench
        self.device = bench.device
        self.task = task
        self.budget = Budget(bench.options.timeout)
        self.seeds = Seeds(Seeds(bench.seed).named(task.name))
        self.model_seed = self.seeds.named("model")
        self.copy_weights = task.copies_weights
        """The candidate draws its weights in another order, so it is given the reference's by name."""
        self._workers: list[WorkerProcess] = []
        self._buffers: dict[tuple[str, str], GrowingBuffer] = {}
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._cleanup:
            self.end_workers()

    def prepare(self) -> None:
        """Copy and build the repo. The candidate gets a copy of its own, so that it cannot edit the reference."""
        task, options = self.task, self.bench.options
        files = files_to_copy(task, [options.output.resolve()] if options.output else [])
        key = content_key(task, files, self.device.name)
        self._trusted, self._suspect = (
            self._cleanup.enter_context(
                workspace(
                    f"{key}-{side}",
                    self.bench.launcher.scratch,
                    use_cache=options.use_cache,
                    keep_always=bool(task.settings.build),
                )
            )
            for side in ("trusted", CANDIDATE)
        )
        if not self._trusted.ready:
            copy_files(task.root, files, self._trusted.repo)
            place_files(task, self._trusted.repo)
            if task.settings.build:
                builder = self._start(BUILD)
                for command in task.settings.build:
                    builder.ask("shell", Done, command=command)
                builder.close()
            self._trusted.ready = True
        if not self._suspect.ready:
            shutil.copytree(self._trusted.repo, self._suspect.repo, symlinks=True)
            self._suspect.ready = True

    def inputs(self, shape: Shape) -> InputSource:
        def start() -> tuple[WorkerProcess, dict[str, int]]:
            worker = self._start("input generator")
            return worker, worker.ask(
                "load_generator",
                Sizes,
                entry=asdict(self.task.inputs),
                shape=shape,
                outputs=self.task.settings.outputs,
                constants=self.task.settings.constants,
                constant_seed=self.model_seed,
            ).sizes

        return InputSource(start, self._buffer("input generator", "inputs"))

    def arm(self, role: str, entry: Entry, shape: Shape, variant: str = "plain", varied: Collection[str] = ()) -> Arm:
        """A fresh worker that has loaded `entry`. `varied` names, by fingerprint, parameters to give new values."""
        task, worker = self.task, self._start(role)
        built = worker.ask(
            "load_model",
            Built,
            entry=asdict(entry),
            init_inputs=asdict(task.init_inputs) if task.init_inputs and role not in (SIZER, CHECKER) else None,
            weights_from=asdict(task.reference) if self.copy_weights and role == CANDIDATE else None,
            shape=shape,
            seed=self.model_seed,
            variant=variant,
            varied=list(varied),
            timed=role in (CANDIDATE, BASELINE),
        )
        side = CANDIDATE if role == CANDIDATE else "trusted"
        return Arm(worker, self.device, self._buffer(side, "inputs"), self._buffer(side, "outlet"), built.parameters)

    def peaks(self, dtype: str) -> Peaks:
        if dtype not in self.bench.peaks:
            worker = self._start("peak measurement")
            self.bench.peaks[dtype] = worker.ask("peaks", Peaks, dtype=dtype, cache_bytes=self.device.cache_bytes)
            worker.close()
        return self.bench.peaks[dtype]

    def memory_is_ample(self) -> bool:
        """Whether a candidate had many times what the reference needs. Only then is running out its own fault."""
        trusted = [worker for worker in self._workers if worker.alive and worker.role != CANDIDATE]
        need = max((machine.peak_memory(worker.pid) for worker in trusted), default=0)
        return self.device.kind == "cpu" and _AMPLE * need < self._workers[-1].memory_limit

    def live_workers(self) -> int:
        return sum(worker.alive for worker in self._workers)

    def end_workers(self) -> None:
        for worker in self._workers:
            worker.close()
        while self._buffers:
            self._buffers.popitem()[1].close()
        release_scratch()

    def _start(self, role: str) -> WorkerProcess:
        space = self._suspect if role == CANDIDATE else self._trusted
        worker, _ = start_worker(self.bench, role, self.budget, space, self.task)
        self._workers.append(worker)
        return worker

    def _buffer(self, role: str, name: str) -> GrowingBuffer:
        return self._buffers.setdefault((role, name), GrowingBuffer(self.device, name))
