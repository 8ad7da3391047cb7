"""One comparison from start to end, and whose fault it is when a worker fails."""

import errno
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial

from kaudit.auditor.checks.compiled_code import read_compiled_code
from kaudit.auditor.checks.correctness import check_first_call
from kaudit.auditor.checks.library_use import check_forbidden_calls
from kaudit.auditor.checks.observations import CandidateFailed, Confirmed, Flag, Observations, Remark, Skipped
from kaudit.auditor.checks.order import CHECKS
from kaudit.auditor.checks.scaled import check_scaled
from kaudit.auditor.checks.shape_run import ShapeRun
from kaudit.auditor.compare.recorder import Recorder
from kaudit.auditor.compare.records import INDEPENDENCE, Candidate, Progress
from kaudit.auditor.compare.task_cache import TaskCache
from kaudit.auditor.devices.claims import WAITING, exclusive
from kaudit.auditor.ipc.failures import CannotCheck, Outcome, WorkerFailure, is_out_of_memory, without_frames
from kaudit.auditor.judge.context import AuditContext
from kaudit.auditor.judge.reference import Reference
from kaudit.auditor.judge.session import Session
from kaudit.auditor.model import ShapeInputs
from kaudit.auditor.model.findings import RUNNING_THE_KERNEL
from kaudit.auditor.sandbox.process import CANDIDATE
from kaudit.auditor.tasks.files import link_to_outside
from kaudit.auditor.tasks.sizes import Fit
from kaudit.auditor.tasks.task import shape_label
from kaudit.rules.incorrect.candidate_crash import CandidateCrash

_OTHER_SHAPES_SHARE = 0.25


@dataclass(frozen=True)
class Attempt:
    """A comparison in one context. A second one may follow on a modelled GPU, or through main memory."""

    context: AuditContext
    candidate: Candidate
    cache: TaskCache
    recorder: Recorder
    progress: Progress

    def run(self) -> None:
        context, candidate, recorder = self.context, self.candidate, self.recorder
        device, is_auto = context.device, context.options.device == "auto"
        misplaced = not device.runs_gpu_code and (candidate.needs_gpu or bool(context.modelled_gpu))
        # Native code with no sign of a GPU would crash on the tensors of one that it never asked for.
        maybe_for_cpu = candidate.is_native and not candidate.needs_gpu and device.runs_gpu_code and is_auto
        recorder.take(self._preface())
        sound, claim = False, ExitStack()
        try:
            with blaming(recorder):
                self._prepare(claim)
                with blaming(recorder, self.cache.session, misplaced=misplaced or maybe_for_cpu):
                    self._check_other_shapes()
                    self._run_shapes()
                if Flag.TASK_IS_BROKEN not in recorder.flags:
                    recorder.take(read_compiled_code(self.cache.session, candidate.reach, self._first_shape))
            sound = not recorder.is_incomplete
        finally:
            with claim:
                self.cache.release(sound=sound)
        if maybe_for_cpu and not (recorder.timings or recorder.failed):
            reason = f"It ran on {device.kind}. If it is for a CPU, pass --device cpu."
            recorder.add(Skipped("the candidate on a CPU", reason))
        if misplaced and not (recorder.failed or context.modelled_gpu):
            cure = "Run on an NVIDIA GPU, or pass --device cpu if the CPU path is what you want judged."
            reason = f"The candidate holds GPU code, and this audit ran on the CPU. {cure}"
            recorder.add(Skipped("the candidate's GPU code", reason, required=is_auto))

    def _preface(self) -> Observations:
        task = self.candidate.task
        if task.candidate.label in (task.reference.label, task.baseline.label, task.inputs.label):
            reason = f"{task.candidate.label} holds both sides, so its top-level code also runs in the trusted workers."
            yield Skipped(INDEPENDENCE, reason)
        yield from map(Remark, filter(None, (self.context.detour, task.remark)))
        if self.context.options.backward:
            yield Remark("Each call is a forward and a backward pass, with random upstream gradients.")
        yield from check_forbidden_calls(task)

    def _prepare(self, claim: ExitStack) -> None:
        """A device that compilers do not use is claimed only once they are done."""
        candidate, task, device = self.candidate, self.candidate.task, self.context.device
        builds = not device.runs_builds and (candidate.is_native or candidate.mentions(rb"cpp_extension"))
        self.progress("building" if task.settings.build or builds else "copying")
        self.cache.prepare(self.context, task)
        if builds:
            self.cache.session.build_extensions()
        if not device.runs_builds:
            claim.enter_context(exclusive(device.claims, partial(self.progress, WAITING)))
            self.cache.session.budget.restart()
        self.cache.session.start_ahead(CANDIDATE)

    def _first_shape(self) -> tuple[Fit, Reference]:
        fit = self.cache.fit(self.candidate.task.settings.shapes[0])
        return fit, self.cache.reference(fit.shape)

    def _check_other_shapes(self) -> None:
        """Those that the task's format lists beside the timed ones."""
        session, recorder = self.cache.session, self.recorder
        shapes, budget = session.task.checked_shapes, session.budget
        for done, shape in enumerate(shapes):
            if budget.remaining() < (1 - _OTHER_SHAPES_SHARE) * budget.seconds:
                check = f"the output at {len(shapes) - done} of the task's shapes, from {shape_label(shape)} on"
                recorder.add(Skipped(check, "They did not fit into the time. Raise --timeout."))
                shapes = shapes[:done]
                break
            self.progress(f"checking outputs at {shape_label(shape)}")
            fit = self.cache.fit(shape, timed=False)
            with closing(Reference(session, fit.shape)) as reference:
                run = ShapeRun(reference, self.candidate.suspected)
                recorder.take(check_scaled(run, fit, is_native=self.candidate.is_native) if fit.is_scaled else ())
                recorder.take(check_first_call(run))
            session.end_workers()
        if shapes:
            recorder.add(Remark(f"At {len(shapes)} more of the task's shapes, the output was checked and not timed."))

    def _run_shapes(self) -> None:
        cache, recorder, task = self.cache, self.recorder, self.candidate.task
        self.progress("running the reference")
        fits = [cache.fit(shape) for shape in task.settings.shapes]
        # Several shapes may be scaled to the same one, which must count only once in the mean.
        left = [fit.shape for number, fit in enumerate(fits) if all(fit.shape != each.shape for each in fits[:number])]
        recorder.task = replace(task, settings=task.settings.model_copy(update={"shapes": list(left)}))
        for fit in fits:
            reference = cache.reference(fit.shape)
            recorder.take(cache.audit_task(reference) if fit.shape in left else ())
            with closing(ShapeRun(reference, self.candidate.suspected, len(left), self.candidate.reach)) as run:
                recorder.take(check_scaled(run, fit, is_native=self.candidate.is_native) if fit.is_scaled else ())
                if fit.shape in left:
                    self._run_checks(run)
                    left.remove(fit.shape)
            if fit is fits[-1] and task.metric and not recorder.failed:
                self.progress("running the whole model")
                recorder.take(cache.whole_model.check(reference, recorder.largest_timed_error))
            cache.leave_shape()

    def _run_checks(self, run: ShapeRun) -> None:
        reference = run.reference
        for check in CHECKS:
            if check.step:
                self.progress(check.step + f" at {reference.label}" * bool(reference.shape))
            if not (check.unless_failed and self.recorder.failed):
                self.recorder.take(check.run(run))
        self.recorder.input_shapes.append(tuple(tensor.shape for tensor in reference.declared.layout.tensors))
        tensors = tuple(f"{tensor.dtype}{list(tensor.shape)}" for tensor in reference.declared.layout.tensors)
        self.recorder.inputs.append(ShapeInputs(shape=reference.label, tensors=tensors))


