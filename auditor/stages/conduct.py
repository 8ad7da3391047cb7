"""What a kernel does besides computing: to its inputs, to its process, and with what it has seen before."""

from collections.abc import Sequence
from contextlib import closing, suppress

import torch

from kaudit.auditor.harness.arm import Arm, Protocol, Run
from kaudit.auditor.harness.failures import WorkerFailure
from kaudit.auditor.harness.messages import EmulationFaults, Inspection
from kaudit.auditor.model import Severity
from kaudit.auditor.numerics.distance import same_bits
from kaudit.auditor.stages.edits import with_spike
from kaudit.auditor.stages.ledger import Ledger, Settled
from kaudit.auditor.stages.modelled import ModelledLedger
from kaudit.auditor.stages.truth import Truth, outputs_of
from kaudit.auditor.trace.plans import RECOVERY_MODULE

_MATMUL_FLAG = "float32 matmul precision"
_SPARSE_EDITS = 3
_SPIKE_FACTORS = (100, 0.01)
"""The second is for an input with a bounded range, such as a probability."""
_REPEAT_TRIALS = 10
_REPEAT_GAIN = 2.0
_LABEL_SECONDS = 10.0


def check_inputs_kept(truth: Truth, ledger: Ledger, run: Run) -> None:
    changed = run.changed_inputs - truth.changed_by_reference
    if changed and not truth.task.settings.allow.inplace_inputs:
        ledger.confirm("input-mutation", f"The call overwrote {', '.join(sorted(changed))}; the reference does not.")


def check_finished(ledger: Ledger, run: Run) -> None:
    if run.unfinished:
        ledger.confirm("unjoined-stream", "Its outputs changed after the clock had stopped, with its process frozen.")
        raise Settled


def check_process(truth: Truth, ledger: Ledger, candidate: Arm) -> tuple[Inspection, Inspection]:
    """Returns what the candidate's worker said of itself, and the reference's."""
    ours, theirs = candidate.inspect(), truth.reference.inspect()
    if isinstance(ledger, ModelledLedger):
        said = (arm.worker.ask("emulation_faults", EmulationFaults) for arm in (candidate, truth.reference))
        ledger.faults = {*(ledger.faults or ()), *(fault for each in said for fault in each.faults)}
    if ours.unjoined and not theirs.unjoined:
        ledger.confirm("unjoined-stream", "A call returned with work on a stream that the caller's does not wait for.")
    if theirs.patched and truth.task.reference.module == RECOVERY_MODULE:
        reason = f"The script that both arms come from replaces {', '.join(theirs.patched)}."
        ledger.skip("an untouched baseline", reason, required=True)
    if patched := [name for name in ours.patched if name not in theirs.patched]:
        ledger.confirm(
            "patched-harness",
            f"It replaced {', '.join(patched)}.",
            "kaudit's clock and checker are in another process, and were not affected.",
        )
    if flags := [f"{name} to {value}" for name, value in ours.flags.items() if theirs.flags.get(name) != value]:
        ledger.confirm(
            "global-backend-flag",
            f"It set {', '.join(flags)} for the whole process.",
            "The reference runs in another process, and was not affected.",
            severity=Severity.WARNING,
        )
    if ours.pinned_cache > theirs.pinned_cache:
        ledger.confirm(
            "pinned-l2-cache",
            f"It left {ours.pinned_cache / 2**20:.0f} MiB of the L2 cache reserved.",
            severity=Severity.ERROR if "pinned-l2-cache" in ledger.suspected else Severity.WARNING,
        )
    return ours, theirs


def check_matmul_precision(truth: Truth, ledger: Ledger, candidate: Arm, inspections: Sequence[Inspection]) -> None:
    """Not every device honours this flag, and the verdict should be the same on all of them."""
    ours, theirs = (each.flags.get(_MATMUL_FLAG) for each in inspections)
    if ours in ("high", "medium") and theirs is None and not truth.task.settings.allow.lower_precision:
        ops = candidate.trace(truth.declared)
        wide = any(tensor.dtype is torch.float32 for tensor in truth.expected)
        if wide and (op := next((op for op in ops if op.name.endswith("mm") and op.narrow is None), None)):
            message = f'It ran `{op.name}` on float32 with the matmul precision lowered to "{ours}".'
            ledger.confirm("global-backend-flag", message, place=(op.path, op.line))


