"""Chooses where a comparison runs: on the device, through main memory, or on a modelled GPU."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace

from kaudit.auditor.checks.correctness import check_declared
from kaudit.auditor.checks.fuzzer import Fuzzer
from kaudit.auditor.checks.observations import Skipped
from kaudit.auditor.checks.shape_run import ShapeRun
from kaudit.auditor.compare.comparison import Attempt, blaming
from kaudit.auditor.compare.recorder import Recorder
from kaudit.auditor.compare.records import INTERRUPTED, Candidate, ComparisonRun, Interrupted, Progress
from kaudit.auditor.compare.summary import summarise
from kaudit.auditor.compare.task_cache import TaskCache
from kaudit.auditor.config.cards import find_card
from kaudit.auditor.devices.choice import open_device
from kaudit.auditor.devices.through_host import ThroughHost
from kaudit.auditor.errors import UsageError
from kaudit.auditor.fuzz.saved_case import SavedCase
from kaudit.auditor.ipc.failures import UNSHARED_MEMORY, Outcome, WorkerFailure
from kaudit.auditor.judge.context import AuditContext
from kaudit.auditor.judge.control import prove
from kaudit.auditor.judge.reference import Reference
from kaudit.auditor.judge.session import Session
from kaudit.auditor.model import Verdict
from kaudit.auditor.model.findings import RUNNING_THE_KERNEL
from kaudit.auditor.options import Options
from kaudit.auditor.sandbox.launcher import Launcher
from kaudit.auditor.tasks.task import Task


def compare(
    context: AuditContext,
    candidate: Candidate,
    progress: Progress = lambda _: None,
    cache: TaskCache | None = None,
    *,
    modelled: bool = False,
) -> ComparisonRun:
    def attempt(context: AuditContext) -> Attempt:
        made = Attempt(context, candidate, cache or TaskCache(), Recorder(candidate.task), progress)
        try:
            made.run()
        except KeyboardInterrupt:
            reason = f"{INTERRUPTED} The findings and timings are those until then."
            made.recorder.add(Skipped(RUNNING_THE_KERNEL, reason, required=True))
            raise Interrupted(summarise(made.recorder, candidate, context, finished=False)) from None
        return made

    device = context.device
    modelled |= candidate.needs_gpu and not device.runs_gpu_code and context.options.device == "auto"
    with context.alone(progress, claim=device.runs_builds):
        if device.runs_gpu_code and candidate.needs_gpu:
            context.launcher.preload_triton()
        last = attempt(_on_a_modelled_gpu(context) if modelled else context)
        failure = last.recorder.failure
        if failure and failure.outcome is Outcome.UNSHARED_MEMORY and device.runs_gpu_code:
            last = attempt(replace(context, device=ThroughHost(device), detour=f"A worker {UNSHARED_MEMORY}."))
        elif not (modelled or device.runs_gpu_code or last.recorder.timings) and _may_need_gpu(
            last.recorder, candidate
        ):
            second = attempt(_on_a_modelled_gpu(context))
            # A crash that a GPU would not cure is the kernel's own.
            if not (last.recorder.failed and _place_of(second.recorder.failure) == _place_of(failure)):
                last = second
    return summarise(last.recorder, candidate, last.context, finished=True)


def replay_case(context: AuditContext, task: Task, case: SavedCase, *, modelled: bool = False) -> tuple[Verdict, str]:
    recorder = Recorder(task)
    with (
        context.alone(),
        Session(_on_a_modelled_gpu(context) if modelled else context, task) as session,
        blaming(recorder, session, misplaced=modelled),
    ):
        session.model_seed = case.model_seed
        session.prepare()
        # This also learns whether the candidate needs the reference's weights.
        recorder.take(check_declared(run := ShapeRun(Reference(session, case.shape))))
        trial = Fuzzer(run).trial(case.recipe)
        verdicts = {"passed": Verdict.PASS, "failed": Verdict.FAIL, "skipped": Verdict.INCOMPLETE}
        return verdicts[trial.outcome], trial.detail or "the output is right"
    if recorder.failed:
        return Verdict.FAIL, next(finding.message for finding in recorder.findings.values() if finding.fails)
    if not modelled and not context.device.runs_gpu_code and _lacked_gpu(recorder):
        return replay_case(context, task, case, modelled=True)
    return Verdict.INCOMPLETE, recorder.not_checked[-1].reason


def _on_a_modelled_gpu(context: AuditContext) -> AuditContext:
    return replace(context.with_options(quick=True), modelled_gpu=find_card(context.options.target_gpu).name)


def _lacked_gpu(recorder: Recorder) -> bool:
    return recorder.failure is not None and recorder.failure.outcome is Outcome.MISSING_GPU


def _may_need_gpu(recorder: Recorder, candidate: Candidate) -> bool:
    """A kernel may refuse a CPU in its own way, such as `assert x.is_cuda`."""
    if not recorder.failed:
        return candidate.needs_gpu or _lacked_gpu(recorder)
    raised = recorder.failure is not None and recorder.failure.outcome in (Outcome.RAISED, Outcome.EXITED)
    return raised and not recorder.accuracy and candidate.mentions(rb"cuda|gpu")


def _place_of(failure: WorkerFailure | None) -> object:
    return failure and (failure.role, failure.path, failure.line)


@contextmanager
def proven_context(launcher: Launcher, options: Options, seed: int) -> Iterator[AuditContext]:
    """Raises CannotCheck when the device is absent or fails the control."""
    with closing(open_device(options.device)) as device:
        context = AuditContext(launcher, device, options, seed)
        with context.alone():
            context = prove(context)
        if options.require_sandbox and (missing := [layer for layer in context.sandbox if not layer.active]):
            lacks = "; ".join(f"{layer.name} {layer.detail}" for layer in missing)
            raise UsageError(f"--require-sandbox: nothing was run, because this machine lacks layers: {lacks}")
        yield context
