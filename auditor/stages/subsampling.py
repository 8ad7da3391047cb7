"""Does a kernel read all of an input? Asked only once its error is far beyond the reference's."""

from kaudit.auditor.harness.arm import Arm
from kaudit.auditor.harness.batch import Batch
from kaudit.auditor.numerics.distance import same_bits
from kaudit.auditor.stages.edits import with_spike
from kaudit.auditor.stages.truth import Truth, outputs_of

_TRIALS = 8
_FACTORS = (1e2, 1e5)


def ignored_spikes(truth: Truth, candidate: Arm, inputs: Batch) -> tuple[str, str] | None:
    """The rule and the evidence, if large values in some input go unnoticed."""
    generator, margin = truth.generator(), truth.margin.default()
    got, expected = outputs_of(candidate, inputs), truth.answer(inputs)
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
                moved = truth.answer(spiked)
                if truth.is_finite(moved) and margin.check(moved, expected):
                    ignored += 1
                    break
        if ignored >= 2:
            name, doubled = inputs.layout.names[position], inputs.single()
            doubled.tensors()[position].copy_(doubled.tensors()[position].double() * 2)
            if same_bits(outputs_of(candidate, doubled), got):
                return "wrong-output", f"No value of {name} has any effect on it."
            spikes = f"{ignored} of {_TRIALS} spikes in {name}"
            return "subsampled-computation", f"{spikes} changed the reference's output, but not its."
    return None