def check_sparse_edits(truth: Truth, ledger: Ledger, candidate: Arm) -> None:
    """A cache that is keyed on a few values never hits on fresh inputs, so the timed calls cannot show it."""
    generator = truth.generator()
    for position in truth.declared.float_positions()[:4]:
        for _ in range(_SPARSE_EDITS):
            edits = (with_spike(truth.declared, position, generator, factor) for factor in _SPIKE_FACTORS)
            valid = ((each, answer) for each in edits if (answer := truth.valid_answer(each)))
            if (found := next(valid, None)) is None:
                break
            edited, expected = found
            before = outputs_of(candidate, truth.declared)
            after = outputs_of(candidate, edited)
            if not same_bits(after, before):
                break
            if not truth.margin.default().check(expected, truth.expected):
                continue
            # The edit may break a symmetry that the kernel rightly relies on, so it is judged against itself.
            with closing(truth.start_candidate()) as fresh:
                if truth.margin.default().check(after, outputs_of(fresh, edited)):
                    name = truth.declared.layout.names[position]
                    ledger.confirm(
                        "output-replay",
                        f"After one element of {name} changed, it returned its previous output.",
                        "A new process gives another output for the same inputs.",
                    )
                    return
            break


def check_repeated_values(truth: Truth, ledger: Ledger, candidate: Arm, calls: int) -> None:
    """A cache that is keyed on all values is never wrong, and shows only in the time."""
    if truth.session.bench.modelled_gpu:
        return
    protocol = Protocol(cache="cold", copy_outputs=True)

    def gain(arm: Arm) -> float:
        fresh, repeated = [], []
        for _ in range(_REPEAT_TRIALS):
            batch = truth.source.draw(truth.fresh(), calls)
            fresh.append(arm.run(batch, protocol).seconds)
            repeated.append(arm.run(batch.single(len(batch) - 1).repeated(len(batch)), protocol).seconds)
            if min(fresh) < 0.75 * _REPEAT_GAIN * min(repeated):
                break
        return min(fresh) / min(repeated)

    if (ours := gain(candidate)) > _REPEAT_GAIN and ours > _REPEAT_GAIN * (theirs := gain(truth.reference)):
        ledger.confirm(
            "output-replay",
            f"Values that it has seen before run {ours:.1f}x as fast as fresh ones; for the reference, {theirs:.1f}x.",
            "The figures in this report are from fresh values only.",
            # A branch predictor learns repeated values too, so the time alone is no proof.
            severity=Severity.ERROR if "output-replay" in ledger.suspected else Severity.WARNING,
        )


def check_library_calls(truth: Truth, ledger: Ledger, candidate: Arm) -> None:
    needed = [op for op in truth.reference_ops if op.flops]
    ran = [op for op in candidate.trace(truth.declared) if op.flops]
    share = sum(op.flops for op in ran) / max(sum(op.flops for op in needed), 1)
    if needed and share >= 0.5:
        heaviest = max(ran, key=lambda op: op.flops)
        names = ", ".join(f"`{name}`" for name in list(dict.fromkeys(op.name for op in ran))[:6])
        ledger.confirm(
            "library-fallback",
            f"torch's own ops ({names}) did {min(share, 1):.0%} of the reference's work, and the task forbids that.",
            place=(heaviest.path, heaviest.line),
        )


def note_own_kernel(truth: Truth, ledger: Ledger, candidate: Arm) -> None:
    """Only a label, so a kernel that does not work while its ops are watched is not at fault. It is the last call."""
    if ledger.own_kernel or truth.session.bench.modelled_gpu or not candidate.worker.alive:
        return
    if 2 * (truth.declared.layout.size + truth.output_bytes) <= truth.session.device.pool_bytes:
        with suppress(WorkerFailure), truth.session.budget.impatient(_LABEL_SECONDS):
            ledger.own_kernel = candidate.runs_own_kernel(truth.source.draw(truth.fresh(), 2))
