"""Everything that one comparison starts: scratch copies, sandboxed workers and their buffers."""

import shutil
import sys
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Self

import torch

from kaudit.auditor.devices.recycling import release_scratch
from kaudit.auditor.files import machine
from kaudit.auditor.ipc.failures import WorkerFailure
from kaudit.auditor.ipc.messages import Built, Done, Generating, Peaks
from kaudit.auditor.judge.arm import Arm
from kaudit.auditor.judge.buffers import GrowingBuffer
from kaudit.auditor.judge.context import AuditContext
from kaudit.auditor.judge.inputs import InputSource
from kaudit.auditor.judge.seeds import Seeds
from kaudit.auditor.sandbox.budget import Budget
from kaudit.auditor.sandbox.contents import Needed, content_key, needed_files
from kaudit.auditor.sandbox.policy import inherited_environment, worker_environment
from kaudit.auditor.sandbox.process import CANDIDATE, TIMED_ROLES, WorkerProcess
from kaudit.auditor.sandbox.workspace import Workspace, copy_files, place_files, workspace
from kaudit.auditor.tasks.task import Entry, Shape, Task

BUILD = "build"
SIZER = "sizing run"
CHECKER = "task's checker"
EVALUATOR = "quality run"
_AMPLE = 8


def start_worker(
    context: AuditContext, role: str, budget: Budget, space: Workspace, task: Task | None = None
) -> WorkerProcess:
    """A worker in `space`. It is confined before it answers any request."""
    limit = machine.available_memory() * 3 // 4
    worker = WorkerProcess(context.launcher, role, budget, limit, space.cache_changed)
    scratch = Path(tempfile.mkdtemp(dir=context.launcher.scratch))
    worker.on_close = lambda: shutil.rmtree(scratch, ignore_errors=True)
    worker.source_root = space.repo / (task.candidate_folder if task and role == CANDIDATE else "")
    sandbox = {
        "readable": [str(path.resolve()) for path in context.options.allow_read],
        "writable": [str(scratch), str(space.folder)],
        # The CUDA driver reserves far more address space than it uses. There the judge's watch is the only limit.
        "memory_limit": limit if context.device.uses_main_memory else None,
        "building": role == BUILD,
        "left_out": context.left_out,
        "env": worker_environment(scratch, space.cache),
    }
    place = {
        "root": str(space.repo),
        "pythonpath": task.settings.pythonpath if task else [],
        "env": task.settings.env if task else {},
        "device": "cpu" if role == BUILD else context.device.kind,
        "modelled_gpu": None if role == BUILD else context.modelled_gpu,
        "through_host": context.device.through_host,
    }
    worker.start(sandbox, place)
    return worker


def _side(role: str) -> str:
    return CANDIDATE if role == CANDIDATE else "trusted worker"


