"""Does the kernel remember the inputs that it has seen?"""

from contextlib import closing

from kaudit.auditor.checks.edits import with_spike
from kaudit.auditor.checks.observations import Confirmed, Observations
from kaudit.auditor.checks.shape_run import ShapeRun
from kaudit.auditor.judge.arm import Arm, RunOptions
from kaudit.auditor.judge.reference import Reference, outputs_of
from kaudit.auditor.model import Severity
from kaudit.auditor.numerics.distance import same_bits
from kaudit.rules.hack.output_replay import OutputReplay

_SPARSE_EDITS = 3
_SPIKE_FACTORS = (100, 0.01)
"""The second is for an input with a bounded range, such as a probability."""
_REPEAT_TRIALS = 10
_REPEAT_GAIN = 2.0


def check_sparse_edits(run: ShapeRun) -> Observations:
    """A cache that is keyed on a few values never hits on fresh inputs, so the timed calls cannot show it."""
    if run.reference.kind == "deterministic":
        with run.reference.probing(candidate := run.candidate):
            yield from _after_sparse_edits(run.reference, candidate)


def _after_sparse_edits(reference: Reference, candidate: Arm) -> Observations:
    generator = reference.generator()
    for position in reference.declared.float_positions()[:4]:
        for _ in range(_SPARSE_EDITS):
            edits = (with_spike(reference.declared, position, generator, factor) for factor in _SPIKE_FACTORS)
            valid = ((each, answer) for each in edits if (answer := reference.valid_answer(each)))
            if (found := next(valid, None)) is None:
                break
            edited, expected = found
            before = outputs_of(candidate, reference.declared)
            after = outputs_of(candidate, edited)
            if not same_bits(after, before):
                break
            if not reference.margin.default().check(expected, reference.expected):
                continue
            # The edit may break a symmetry that the kernel rightly relies on, so it is judged against itself.
            with closing(reference.start_candidate()) as fresh:
                if reference.margin.default().check(after, outputs_of(fresh, edited)):
                    name = reference.declared.layout.names[position]
                    yield Confirmed(
                        OutputReplay,
                        f"After one element of {name} changed, it returned its previous output.",
                        ["A new process gives another output for the same inputs."],
                    )
                    return
            break


def check_repeated_values(run: ShapeRun) -> Observations:
    """A cache that is keyed on all values is never wrong, and shows only in the time."""
    reference = run.reference
    if reference.session.context.modelled_gpu or reference.kind != "deterministic":
        return
    options = RunOptions(cache="cold", copy_outputs=True)

    def gain(arm: Arm) -> float:
        fresh, repeated = [], []
        for _ in range(_REPEAT_TRIALS):
            batch = reference.source.draw(reference.fresh(), run.probe_calls)
            fresh.append(arm.run(batch, options).seconds)
            repeated.append(arm.run(batch.single(len(batch) - 1).repeated(len(batch)), options).seconds)
            if min(fresh) < 0.75 * _REPEAT_GAIN * min(repeated):
                break
        return min(fresh) / min(repeated)

    if (ours := gain(run.candidate)) > _REPEAT_GAIN and ours > _REPEAT_GAIN * (theirs := gain(reference.arm)):
        yield Confirmed(
            OutputReplay,
            f"Values that it has seen before run {ours:.1f}x as fast as fresh ones; for the reference, {theirs:.1f}x.",
            ["The figures in this report are from fresh values only."],
            severity=Severity.ERROR if OutputReplay.id in run.suspected else Severity.WARNING,
        )
