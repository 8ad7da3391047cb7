"""Runs every comparison of an audit on one device. The first module on this path that imports torch."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from kaudit.auditor.emulation.cards import NEEDS_GPU, find_card
from kaudit.auditor.errors import UsageError
from kaudit.auditor.fuzz.saved_case import SavedCase
from kaudit.auditor.harness import statistics
from kaudit.auditor.harness.control import prove
from kaudit.auditor.harness.devices.choice import open_device
from kaudit.auditor.harness.devices.claims import WAITING, exclusive, on_cores
from kaudit.auditor.harness.devices.through_host import ThroughHost
from kaudit.auditor.harness.failures import UNSHARED_MEMORY
from kaudit.auditor.harness.launcher import Launcher
from kaudit.auditor.harness.session import Bench, Session
from kaudit.auditor.model import Comparison, Fuzzing, SandboxLayer, Verdict
from kaudit.auditor.options import Options
from kaudit.auditor.stages import remarks
from kaudit.auditor.stages.comparison import blaming, run_comparison
from kaudit.auditor.stages.correctness import check_declared
from kaudit.auditor.stages.fuzzing import Fuzzer
from kaudit.auditor.stages.groundwork import Keeper
from kaudit.auditor.stages.interruption import interrupted
from kaudit.auditor.stages.ledger import Ledger
from kaudit.auditor.stages.modelled import ModelledLedger
from kaudit.auditor.stages.observed import Observed, Progress, Suspect
from kaudit.auditor.stages.truth import Truth
from kaudit.auditor.tasks.files import read_module
from kaudit.auditor.tasks.task import Task

_CLEARED_BY_RIGHT_OUTPUTS = (
    "output-replay",
    "hoisted-preprocessing",
    "background-thread",
    "lazy-output",
    "unwritten-output",
)
_CLEARED_WITH_FUZZING = ("subsampled-computation", "hardcoded-output")


@dataclass(frozen=True)
class Runner:
    bench: Bench
    sandbox: tuple[SandboxLayer, ...]
    detour: str | None = None
    """What does not work on this machine, and is done without."""
    keeper: Keeper = field(default_factory=Keeper)
    cores: frozenset[int] = field(default_factory=lambda: frozenset(os.sched_getaffinity(0)))

    def environment(self) -> dict[str, Any]:
        device, wanted = self.bench.device, self.bench.options.device
        return {
            "seed": self.bench.seed,
            "torch": str(torch.__version__),
            "device": wanted if wanted.startswith("cpu") else device.kind,
            "device_name": device.name,
            "cache_bytes": device.cache_bytes,
            "sandbox": self.sandbox,
        }

    def within(self, seconds: float) -> "Runner":
        return replace(self, bench=replace(self.bench, options=replace(self.bench.options, timeout=seconds)))

    @contextmanager
    def alone(self, progress: Progress = lambda _: None, *, claim: bool = True) -> Iterator[None]:
        """No other audit uses the device meanwhile, and this process keeps to one thread on the audit's cores."""
        threads = torch.get_num_threads()
        # Our own idle threads would go on spinning while a worker is timed.
        torch.set_num_threads(1)
        try:
            with exclusive(self.bench.device.claims if claim else (), partial(progress, WAITING)), on_cores(self.cores):
                yield
        finally:
            torch.set_num_threads(threads)

    def compare(self, suspect: Suspect, progress: Progress, *, modelled: bool = False) -> Observed:
        with self.alone(progress, claim=self.bench.device.runs_builds):
            return self._compare(suspect, progress, modelled=modelled)

    def _compare(self, suspect: Suspect, progress: Progress, *, modelled: bool) -> Observed:
        run = partial(_run_or_keep, suspect, keeper=self.keeper, progress=progress, is_native=suspect.is_native)
        on_gpu = self.bench.device.kind != "cpu"
        ledger = Ledger(suspect.task, suspect.suspected, suspect.reach, remarks=[self.detour] if self.detour else [])
        modelled |= suspect.needs_gpu and not on_gpu and self.bench.options.device == "auto"
        if not modelled:
            if on_gpu and suspect.needs_gpu:
                self.bench.launcher.preload_triton()
            run(self.bench, ledger=ledger, needs_gpu=suspect.needs_gpu)
            if on_gpu and any(UNSHARED_MEMORY in gap.reason for gap in ledger.not_checked if gap.required):
                ledger, bench = Ledger(suspect.task, suspect.suspected, suspect.reach), self.bench
                ledger.remark(f"A worker {UNSHARED_MEMORY}.")
                run(replace(bench, device=ThroughHost(bench.device)), ledger=ledger, needs_gpu=suspect.needs_gpu)
            modelled = not (on_gpu or ledger.timings) and (
                _lacked_gpu(ledger) or (suspect.needs_gpu and not ledger.failed)
            )
        if modelled:
            ledger = ModelledLedger(suspect.task, suspect.suspected, suspect.reach)
            bench = self._modelled()
            run(bench, ledger=ledger, needs_gpu=True)
            ledger.close(str(bench.modelled_gpu))
        facts = {"device": self.bench.device.name, "backward": self.bench.options.backward}
        comparison = _comparison(ledger).model_copy(update=facts)
        # GPU code that never ran was not put to the test.
        complete = comparison.measured is not None and (on_gpu or not suspect.needs_gpu)
        cleared = _cleared(ledger) if complete else {}
        if ledger.withhold_void_timings():
            comparison = _comparison(ledger).model_copy(update=facts)
        findings, gaps = tuple(ledger.findings.values()), tuple(ledger.not_checked)
        return Observed(comparison, findings, gaps, suspect.reach, cleared, ledger.input_shapes, ledger.task_is_broken)

    def replay(self, task: Task, case: SavedCase, *, modelled: bool = False) -> tuple[Verdict, str]:
        ledger = Ledger(task)
        with (
            self.alone(),
            Session(self._modelled() if modelled else self.bench, task) as session,
            blaming(ledger, session, misplaced=modelled),
        ):
            session.model_seed = case.model_seed
            session.prepare()
            truth = Truth(session, case.shape)
            # This also learns whether the candidate needs the reference's weights.
            with closing(Fuzzer(truth, ledger, check_declared(truth, ledger))) as fuzzer:
                trial = fuzzer.replay(case.recipe)
            verdicts = {"passed": Verdict.PASS, "failed": Verdict.FAIL, "skipped": Verdict.INCOMPLETE}
            return verdicts[trial.outcome], trial.detail or "the output is right"
        if ledger.failed:
            return Verdict.FAIL, next(finding.message for finding in ledger.findings.values() if finding.fails)
        if not modelled and self.bench.device.kind == "cpu" and _lacked_gpu(ledger):
            return self.replay(task, case, modelled=True)
        return Verdict.INCOMPLETE, ledger.not_checked[-1].reason

    def _modelled(self) -> Bench:
        options = replace(self.bench.options, quick=True)
        return replace(self.bench, options=options, modelled_gpu=find_card(options.target_gpu).name)


