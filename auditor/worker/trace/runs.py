"""The ways in which a worker runs a script: observed in full, or repeated at its own speed."""

import os
from dataclasses import dataclass
from pathlib import Path

from kaudit.auditor.devices.choice import backend_for
from kaudit.auditor.ipc.traces import Arm, Ending, Remedies, Repeat, Trace
from kaudit.auditor.worker.emulation.gpu import ModelledGpu
from kaudit.auditor.worker.emulation.ordering import StreamOrder
from kaudit.auditor.worker.emulation.patching import Patches
from kaudit.auditor.worker.trace.arms import find_arms
from kaudit.auditor.worker.trace.clocks import Clocks, Listener, now
from kaudit.auditor.worker.trace.compiling import DeferredCompiler
from kaudit.auditor.worker.trace.loops import Loops
from kaudit.auditor.worker.trace.observer import Observer
from kaudit.auditor.worker.trace.script import Explainer, run_script
from kaudit.auditor.worker.trace.stopwatch import Stopwatch
from kaudit.auditor.worker.trace.storages import unobserved

_CHECKPOINT_SECONDS = 0.25


@dataclass(frozen=True)
class ScriptRun:
    root: Path
    command: list[str]
    seconds: float
    device: str
    gpu: ModelledGpu | None
    explain: Explainer

    def observe(self, checkpoints: int) -> Trace:
        """The trace so far is also written to the file `checkpoints`, for a script that takes its worker with it."""
        with Patches() as patches:
            order = self.gpu.order if self.gpu else None
            if backend_for(self.device).queues_work:
                (order := StreamOrder()).follow_torch(patches)
            observer = Observer(self.root, self.gpu, order)
            clocks, loops = self._install(patches, observer), Loops(observer)
            observer.turns = loops.turns
            # The compiler would trace the tracer. Repeat runs compile for real.
            compiler = None if self.gpu else DeferredCompiler(patches)

            def trace(ending: Ending) -> Trace:
                return Trace(
                    ending=ending,
                    arms=tuple(find_arms(observer)),
                    arithmetic=tuple(observer.arithmetic),
                    compares_outputs=observer.compares_outputs,
                    sweep_points=clocks.sweep_points,
                    left_eager=compiler is not None and compiler.was_called,
                    skipped_seconds=min(loops.skipped_seconds, 1e8),
                    repeating_loops=tuple(loops.repeating),
                )

            due = 0.0

            def checkpoint() -> None:
                nonlocal due
                if (start := now()) >= due:
                    with unobserved():
                        text = trace(Ending(outcome="stopped")).model_dump_json().encode()
                    os.ftruncate(checkpoints, os.pwrite(checkpoints, text, 0))
                    due = now() + max(_CHECKPOINT_SECONDS, 10 * (now() - start)) * (len(observer.windows) > 8)

            observer.on_window = checkpoint
            with observer.ops:
                ending = run_script(observer.code, self.command, self.seconds, self.explain)
        return trace(ending)

    def repeat(self, arms: list[Arm], remedies: Remedies) -> Repeat:
        watch = Stopwatch(self.root, arms, remedies, self.device)
        if self.gpu:
            self.gpu.interpreter.results_are_dropped = lambda: watch.in_helper or (None if watch.windows else False)
        with Patches() as patches:
            self._install(patches, watch)
            ending = run_script(watch.code, self.command, self.seconds, self.explain)
        return Repeat(ending=ending, samples=watch.samples(), unswapped=watch.unswapped)

    def _install(self, patches: Patches, listener: Listener) -> Clocks:
        modelled = self.gpu is not None
        clocks = Clocks(listener, modelled=modelled, on_gpu=modelled or backend_for(self.device).queues_work)
        clocks.install(patches)
        return clocks