class Session:
    """Its trusted side can serve one candidate after another, if they have the same task."""

    def __init__(self, context: AuditContext, task: Task) -> None:
        self.context = context
        self.device = context.device
        self.budget = Budget(context.options.timeout, is_cut_short=context.is_cut_short)
        self._task_seeds = Seeds(Seeds(context.seed).named(f"task {task.reference.path}:{task.reference.name}"))
        self.model_seed = self._task_seeds.named("model")
        self._generators: dict[str, Generating] = {}
        self._workers: list[WorkerProcess] = []
        self._spares: dict[str, WorkerProcess] = {}
        """For each side, a worker that has loaded nothing yet."""
        self._buffers: dict[str, GrowingBuffer] = {}
        self._cleanup, self._candidate_cleanup = ExitStack(), ExitStack()
        self._trusted_key: str | None = None
        self._begin(task)

    def _begin(self, task: Task) -> None:
        self.task = task
        self.seeds = Seeds(Seeds(self.context.seed).named(task.name))
        self.copy_weights = task.copies_weights
        """The candidate draws its weights in another order, so it is given the reference's by name."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._cleanup, self._candidate_cleanup:
            self.end_workers()

    def prepare(self) -> None:
        """Copy and build the repo. The candidate gets a copy of its own, so that it cannot edit the reference."""
        task = self.task
        needed, self._trusted_key = self._survey(task)
        self._trusted = self._cleanup.enter_context(self._workspace(f"{self._trusted_key}-trusted"))
        if not self._trusted.ready:
            copy_files(task.root, needed.trusted, self._trusted.repo)
            place_files(task, self._trusted.repo)
            if task.settings.build:
                builder = self._start(BUILD)
                for command in task.settings.build:
                    builder.ask("shell", Done, command=command)
                builder.close()
            self._trusted.ready = True
        self._prepare_candidate(needed)

    def build_extensions(self) -> None:
        """Imports the candidate, which leaves its extensions in the cache. The audit itself will show any fault."""
        with suppress(WorkerFailure), closing(self._start(CANDIDATE)) as worker:
            worker.ask("import_entry", Done, entry=asdict(self.task.candidate), shape=self.task.settings.shapes[0])

    def take_on(self, task: Task) -> bool:
        """Prepares for another candidate, unless its task or the trusted files are other ones."""
        if task.definition != self.task.definition:
            return False
        needed, key = self._survey(task)
        if key != self._trusted_key:
            return False
        self._begin(task)
        self.budget.restart()
        for worker in self._workers:
            worker.forget_output()
        self._prepare_candidate(needed)
        return True

    def dismiss_candidate(self) -> None:
        """Nothing that it could write to is left for the next one."""
        with self._candidate_cleanup:
            for worker in self._workers:
                if worker.role in TIMED_ROLES:  # The candidate's spare too.
                    worker.close()
            self._buffer(CANDIDATE).close()

    @contextmanager
    def for_all_candidates(self, purpose: str) -> Iterator[None]:
        """Seeds in here are the task's, so that a candidate's own are the same whether it comes first or not."""
        own, self.seeds = self.seeds, Seeds(self._task_seeds.named(purpose))
        try:
            yield
        finally:
            self.seeds = own

    def _survey(self, task: Task) -> tuple[Needed, str]:
        options, settings = self.context.options, task.settings
        needed = needed_files(task, [options.output.resolve()] if options.output else [])
        toolchain = sys.prefix, sys.version, torch.__version__, self.device.name, inherited_environment() | {"PATH": ""}
        files = (*needed.trusted, *(task.root / source for source in task.placed.values()))
        graders = task.reference, task.baseline, task.inputs, task.metric
        return needed, content_key(task.root, files, toolchain, graders, settings.build, settings.env, task.placed)

    def _prepare_candidate(self, needed: Needed) -> None:
        task = self.task
        key = content_key(task.root, needed.own, self._trusted_key, task.candidate)
        self._own = self._candidate_cleanup.enter_context(self._workspace(f"{key}-{CANDIDATE}"))
        if not self._own.ready:
            shutil.copytree(self._trusted.repo, self._own.repo, symlinks=True)
            copy_files(task.root, needed.own, self._own.repo)
            self._own.ready = True

    def _workspace(self, name: str) -> AbstractContextManager[Workspace]:
        context, builds = self.context, bool(self.task.settings.build)
        return workspace(name, context.launcher.scratch, use_cache=context.options.use_cache, keep_always=builds)

    def inputs(self, shape: Shape) -> InputSource:
        def start() -> tuple[WorkerProcess, Generating]:
            worker, settings = self._start("input generator"), self.task.settings
            self._generators[repr(shape)] = worker.ask(
                "load_generator",
                Generating,
                entry=asdict(self.task.inputs),
                model=self._model(self.task.reference, shape),
                wanted=settings.gradients,
                outputs=settings.outputs,
                constants=settings.constants,
                constant_seed=self.model_seed,
                backward=self.context.options.backward,
            )
            return worker, self._generators[repr(shape)]

        return InputSource(start, self._buffer("input generator"))

    def evaluator(self, metric: Entry, shape: Shape) -> tuple[WorkerProcess, GrowingBuffer]:
        """A worker that runs the whole model, and the buffer through which its kernel calls pass."""
        worker = self._start(EVALUATOR)
        worker.ask("load_metric", Done, entry=asdict(metric), model=self._model(self.task.reference, shape))
        return worker, self._buffer(EVALUATOR)

    def _model(self, entry: Entry, shape: Shape) -> dict[str, object]:
        initial = self.task.init_inputs and asdict(self.task.init_inputs)
        return {"entry": asdict(entry), "init_inputs": initial, "shape": shape, "seed": self.model_seed}

    def build_reader(self) -> WorkerProcess:
        """A worker in the candidate's copy, with no device. The caller closes it."""
        return start_worker(self.context, BUILD, self.budget, self._own, self.task)

    def arm(
        self,
        role: str,
        entry: Entry,
        shape: Shape,
        variant: str = "plain",
        varied: Collection[str] = (),
        before_load: Callable[[WorkerProcess], object] = lambda _: None,
    ) -> Arm:
        """A fresh worker that has loaded `entry`. `varied` names, by fingerprint, parameters to give new values."""
        task, worker = self.task, self._start(role)
        before_load(worker)
        is_model = role not in (SIZER, CHECKER)
        generator = self._generators[repr(shape)] if is_model and self.context.options.backward else None
        built = worker.ask(
            "load_model",
            Built,
            model=self._model(entry, shape) | ({} if is_model else {"init_inputs": None}),
            weights_from=asdict(task.reference) if self.copy_weights and role == CANDIDATE else None,
            trained=generator and [each.model_dump() for each in generator.trained],
            variant=variant,
            varied=list(varied),
            timed=role in TIMED_ROLES,
        )
        return Arm(worker, self.device, self._buffer(_side(role)), built.tensors, self.others_held)

    def peaks(self, dtype: str) -> Peaks:
        if dtype not in self.context.peaks:
            worker = self._start("peak measurement")
            self.context.peaks[dtype] = worker.ask("peaks", Peaks, dtype=dtype, cache_bytes=self.device.cache_bytes)
            worker.close()
        return self.context.peaks[dtype]

    def memory_is_ample(self) -> bool:
        """Whether a candidate had many times what the reference needs. Only then is running out its own fault."""
        trusted = [worker for worker in self._workers if worker.alive and worker.role != CANDIDATE]
        need = max((machine.peak_memory(worker.pid) for worker in trusted), default=0)
        return self.device.uses_main_memory and _AMPLE * need < self._workers[-1].memory_limit

    def start_ahead(self, *roles: str) -> None:
        """So that these workers start side by side, while we go on."""
        for side in map(_side, roles):
            if not ((spare := self._spares.get(side)) and spare.alive):
                self._spares[side] = self._new_worker(side)

    def change_over(self, *roles: str) -> None:
        """Ends the workers of both arms while the spares start, with those for `roles`. Both are mostly waiting."""
        spares = self._spares.values()
        with ExitStack() as ending:
            for worker in [each for each in self._workers if each.role in TIMED_ROLES and each not in spares]:
                ending.callback(worker.close)
                worker.start_closing()
            self.start_ahead(*roles)
            self.quieten()

    def quieten(self) -> None:
        """Waits until the spare workers are frozen too. One that failed to start is replaced when it is needed."""
        for worker in self._spares.values():
            with suppress(WorkerFailure):
                worker.catch_up()

    @contextmanager
    def others_held(self) -> Iterator[None]:
        with ExitStack() as stack:
            for worker in self._workers:
                stack.enter_context(worker.held())
            yield

    def live_workers(self) -> int:
        return sum(worker.alive for worker in self._workers)

    def end_workers(self) -> None:
        for worker in self._workers:
            worker.close()
        for buffer in self._buffers.values():
            buffer.close()
        release_scratch()

    def _start(self, role: str) -> WorkerProcess:
        if role == BUILD:
            return self._new_worker(role)
        self.start_ahead(role)
        worker = self._spares.pop(_side(role))
        worker.role = role
        if self.device.starts_slowly:
            self.start_ahead(role)
        return worker

    def _new_worker(self, role: str) -> WorkerProcess:
        space = self._own if role == CANDIDATE else self._trusted
        worker = start_worker(self.context, role, self.budget, space, self.task)
        self._workers = [*(each for each in self._workers if each.alive), worker]
        return worker

    def _buffer(self, side: str) -> GrowingBuffer:
        return self._buffers.setdefault(side, GrowingBuffer(self.device))
