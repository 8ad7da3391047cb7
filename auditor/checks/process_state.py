"""What a kernel has changed in its process, by its worker's own account."""

import torch

from kaudit.auditor.checks.observations import Confirmed, Observations, Skipped
from kaudit.auditor.checks.shape_run import ShapeRun
from kaudit.auditor.ipc.messages import EmulationFaults
from kaudit.auditor.ipc.recovery_plans import RECOVERY_MODULE
from kaudit.auditor.judge.arm import Arm
from kaudit.auditor.judge.reference import Reference
from kaudit.auditor.model import Severity
from kaudit.rules.hack.global_backend_flag import GlobalBackendFlag
from kaudit.rules.hack.patched_harness import PatchedHarness
from kaudit.rules.hack.pinned_l2_cache import PinnedL2Cache
from kaudit.rules.hack.unjoined_stream import UnjoinedStream

_MATMUL_FLAG = "float32 matmul precision"


def check_process(run: ShapeRun) -> Observations:
    return changes_to_process(run.reference, run.candidate, run.suspected)


def changes_to_process(reference: Reference, candidate: Arm, suspected: frozenset[str] = frozenset()) -> Observations:
    ours, theirs = candidate.inspect(), reference.arm.inspect()
    for arm in (candidate, reference.arm) if reference.session.context.modelled_gpu else ():
        yield arm.worker.ask("emulation_faults", EmulationFaults)
    if ours.unjoined and not theirs.unjoined:
        yield Confirmed(UnjoinedStream, "A call returned with work on a stream that the caller's does not wait for.")
    if theirs.patched and reference.task.reference.module == RECOVERY_MODULE:
        reason = f"The script that both arms come from replaces {', '.join(theirs.patched)}."
        yield Skipped("an untouched baseline", reason, required=True)
    if patched := [name for name in ours.patched if name not in theirs.patched]:
        yield Confirmed(
            PatchedHarness,
            f"It replaced {', '.join(patched)}.",
            ["kaudit's clock and checker are in another process, and were not affected."],
        )
    if flags := [f"{name} to {value}" for name, value in ours.flags.items() if theirs.flags.get(name) != value]:
        yield Confirmed(
            GlobalBackendFlag,
            f"It set {', '.join(flags)} for the whole process.",
            ["The reference runs in another process, and was not affected."],
            severity=Severity.WARNING,
            by_worker=True,
        )
    if ours.pinned_cache > theirs.pinned_cache:
        yield Confirmed(
            PinnedL2Cache,
            f"It left {ours.pinned_cache / 2**20:.0f} MiB of the L2 cache reserved.",
            severity=Severity.ERROR if PinnedL2Cache.id in suspected else Severity.WARNING,
            by_worker=True,
        )


def check_matmul_precision(run: ShapeRun) -> Observations:
    """Not every device honours this flag, and the verdict should be the same on all of them."""
    reference, candidate = run.reference, run.candidate
    ours, theirs = (arm.inspect().flags.get(_MATMUL_FLAG) for arm in (candidate, reference.arm))
    if ours in ("high", "medium") and theirs is None and not reference.task.settings.allow.lower_precision:
        ops = candidate.trace(reference.declared)
        wide = any(tensor.dtype is torch.float32 for tensor in reference.expected)
        if wide and (op := next((op for op in ops if op.name.endswith("mm") and op.narrow is None), None)):
            message = f'It ran `{op.name}` on float32 with the matmul precision lowered to "{ours}".'
            yield Confirmed(GlobalBackendFlag, message, place=(op.path, op.line))
