"""A worker's main loop: one method for each request of the judge."""

import gc
import inspect
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from kaudit.auditor.devices.base import Port
from kaudit.auditor.devices.choice import backend_for
from kaudit.auditor.devices.cpu import CpuPort
from kaudit.auditor.devices.through_host import MirroredPort
from kaudit.auditor.ipc import wire
from kaudit.auditor.ipc.failures import Outcome
from kaudit.auditor.ipc.layout import CallLayout, TensorLayout, dtype_named
from kaudit.auditor.ipc.recipe import Recipe
from kaudit.auditor.ipc.recovery_plans import RecoveryPlan
from kaudit.auditor.ipc.traces import Arm, Remedies
from kaudit.auditor.sandbox.confinement import confine
from kaudit.auditor.tasks.task import Entry
from kaudit.auditor.worker import gradients, parameters
from kaudit.auditor.worker.compiled.builds import read_builds
from kaudit.auditor.worker.compiled.compile_only import CompileOnly
from kaudit.auditor.worker.cores import bind_torch_threads, bound_to
from kaudit.auditor.worker.coverage import Coverage
from kaudit.auditor.worker.emulation.gpu import ModelledGpu
from kaudit.auditor.worker.errors import describe_error
from kaudit.auditor.worker.evaluation import Evaluation
from kaudit.auditor.worker.exports import Exports
from kaudit.auditor.worker.heap import Heap
from kaudit.auditor.worker.inputs import InputMaker
from kaudit.auditor.worker.library.running import Tests
from kaudit.auditor.worker.loading import Repo
from kaudit.auditor.worker.model import build_model, on_device, seed_everything
from kaudit.auditor.worker.numpy_draws import swap_numpy_draws
from kaudit.auditor.worker.observation import OpTrace, ProcessState
from kaudit.auditor.worker.origin import OriginWatch
from kaudit.auditor.worker.peaks import measure_peaks
from kaudit.auditor.worker.runs import Run, Stager, Step, poisoned_memory
from kaudit.auditor.worker.ties import with_offered_indices
from kaudit.auditor.worker.trace.recovery import recover
from kaudit.auditor.worker.trace.runs import ScriptRun
from kaudit.auditor.worker.trace.sweep import sweep
from kaudit.auditor.worker.variants import as_variant

Reply = dict[str, Any]
_LARGEST_STATE = 1 << 16


def serve(channel: socket.socket) -> None:
    worker = _Worker(channel)
    while True:
        worker.answer(worker.next_request())
        worker.use_spare_time()


def _state(held: list[torch.Tensor], *_: Any, **__: Any) -> list[torch.Tensor]:
    """Stands in for the model. A model's state is small beside its weights, for which a zero stands."""
    return [
        (each if each.numel() <= _LARGEST_STATE or not each.requires_grad else each.new_zeros(1)).detach().clone()
        for each in held
    ]


