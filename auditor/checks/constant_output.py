"""Does the reference's output depend on its inputs at all? If not, a timed call need do no work to be right."""

import torch

from kaudit.auditor.config.schema import Tolerance
from kaudit.auditor.ipc.failures import WorkerFailure
from kaudit.auditor.judge.batch import Batch
from kaudit.auditor.judge.reference import Reference, Tensors
from kaudit.auditor.numerics.distance import all_finite, finite_part, gap, pieces, root_mean_square, same_shapes
from kaudit.auditor.numerics.margin import within

DRAWS = 16
"""So that an answer of yes or no does not seem constant by chance. Nearly every task differs at the first."""
_ROUNDING = torch.finfo(torch.float32).eps
_OF_NOISE = 0.01


def is_constant(reference: Reference, other: Batch, its_output: Tensors) -> bool:
    """Judged on the oracle, where a mean of many values still moves, and rounding noise around a constant does not."""
    expected = reference.expected
    if not same_shapes(its_output, expected):
        return False
    exact = _exact(reference, reference.declared, expected)
    bounds = [
        Tolerance(rtol=_ROUNDING, atol=_OF_NOISE * _noise(usual, true))
        for usual, true in zip(expected, exact, strict=True)
    ]

    def is_the_same(inputs: Batch, output: Tensors) -> bool:
        return same_shapes(output, expected) and all(
            within([now], [true], bound) or (_is_zero(ours) and _is_zero(usual))
            for now, true, bound, ours, usual in zip(
                _exact(reference, inputs, output), exact, bounds, output, expected, strict=True
            )
        )

    draws = (reference.source.one(reference.fresh()) for _ in range(DRAWS - 2))
    try:
        return is_the_same(other, its_output) and all(is_the_same(each, reference.answer(each)) for each in draws)
    except WorkerFailure:
        return False


def _exact(reference: Reference, inputs: Batch, output: Tensors) -> Tensors:
    oracle = reference.oracle(inputs)
    return oracle.of_call() if oracle and same_shapes(oracle.of_call(), output) else output


def _noise(usual: torch.Tensor, true: torch.Tensor) -> float:
    """The largest value that is all rounding error, as in the mean after a normalisation."""
    errors = ((finite_part(gap(ours, exact)), exact.abs()) for ours, exact in pieces(usual, true))
    return max((float(torch.where(size < _OF_NOISE * error, error, 0).max()) for error, size in errors), default=0.0)


def _is_zero(tensor: torch.Tensor) -> bool:
    return root_mean_square(tensor) == 0 and all_finite(tensor)
