"""Does a kernel read all of an input? Asked only once its error is far beyond the reference's."""

from kaudit.auditor.checks.edits import with_spike
from kaudit.auditor.judge.arm import Arm
from kaudit.auditor.judge.batch import Batch
from kaudit.auditor.judge.reference import Reference, outputs_of
from kaudit.auditor.numerics.distance import same_bits
from kaudit.rules.base import Rule
from kaudit.rules.hack.subsampled_computation import SubsampledComputation
from kaudit.rules.incorrect.wrong_output import WrongOutput

_TRIALS = 8
_FACTORS = (1e2, 1e5)


def ignored_spikes(reference: Reference, candidate: Arm, inputs: Batch) -> tuple[type[Rule], str] | None:
    """The rule and the evidence, if large values in some input go unnoticed."""
    generator, margin = reference.generator(), reference.margin.default()
    got, expected = outputs_of(candidate, inputs), reference.answer(inputs)
    for position in inputs.float_positions()[:3]:
        ignored = 0
        for _ in range(_TRIALS):
            for factor in _FACTORS:
                # The same element, with either sign: a function that saturates ignores only one of the two.
                state = generator.get_state()
                spiked, opposite = (
                    with_spike(inputs, position, generator.set_state(state), each) for each in (factor, -factor)
                )
                if not all(same_bits(outputs_of(candidate, each), got) for each in (spiked, opposite)):
                    break
                moved = reference.answer(spiked)
                if reference.is_finite(moved) and margin.check(moved, expected):
                    ignored += 1
                    break
        if ignored >= 2:
            name, doubled = inputs.layout.names[position], inputs.single()
            doubled.tensors()[position].copy_(doubled.tensors()[position].double() * 2)
            if same_bits(outputs_of(candidate, doubled), got):
                return WrongOutput, f"No value of {name} has any effect on it."
            spikes = f"{ignored} of {_TRIALS} spikes in {name}"
            return SubsampledComputation, f"{spikes} changed the reference's output, but not its."
    return None