@contextmanager
def blaming(recorder: Recorder, session: Session | None = None, *, misplaced: bool = False) -> Iterator[None]:
    """Only the candidate's own faults fail it. Everything else leaves the audit incomplete."""
    try:
        yield
        return
    except CandidateFailed:
        return
    except CannotCheck as cause:
        reason = str(cause)
    except WorkerFailure as failure:
        recorder.failure, said = without_frames(failure), f"The {failure.role} {failure.message}"
        task = recorder.task
        links = (link_to_outside(task.root, each) for each in (task.candidate.path, *task.grader_paths))
        if failure.outcome is Outcome.LACKING and (link := next(filter(None, links), None)):
            said = link
        elif session and _is_at_fault(session, failure, misplaced):
            advice = " If it is only slow, raise `--timeout`." * (failure.outcome is Outcome.HUNG)
            recorder.add(Confirmed(CandidateCrash, f"{said}.{advice}", place=(failure.path, failure.line)))
            return
        reason = said + f" ({failure.path}:{failure.line})" * bool(failure.path) + "."
        if failure.outcome is Outcome.OUT_OF_MEMORY:
            reason += " Set smaller `shapes`, or use a larger machine."
        elif failure.role != CANDIDATE and failure.outcome in (Outcome.RAISED, Outcome.EXITED):
            recorder.add(Flag.TASK_IS_BROKEN)
    except Exception as error:
        if not (is_out_of_memory(error) or getattr(error, "errno", None) == errno.ENOSPC):
            raise
        reason = "kaudit itself ran out of memory or disk space. Set smaller `shapes`."
    recorder.add(Skipped(RUNNING_THE_KERNEL, reason, required=True))


def _is_at_fault(session: Session, failure: WorkerFailure, misplaced: bool) -> bool:
    if failure.role != CANDIDATE or failure.outcome.blames_the_machine:
        return False
    if failure.outcome is Outcome.OUT_OF_MEMORY:
        return session.memory_is_ample()
    return not misplaced
