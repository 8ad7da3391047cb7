"""The checks of one shape, in the order in which they run. A new check is one line here."""

from collections.abc import Callable
from functools import wraps
from typing import NamedTuple

from kaudit.auditor.checks.arguments import check_arguments
from kaudit.auditor.checks.batch_invariance import check_batch_invariance
from kaudit.auditor.checks.correctness import check_declared
from kaudit.auditor.checks.fuzzing import fuzz_extremes, fuzz_ordinary_values, fuzz_parameters
from kaudit.auditor.checks.library_use import check_library_calls, note_own_kernel
from kaudit.auditor.checks.observations import Observations, skipped_for
from kaudit.auditor.checks.paths import check_paths
from kaudit.auditor.checks.phases import check_batching, check_timed_accuracy
from kaudit.auditor.checks.process_state import check_matmul_precision, check_process
from kaudit.auditor.checks.randomness import check_randomness
from kaudit.auditor.checks.replay import check_repeated_values, check_sparse_edits
from kaudit.auditor.checks.roofline import check_roofline
from kaudit.auditor.checks.shape_run import ShapeRun
from kaudit.auditor.checks.state import check_state, note_ownership
from kaudit.auditor.checks.timed_calls import check_timed_calls, note_memory, note_reused_buffer, time_other_baselines
from kaudit.auditor.ipc.failures import CannotCheck, WorkerFailure
from kaudit.auditor.sandbox.process import CANDIDATE

_LEAST_PATIENCE_SECONDS = 15.0


class Check(NamedTuple):
    run: Callable[[ShapeRun], Observations]
    step: str = ""
    """For the progress line."""
    unless_failed: bool = False


def _optional(
    name: str, check: Callable[[ShapeRun], Observations], required: Callable[[ShapeRun], bool] = lambda _: False
) -> Check:
    """For inputs that the task never declared. Trouble there is a gap, and a hang must not use up the budget."""

    @wraps(check)
    def run_patiently(run: ShapeRun) -> Observations:
        slowest = max(run.timer.seconds_a_call())
        try:
            run.change_over()  # Such inputs may corrupt a worker's memory.
            with run.session.budget.impatient(max(_LEAST_PATIENCE_SECONDS, 50 * slowest)):
                yield from check(run)
        except (WorkerFailure, CannotCheck) as cause:
            yield skipped_for(name, cause, required=required(run))

    return Check(run_patiently, unless_failed=True)


def start_next_worker(run: ShapeRun) -> Observations:
    """Only to save time: it starts while the checks before its own are running."""
    run.session.start_ahead(CANDIDATE)
    yield from ()


CHECKS = (
    Check(check_declared, "checking outputs"),
    Check(check_process),
    Check(check_matmul_precision),
    Check(check_library_calls),
    Check(check_timed_calls, "timing"),
    # These use the last timed worker, so that a kernel which changes its ways after many calls has changed them.
    Check(check_state),
    Check(note_ownership),
    Check(note_memory),
    Check(check_batching),
    Check(check_timed_accuracy),
    Check(check_process),
    Check(check_sparse_edits),
    Check(check_repeated_values),
    Check(fuzz_ordinary_values, "fuzzing"),
    Check(check_randomness, unless_failed=True),
    Check(fuzz_parameters, unless_failed=True),
    Check(check_arguments, unless_failed=True),
    Check(check_paths, unless_failed=True),
    Check(start_next_worker, unless_failed=True),
    Check(note_own_kernel, unless_failed=True),
    Check(note_reused_buffer, unless_failed=True),
    _optional("batch invariance", check_batch_invariance, lambda run: run.settings.require.batch_invariant),
    Check(start_next_worker, unless_failed=True),
    _optional("the roofline", check_roofline),
    _optional("fuzzing: extreme values and layouts", fuzz_extremes),
    Check(time_other_baselines, unless_failed=True),
)
