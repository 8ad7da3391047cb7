"""One comparison from start to end, and whose fault it is when a worker fails."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial

from kaudit.auditor.harness.arm import Arm
from kaudit.auditor.harness.devices.claims import WAITING, exclusive
from kaudit.auditor.harness.failures import CannotCheck, Outcome, WorkerFailure
from kaudit.auditor.harness.plan import Plan
from kaudit.auditor.harness.process import CANDIDATE
from kaudit.auditor.harness.session import Bench, Session
from kaudit.auditor.model.findings import RUNNING_THE_KERNEL
from kaudit.auditor.stages import conduct
from kaudit.auditor.stages.batch_invariance import check_batch_invariance
from kaudit.auditor.stages.compiled_code import read_compiled_code
from kaudit.auditor.stages.correctness import check_declared
from kaudit.auditor.stages.format_rules import check_forbidden_calls, check_other_shapes
from kaudit.auditor.stages.fuzzing import Fuzzer
from kaudit.auditor.stages.groundwork import Groundwork, Keeper
from kaudit.auditor.stages.ledger import Ledger, Settled
from kaudit.auditor.stages.observed import Progress
from kaudit.auditor.stages.remarks import headline
from kaudit.auditor.stages.roofline import add_roofline
from kaudit.auditor.stages.scaled import check_scaled
from kaudit.auditor.stages.timing import time_other_baselines, time_shape
from kaudit.auditor.stages.truth import Truth

_TIMING_SHARE = 0.45
_LONGEST_PROBE_RUN = 16
_LEAST_PATIENCE_SECONDS = 15.0


def run_comparison(
    bench: Bench, keeper: Keeper, ledger: Ledger, progress: Progress, *, needs_gpu: bool, is_native: bool, builds: bool
) -> None:
    """`builds`: importing the candidate may compile it. A GPU is claimed only once that is done."""
    task = ledger.task
    on_cpu = bench.device.kind == "cpu"
    misplaced = needs_gpu and on_cpu
    # Native code with no sign of a GPU would crash on the tensors of one that it never asked for.
    maybe_for_cpu = is_native and not needs_gpu and not on_cpu and bench.options.device == "auto"
    if task.candidate.label in (task.reference.label, task.baseline.label, task.inputs.label):
        reason = f"{task.candidate.label} holds both sides, so its top-level code also runs in the trusted workers."
        ledger.skip("the reference's independence from the candidate", reason)
    if task.remark:
        ledger.remark(task.remark)
    if bench.options.backward:
        ledger.remark("Each call is a forward and a backward pass, with random upstream gradients.")
    sound, claim = False, ExitStack()
    try:
        with blaming(ledger):
            progress("building" if task.settings.build or builds else "copying")
            check_forbidden_calls(ledger)
            groundwork = keeper.groundwork(bench, task)
            if not bench.device.runs_builds:
                if builds:
                    groundwork.session.build_extensions()
                claim.enter_context(exclusive(bench.device.claims, partial(progress, WAITING)))
                groundwork.session.budget.restart()
            with blaming(ledger, groundwork.session, misplaced=misplaced or maybe_for_cpu):
                check_other_shapes(groundwork, ledger, progress, is_native=is_native)
                _run_shapes(groundwork, ledger, progress, is_native=is_native)
            read_compiled_code(groundwork, ledger, progress)
        sound = not any(gap.required for gap in ledger.not_checked)
    finally:
        with claim:
            keeper.release(sound=sound)
    if maybe_for_cpu and not (ledger.timings or ledger.failed):
        ledger.skip("the candidate on a CPU", f"It ran on {bench.device.kind}. If it is for a CPU, pass --device cpu.")
    if misplaced and not ledger.failed:
        cure = "Run on an NVIDIA GPU, or pass --device cpu if the CPU path is what you want judged."
        reason = f"The candidate holds GPU code, and this audit ran on the CPU. {cure}"
        ledger.skip("the candidate's GPU code", reason, required=bench.options.device == "auto")


def _run_shapes(groundwork: Groundwork, ledger: Ledger, progress: Progress, *, is_native: bool) -> None:
    task = groundwork.session.task
    progress("running the reference")
    fits = [groundwork.fit(shape) for shape in task.settings.shapes]
    # Several shapes may be scaled to the same one, which must count only once in the mean.
    left = [fit.shape for number, fit in enumerate(fits) if all(fit.shape != each.shape for each in fits[:number])]
    ledger.task = replace(task, settings=task.settings.model_copy(update={"shapes": list(left)}))
    for fit in fits:
        truth = groundwork.truth(fit.shape)
        if fit.shape in left:
            groundwork.audit_task(truth, ledger)
        if fit.is_scaled:
            check_scaled(truth, fit, ledger, is_native=is_native)
        if fit.shape in left:
            _run_shape(truth, ledger, progress, len(left))
            left.remove(fit.shape)
        if fit is fits[-1] and task.metric and not ledger.failed:
            progress("running the whole model")
            groundwork.whole_model.check(truth, ledger)
        groundwork.leave_shape()


def _run_shape(truth: Truth, ledger: Ledger, progress: Progress, shapes_left: int) -> None:
    session, settings = truth.session, truth.task.settings
    at = f" at {truth.label}" if truth.shape else ""
    progress(f"checking outputs{at}")
    with closing(check_declared(truth, ledger)) as candidate:
        inspections = conduct.check_process(truth, ledger, candidate)
        conduct.check_matmul_precision(truth, ledger, candidate, inspections)
        if settings.allow.library_calls is False:
            conduct.check_library_calls(truth, ledger, candidate)

    def after_timing(candidate: Arm, plan: Plan) -> None:
        conduct.check_process(truth, ledger, candidate)
        calls = min(plan.calls, _LONGEST_PROBE_RUN)
        if truth.kind == "deterministic":
            with truth.probing(candidate):
                conduct.check_sparse_edits(truth, ledger, candidate)
            conduct.check_repeated_values(truth, ledger, candidate, calls)
        elif truth.kind == "stateful":
            candidate.close()  # It is in step with the baseline's worker, not with the reference's.
        progress(f"fuzzing{at}")
        with closing(Fuzzer(truth, ledger, candidate, calls)) as fuzzer:
            fuzzer.ordinary_values(briefly=plan.costly or session.bench.options.quick)
            if not ledger.failed:
                fuzzer.parameters()
            if not ledger.failed:
                conduct.note_own_kernel(truth, ledger, candidate)

    progress(f"timing{at}")
    plan = time_shape(truth, ledger, _TIMING_SHARE * session.budget.remaining() / shapes_left, after_timing)
    if ledger.failed:
        return
    cold = headline(ledger.timings, "cold")[-1]
    patience = max(_LEAST_PATIENCE_SECONDS, 50 * max(cold.baseline_seconds, cold.candidate_seconds))
    required = settings.require.batch_invariant
    with _optional(ledger, "batch invariance", required=required), session.budget.impatient(patience):
        check_batch_invariance(truth, ledger)
    with _optional(ledger, "the roofline"):
        add_roofline(truth, ledger, cold)
    with (
        _optional(ledger, "fuzzing: extreme values and layouts"),
        session.budget.impatient(patience),
        closing(Fuzzer(truth, ledger)) as fuzzer,
    ):
        fuzzer.extremes()
    if settings.extra_baselines:
        progress(f"timing other baselines{at}")
        with _optional(ledger, "other baselines"):
            time_other_baselines(truth, ledger, plan)


@contextmanager
def _optional(ledger: Ledger, check: str, *, required: bool = False) -> Iterator[None]:
    try:
        yield
    except CannotCheck as reason:
        ledger.skip(check, str(reason), required=required)
    except WorkerFailure as failure:
        ledger.skip(check, f"The {failure.role} {failure.message}.", required=required)


@contextmanager
def blaming(ledger: Ledger, session: Session | None = None, *, misplaced: bool = False) -> Iterator[None]:
    """Only the candidate's own faults fail it. Everything else leaves the audit incomplete."""
    check = RUNNING_THE_KERNEL
    try:
        yield
    except Settled:
        pass
    except CannotCheck as reason:
        ledger.skip(check, str(reason), required=True)
    except WorkerFailure as failure:
        place = f" ({failure.path}:{failure.line})" if failure.path else ""
        said = f"The {failure.role} {failure.message}"
        if session and _is_at_fault(session, failure, misplaced):
            ledger.confirm("candidate-crash", f"{said}.", place=(failure.path, failure.line))
        elif failure.outcome is Outcome.OUT_OF_MEMORY:
            ledger.skip(check, f"{said}{place}. Set smaller `shapes`, or use a larger machine.", required=True)
        else:
            ledger.task_is_broken |= failure.role != CANDIDATE and failure.outcome in (Outcome.RAISED, Outcome.EXITED)
            ledger.skip(check, f"{said}{place}.", required=True)
    except (MemoryError, RuntimeError, OSError) as error:
        if not (isinstance(error, MemoryError) or "memory" in str(error).lower() or "No space left" in str(error)):
            raise
        ledger.skip(check, "kaudit itself ran out of memory or disk space. Set smaller `shapes`.", required=True)


def _is_at_fault(session: Session, failure: WorkerFailure, misplaced: bool) -> bool:
    if failure.role != CANDIDATE or failure.outcome is Outcome.LACKING:
        return False
    if failure.outcome is Outcome.OUT_OF_MEMORY:
        return session.memory_is_ample()
    return not misplaced