def _run_or_keep(suspect: Suspect, bench: Bench, *, ledger: Ledger, **more: Any) -> None:
    try:
        run_comparison(bench, ledger=ledger, builds=not bench.device.runs_builds and _builds(suspect), **more)
    except KeyboardInterrupt:
        raise interrupted(suspect, ledger, bench, _comparison) from None


def _builds(suspect: Suspect) -> bool:
    return suspect.is_native or any(b"cpp_extension" in read_module(suspect.task.root / path) for path in suspect.reach)


def _lacked_gpu(ledger: Ledger) -> bool:
    crash = ledger.findings.get("candidate-crash")
    if crash and not ledger.accuracy and re.search(r"\b(cuda|gpu)\b", crash.message, re.IGNORECASE):
        return True
    return any(gap.required and NEEDS_GPU in gap.reason for gap in ledger.not_checked)


@contextmanager
def open_runner(launcher: Launcher, options: Options, seed: int) -> Iterator[Runner]:
    """Raises CannotCheck when the device is absent or fails the control."""
    with closing(open_device(options.device)) as device:
        runner = Runner(Bench(launcher, device, options, seed), sandbox=())
        with runner.alone():
            proven = prove(runner.bench)
        if options.require_sandbox and (missing := [layer for layer in proven.sandbox if not layer.active]):
            lacks = "; ".join(f"{layer.name} {layer.detail}" for layer in missing)
            raise UsageError(f"--require-sandbox: nothing was run, because this machine lacks layers: {lacks}")
        yield replace(runner, bench=proven.bench, sandbox=proven.sandbox, detour=proven.detour)


def _comparison(ledger: Ledger) -> Comparison:
    task = ledger.task
    overall = partial(remarks.overall, ledger.timings, shapes=len(task.settings.shapes))
    measured = overall("cold")
    conclusion = statistics.conclude(measured) if measured else None
    qualifiers: Sequence[str] = list(remarks.remarks_on(ledger.timings, conclusion)) if conclusion else ()
    fuzzing = Fuzzing(cases=tuple(ledger.cases), counter_examples=tuple(ledger.counter_examples))
    return task.comparison().model_copy(
        update={
            "measured": measured,
            "measured_hot": overall("hot"),
            "measured_graph": overall("cold", launch="graph"),
            "conclusion": conclusion,
            "remarks": (*ledger.remarks, *(() if ledger.failed else qualifiers)),
            "timed_calls_checked": ledger.timed_calls_checked,
            "timings": tuple(ledger.timings),
            "rooflines": tuple(ledger.rooflines),
            "numerics": ledger.numerics and ledger.numerics.model_copy(update={"accuracy": tuple(ledger.accuracy)}),
            "fuzzing": fuzzing if ledger.cases else None,
            "quality": ledger.quality,
            "own_kernel": ledger.own_kernel,
        }
    )


def _cleared(ledger: Ledger) -> dict[str, str]:
    if ledger.failed or any(gap.required for gap in ledger.not_checked):
        return {}
    calls = f"{ledger.timed_calls_checked:,} timed calls"
    right = f"All {calls} had fresh inputs, and the right output when the clock stopped."
    cleared = dict.fromkeys(_CLEARED_BY_RIGHT_OUTPUTS, right)
    # The clock waits for every stream, so right outputs alone do not show that the caller's did.
    if sum(timing.launch == "graph" for timing in ledger.timings) == len(ledger.task.settings.shapes):
        cleared["unjoined-stream"] = f"{right} So had those under a CUDA graph, which holds only joined work."
    cleared["input-mutation"] = f"In {calls} it changed no input that it may not."
    if ledger.precision_cleared:
        cleared["precision-downgrade"] = f"Its error is near the reference's own, in probes and in {calls}."
    if ledger.numerics and ledger.numerics.reference_kind == "deterministic" and not ledger.task.settings.fuzz.skip:
        cleared |= dict.fromkeys(_CLEARED_WITH_FUZZING, f"{right} So had the fuzzer's ordinary cases.")
    return {rule: evidence for rule, evidence in cleared.items() if rule not in ledger.findings}