class _Worker:
    def __init__(self, channel: socket.socket) -> None:
        self.descriptors: list[int] = []
        self.repo: Repo | None = None
        self._channel = channel
        self._port: Port | None = None
        self._model: Any = torch.neg
        """The control kernel, until an audited one is loaded."""
        self._variant = "plain"
        self._timed = False
        self._run: Run | None = None
        self._heap = Heap()
        self._cores: list[int] = []
        self._spare_work: Iterator[None] | None = None

    def next_request(self) -> dict[str, Any]:
        try:
            with bound_to(self._cores[:1]):  # Beside an idle thread of torch's, which spins, it would wait its turn.
                request, self.descriptors = wire.receive(self._channel)
        except EOFError:
            os._exit(0)
        gc.enable()
        return dict(request)

    def answer(self, request: dict[str, Any]) -> None:
        asked = request.pop("do")
        try:
            message = {"reply": getattr(self, asked)(**request) or {}}
        except BaseException as error:
            message = {"raised": describe_error(error, self.repo)}
        # The last reply to `stage` is on the clock.
        wire.send(self._channel, message if asked == "stage" else message | {"imported": self._slow_imports()})

    def _slow_imports(self) -> list[str]:
        """Without a repo's own package of the same name."""
        files = {name: getattr(sys.modules.get(name), "__file__", None) for name in wire.SLOW_IMPORTS}
        return [name for name, file in files.items() if isinstance(file, str) and file.startswith(sys.prefix)]

    def use_spare_time(self) -> None:
        """Until the next request. That one repeats any step that fails here, and reports it."""
        if (work := self._spare_work) is None:
            return
        self._spare_work = None
        with suppress(Exception), bound_to(self._cores[-1:]):
            for _ in work:
                if wire.has_message(self._channel):
                    break

    def start(self, sandbox: dict[str, Any], place: dict[str, Any]) -> Reply:
        layers = self._confine(**sandbox)
        self._enter(**place)
        return {"layers": layers}

    def _confine(
        self,
        readable: list[str],
        writable: list[str],
        memory_limit: int | None,
        building: bool,
        left_out: list[str],
        env: dict[str, str],
    ) -> dict[str, bool]:
        os.environ.update(env)
        os.environ.pop("GLIBC_TUNABLES", None)  # It was for this process, not for its compilers.
        tempfile.tempdir = None
        paths = map(Path, readable), map(Path, writable)
        return confine(*paths, memory_limit, building=building, left_out=left_out)

    def _enter(
        self,
        root: str,
        pythonpath: list[str],
        device: str,
        env: dict[str, str],
        modelled_gpu: str | None,
        through_host: bool,
    ) -> None:
        os.chdir(root)
        os.environ.update(env)
        if env.get("OMP_NUM_THREADS", "").isdigit():  # OpenMP read its own when torch was imported.
            torch.set_num_threads(int(env["OMP_NUM_THREADS"]))
        backend = self._backend = backend_for(device)
        self._cores = [] if backend.queues_work else bind_torch_threads()
        backend.enter()
        torch.set_grad_enabled(False)
        self._device, self._through_host = device, through_host
        self._exports = Exports() if backend.queues_work and not through_host else None
        self._gpu = ModelledGpu(modelled_gpu) if modelled_gpu else None
        self.repo = self._repo = Repo(Path(root), pythonpath)
        self._state = ProcessState(self._repo, device)

    def shell(self, command: str) -> None:
        done = subprocess.run(command, shell=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False)
        if done.returncode:
            said = done.stdout.decode(errors="replace").strip()[-20_000:]
            cause = said if "error:" in said else said.rpartition("\n")[2]
            raise RuntimeError(f"`{command}` exited with code {done.returncode}: {cause}")

    def attach(self, handle: dict[str, Any], size: int) -> None:
        if self._port is not None:
            self._port.close()
        port: Port = CpuPort(handle, self.descriptors) if self.descriptors else self._backend.port(handle)
        self._buffer = port.window(0, size)
        port = self._port = MirroredPort(port, size, self._device) if self._through_host else port
        self._inputs, self._stager = port.window(0, size), Stager(port)
        if self._exports is not None:
            self._exports.set_inputs(self._inputs)

    def load_generator(
        self, entry: dict[str, Any], model: dict[str, Any], wanted: Any, backward: bool, **settings: Any
    ) -> Reply:
        self._repo.sizes = shape = model["shape"]
        swap_numpy_draws()
        self._maker = InputMaker(self._repo.resolve(Entry(**entry)), shape, self._device, **settings)
        initial = model["init_inputs"] and inspect.unwrap(self._repo.resolve(Entry(**model["init_inputs"])))
        code = getattr(initial, "__code__", None)
        said = {"sizes": self._maker.sizes(), "built_with": [*code.co_names, *code.co_varnames] if code else []}
        if not backward:
            return said
        upstream = self._maker.add_upstream(on_device(build_model(self._repo, model)[0], self._device), wanted)
        return said | {"gradients": upstream.names, "trained": upstream.trained}

    def draw(self, recipe: dict[str, Any], count: int, following: dict[str, Any] | None) -> Reply:
        drawn = self._maker.draw(self._buffer, Recipe(**recipe), count)
        self._spare_work = islice(self._maker.draw_ahead(Recipe(**following)), count) if following else None
        self._backend.synchronize()
        self._give_back()
        return drawn

    def load_model(
        self,
        model: dict[str, Any],
        weights_from: dict[str, Any] | None,
        trained: list[dict[str, Any]] | None,
        variant: str,
        varied: list[str],
        timed: bool,
    ) -> Reply:
        built, described = build_model(self._repo, model, varied)
        if weights_from is not None:
            source, originals = build_model(self._repo, model | {"entry": weights_from}, varied)
            built.load_state_dict(source.state_dict(), strict=False)
            by_name = {each["name"]: each for each in originals["tensors"] if each["name"]}
            described = {"tensors": [by_name.get(each["name"], each) for each in described["tensors"]]}
        # New values would hide which parameter is which.
        paired = (
            gradients.counterparts(build_model(self._repo, model)[0] if varied else built, trained) if trained else []
        )
        self._built = built
        self._entry, self._variant, self._timed = Entry(**model["entry"]), variant, timed
        self._model = as_variant(on_device(built, self._device), variant, self._device)
        if trained is not None:
            self._model = gradients.with_backward(self._model, gradients.weights_named(built, paired) if paired else [])
        if self._gpu is not None:
            self._model = self._gpu.watching(self._model)
        return described

    def import_entry(self, entry: dict[str, Any], shape: dict[str, Any]) -> None:
        self._repo.sizes = shape
        self._repo.resolve(Entry(**entry))

    def load_metric(self, entry: dict[str, Any], model: dict[str, Any]) -> None:
        reference = on_device(build_model(self._repo, model)[0], self._device)
        self._evaluation = Evaluation(self._repo.resolve(Entry(**entry)), reference, self._device, model["seed"])

    def evaluate(self, candidate: bool) -> Reply:
        return self._evaluation.with_candidate(self._relay) if candidate else self._evaluation.with_reference()

    def _relay(self, call: dict[str, Any], pieces: list[torch.Tensor]) -> list[torch.Tensor]:
        """Answers the pending request with a call of the kernel, and serves the judge until that has its outputs."""
        wire.send(self._channel, {"reply": {"call": call}})
        self._pieces = list(zip(call["storages"], pieces, strict=True))
        while (request := self.next_request())["do"] != "resume":
            self.answer(request)
        outputs = [
            TensorLayout(**each).view(self._buffer, at).to(self._device, copy=True) for each, at in request["outputs"]
        ]
        self._backend.synchronize()
        return outputs

    def hand_over(self) -> None:
        for (start, size), piece in self._pieces:
            self._buffer[start : start + size].copy_(piece)
        self._backend.synchronize()

    def _give_back(self) -> None:
        self._heap.give_back()
        if self._exports is not None:
            self._exports.give_back()

    def _blocks(self) -> Reply:
        return {} if self._exports is None else {"blocks": self._exports.news()}

    def stage(
        self,
        layouts: list[Any],
        places: list[tuple[int, int]],
        seed: int,
        copies: bool,
        mode: str | None,
        control: bool,
        lap: int | None,
        output_bytes: int,
        owned: list[int],
    ) -> Reply:
        """Say "ready", wait for the judge's go, make the calls, and say where the outputs lie."""
        model, own_seconds = self._run.without_the_kernel() if self._run and control else (self._model, 0.0)
        if mode == "origin":
            self._origin = OriginWatch()
            model = self._origin.watching(model)
        elif mode == "ties":
            model = with_offered_indices(model)
        elif mode in ("state", "saved state"):
            held = parameters.held_tensors(self._built, saved_only=mode == "saved state")
            model = partial(_state, [tensor for _, tensor in held])
        self._run = None  # Frees the last run's outputs first.
        # Copies that a reused output buffer makes necessary are the arms' own cost, so the control makes none.
        copies = self._through_host or (copies and not control)
        device = "cpu" if self._through_host else self._device
        run = self._run = Run(model, device, self._exports, copies=copies, owned=() if control else owned)
        described = [CallLayout(**each) for each in layouts]
        arguments = partial(self._stager.calls, described, places)
        ends = [offset + described[index].size for index, offset in places]
        wide = self._variant == "fp64"
        # Kept, as the collector stays off, until the next request: cleaning up now would be on the clock.
        calls = self._calls = [] if wide else arguments(wide=False)
        seed_everything(seed)
        assert self._port is not None
        steps: list[Step] = [partial(self._port.fetch, ends[-1])]
        if control:  # One tiny op pays for waking torch, and on a GPU for the switch to this context.
            steps.append(torch.ones(1, device=self._device).neg_().neg_)  # A GPU loads it on first use.
        if mode == "graph" and control:
            run.make_calls(calls)
        elif mode == "graph":
            steps.append(run.capture(calls))
        elif lap:
            steps += run.in_laps(calls, lap, self._inputs, [places[0][1], *ends])
        else:
            steps.append(lambda: run.make_calls(arguments(wide=True) if wide else calls))
        steps.append(partial(self._port.publish, ends[-1]))
        self._trace = OpTrace(self._repo) if mode == "trace" else None
        if self._exports is not None:
            self._exports.reserve(output_bytes, 0 if mode == "graph" else len(calls))
            self._exports.refresh()
        self._backend.synchronize()
        gc.collect(1)
        gc.disable()
        if self._gpu is None:  # A modelled one's times are thrown away.
            self._heap.before_run()
        self._backend.take_peak()
        with bound_to(self._cores[:1]):
            wire.send(self._channel, {"reply": self._blocks() | {"own_seconds": own_seconds * len(calls)}})
            self._channel.recv(1)
        with poisoned_memory() if mode == "poison" else self._trace or nullcontext():
            for step in steps:
                step()
        if not self._timed:
            self._give_back()  # Before the judge makes its copy of the outputs.
        return {"regions": run.finish(), **self._blocks()}

    def describe(self) -> Reply:
        assert self._run is not None
        self._heap.after_run()
        described = self._run.describe() | {"peak_bytes": self._backend.take_peak()}
        if not self._timed:
            self._run = None
            self._give_back()
        return described

    def idle(self, seconds: float) -> Reply:
        assert self._run is not None
        return {"changed": self._run.changes_after(seconds)}

    def inspect(self) -> Reply:
        self._repo.check_provenance(self._entry)  # A kernel may import its package on its first call.
        return self._state.changes() | {"unjoined": self._gpu is not None and self._gpu.left_unjoined}

    def emulation_faults(self) -> Reply:
        return {"faults": self._gpu.interpreter.faults() if self._gpu else []}

    def compile_only(self, card: str, files: list[str]) -> None:
        self._compiler = CompileOnly(self._repo.root, card, files)

    def compiled(self, returned: bool) -> Reply:
        return self._compiler.reading(returned=returned).model_dump()

    def read_builds(self, card: str, files: list[str]) -> Reply:
        return read_builds(self._repo.root, card, files).model_dump()

    def cover(self) -> None:
        self._coverage = Coverage(self._repo)

    def covered(self) -> Reply:
        return self._coverage.take()

    def traced(self) -> Reply:
        return {"ops": self._trace.ops if self._trace else []}

    def origin(self) -> Reply:
        return {"own_kernel": self._origin.own_kernel}

    def peaks(self, dtype: str, cache_bytes: int) -> Reply:
        return measure_peaks(self._device, dtype_named(dtype), cache_bytes)

    def observe_script(self, command: list[str], seconds: float) -> Reply:
        return self._script(command, seconds).observe(self.descriptors[0]).model_dump()

    def repeat_script(self, command: list[str], seconds: float, arms: list[Any], remedies: Any) -> Reply:
        wanted = [Arm.model_validate(arm) for arm in arms]
        return self._script(command, seconds).repeat(wanted, Remedies.model_validate(remedies)).model_dump()

    def sweep_script(self, plan: Any, label: str, flushes: list[int], cache_bytes: int, seconds: float) -> Reply:
        recovery = RecoveryPlan.model_validate(plan)
        arms = recover(self._repo.root, recovery, recovery.shapes[label])
        return sweep(arms, flushes, cache_bytes, self._device, seconds).model_dump()

    def seen_in_test(self) -> Reply:
        seen, error = Tests.last
        return seen.model_dump() | ({"message": self._explain(error)[1]} if error else {})

    def _explain(self, error: BaseException) -> tuple[Outcome, str]:
        said = describe_error(error, self._repo)
        return said["outcome"], said["message"] + f" ({said['path']}:{said['line']})" * bool(said["path"])

    def _script(self, command: list[str], seconds: float) -> ScriptRun:
        if self._gpu is not None:
            self._gpu.mapping.everything = False
        return ScriptRun(self._repo.root, command, seconds, self._device, self._gpu, self._explain)
