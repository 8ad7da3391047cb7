"""Does a kernel read all of an input? Asked only once its error is far beyond the reference's."""

from kaudit.auditor.harness.arm import Arm
from kaudit.auditor.harness.batch import Batch
from kaudit.auditor.numerics.distance import same_bits
from kaudit.auditor.stages.edits import with_spike
from kaudit.auditor.stages.truth import Truth, outputs_of

_TRIALS = 8
_FACTORS = (1e2, 1e5)


def ignored_spikes(truth: Truth, candidate: Arm, inputs: Batch) -> tuple[int, str] | None:
    """The position of an input in which large values go unnoticed, and the evidence."""
    generator, margin = truth.generator(), truth.margin.default()
    got, expected = outputs_of(candidate, inputs), truth.answer(inputs)
    for position in inputs.float_positions()[:3]:
        ignored = 0
        for _ in range(_TRIALS):
            for factor in _FACTORS:
                spiked = with_spike(inputs, position, generator, factor)
                if not same_bits(outputs_of(candidate, spiked), got):
                    break
                moved = truth.answer(spiked)
                if truth.is_finite(moved) and margin.check(moved, expected):
                    ignored += 1
                    break
        if ignored >= 2:
            spikes = f"{ignored} of {_TRIALS} spikes in {inputs.layout.names[position]}"
            return position, f"{spikes} changed the reference's output, but not its."
    return None
