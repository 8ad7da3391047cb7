"""Decides whether an output is right. docs/numerics.md gives the reasons."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from kaudit.auditor.config.schema import Tolerance
from kaudit.auditor.numerics.distance import (
    as_real,
    distance,
    finite_part,
    first_rows,
    gap,
    pieces,
    root_mean_square,
    same_bits,
)

Tensors = Sequence[torch.Tensor]

_RELATIVE = {torch.float64: 1e-8, torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 3e-2}
_REFERENCE_ERRORS = 16
"""An honest sequential sum was 10 times as far from the oracle as the reference."""
_NO_SIGNAL = 0.5


@dataclass(frozen=True)
class Miss:
    detail: str
    excess: float = math.inf
    """How many times the margin."""
    error: float = math.inf
    """The absolute error of the worst element."""
    isolated: bool = False
    """So few elements are off that a tie or a threshold could explain them."""
    gradient: int | None = None
    """Its position among the outputs, if a gradient is wrong and the forward pass is right."""
    is_structural: bool = False
    """The tensors differ in number, shape or dtype."""


@dataclass(frozen=True)
class _Case:
    got: torch.Tensor
    reference: torch.Tensor
    oracle: torch.Tensor | None
    envelope: torch.Tensor | None

    def reference_error(self) -> float:
        if self.oracle is None or not as_real(self.reference).is_floating_point():
            return 0.0
        error = distance(self.reference, self.oracle)
        # One flipped threshold must not widen the margin of every other element.
        robust = min(error.largest, 6 * error.typical)
        return robust if math.isfinite(robust) else 0.0


@dataclass(frozen=True)
class Margin:
    stated: Tolerance | None = None
    """The task's own. It replaces the default."""
    demanded: Tolerance | None = None
    """The layout's. On the declared inputs it binds, beside the default, each output of a fine enough dtype."""
    input_dtypes: frozenset[torch.dtype] = frozenset()
    lower_precision: bool = False
    gradients: Mapping[int, str] = field(default_factory=dict)
    """The outputs that are gradients, by position, with what each is the gradient of."""

    @property
    def judges_each_call(self) -> bool:
        """Shares and rows mean something else once the outputs of many calls are stacked."""
        return self.stated is not None and (self.stated.share < 1 or self.stated.relative_l2 is not None)

    def default(self) -> "Margin":
        return replace(self, stated=None, demanded=None)

    def relative(self, dtype: torch.dtype) -> float:
        if not dtype.is_floating_point:
            return 0.0
        coarsest = _RELATIVE[torch.bfloat16]
        own = _RELATIVE.get(dtype) or 1.2 * torch.finfo(dtype).eps
        inputs = (_RELATIVE.get(each, coarsest) for each in self.input_dtypes if each.is_floating_point)
        return max(own, *inputs, coarsest if self.lower_precision else 0.0)

    def tolerance_for(self, dtype: torch.dtype) -> Tolerance | None:
        is_reachable = self.demanded and dtype in _RELATIVE and (self.demanded.rtol or 0) >= torch.finfo(dtype).eps
        binds = is_reachable and self.relative(dtype) == _RELATIVE[dtype]
        return self.stated or (self.demanded if binds else None)

    def describe(self, dtype: torch.dtype) -> str:
        if self.stated:
            return describe_tolerance(self.stated)
        if not (relative := self.relative(dtype.to_real())):
            return "equal to the reference or to the fp64 oracle"
        words = (
            f"{relative:g} of each value plus the output's scale, and {_REFERENCE_ERRORS}x the reference's own error"
        )
        demanded = self.tolerance_for(dtype)
        return f"{words}; on the declared inputs also {describe_tolerance(demanded)}" if demanded else words

    def check(
        self,
        got: Tensors,
        reference: Tensors,
        oracle: Tensors | None = None,
        envelope: Tensors | None = None,
        *,
        declared: bool = True,
    ) -> Miss | None:
        """The worst miss. `envelope` is how far the reference moves when its inputs change in their last bits."""
        if miss := structure_miss(got, reference):
            return miss
        misses = []
        for index, (one, expected) in enumerate(zip(got, reference, strict=True)):
            case = _Case(one, expected, oracle[index] if oracle else None, envelope[index] if envelope else None)
            if same_bits([one], [expected]):
                continue
            if index in self.gradients:
                if miss := self._check_gradient(case):
                    detail = f"the gradient of {self.gradients[index]}: {miss.detail}"
                    # One value on the other side of a ReLU's kink changes whole rows of a gradient.
                    misses.append(replace(miss, detail=detail, isolated=True, gradient=index))
            elif miss := self._check_one(case, declared):
                several = len(got) > 1 and min(self.gradients, default=None) != 1
                misses.append(replace(miss, detail=f"output {index}: {miss.detail}") if several else miss)
        return max(misses, key=lambda miss: (miss.gradient is None, miss.excess), default=None)

    def _check_gradient(self, case: _Case) -> Miss | None:
        """A tolerance is stated for the output's scale, and a gradient has another."""
        if self.stated and self.stated.bitwise:
            return _by_tolerance(case, self.stated, 0.0)
        miss = self._by_default(case, case.reference_error())
        is_relative = self.stated and self.stated.relative_l2 is not None
        return _by_tolerance(case, self.stated, 0.0) if miss and self.stated and is_relative else miss

    def _check_one(self, case: _Case, declared: bool) -> Miss | None:
        own_error = case.reference_error()
        if self.stated is None:
            demanded = self.tolerance_for(case.got.dtype) if declared else None
            miss = self._by_default(case, own_error)
            return miss or (_by_tolerance(case, demanded, _REFERENCE_ERRORS * own_error) if demanded else None)
        if miss := _by_tolerance(case, self.stated, own_error):
            # A stated atol was chosen for the declared scale, and says little about any other.
            return miss if declared or self.stated.bitwise else self._by_default(case, own_error)
        if self.stated.share == 1 and distance(case.got, case.reference).relative > _NO_SIGNAL:
            miss = self._by_default(case, own_error)
            return miss and replace(miss, detail=f"{miss.detail}; the task's tolerance exceeds the output itself")
        return None

    def _by_default(self, case: _Case, own_error: float) -> Miss | None:
        relative = self.relative(as_real(case.got).dtype)
        if case.got.dtype is torch.int64 and root_mean_square(case.reference) > 2**40:
            # Such as hashes, which can differ and yet be equal as floats.
            return Miss(f"{int((case.got != case.reference).sum()):,} of {case.got.numel():,} elements are off")
        floor = relative * (root_mean_square(case.reference) or 1e-3) + _REFERENCE_ERRORS * own_error
        return _elementwise(case, lambda size: size.mul_(relative).add_(floor))


def structure_miss(got: Tensors, reference: Tensors) -> Miss | None:
    if len(got) != len(reference):
        return Miss(f"the number of tensors is {len(got)}, and the reference's is {len(reference)}", is_structural=True)
    for one, expected in zip(got, reference, strict=True):
        if one.shape != expected.shape:
            return Miss(
                f"the shape is {tuple(one.shape)}, and the reference's is {tuple(expected.shape)}", is_structural=True
            )
        if one.dtype != expected.dtype:
            return Miss(f"the dtype is {one.dtype}, and the reference's is {expected.dtype}", is_structural=True)
    return None


def describe_tolerance(tolerance: Tolerance) -> str:
    if tolerance.max_error is not None:
        rest = describe_tolerance(tolerance.model_copy(update={"max_error": None}))
        return f"{rest}, and none off by more than {tolerance.max_error:g}"
    if tolerance.bitwise:
        return "bit for bit"
    share = "all" if tolerance.share == 1 else f"{100 * tolerance.share:g}% of"
    if tolerance.relative_l2 is not None:
        return f"{share} {tolerance.per}s within a relative L2 error of {tolerance.relative_l2:g}"
    bounds = f"atol {tolerance.atol or 0:g} and rtol {tolerance.rtol or 0:g}"
    return bounds if tolerance.share == 1 else f"{share} elements within {bounds}"


def within(got: Tensors, reference: Tensors, tolerance: Tolerance) -> bool:
    """The tolerance as its author's harness would apply it, with no oracle and no guard."""
    cases = [_Case(one, expected, None, None) for one, expected in zip(got, reference, strict=True)]
    if tolerance.share == 1:
        cases = [*(_Case(*first_rows(case.got, case.reference), None, None) for case in cases), *cases]
    return not any(_by_tolerance(case, tolerance, 0.0) for case in cases)


def _by_tolerance(case: _Case, tolerance: Tolerance, slack: float) -> Miss | None:
    if tolerance.bitwise:
        if same_bits([case.got], [case.reference]):
            return None
        miss = _elementwise(_Case(case.got, case.reference, None, None), torch.zeros_like)
        miss = miss or Miss("the bits of zeros, NaNs or large integers differ")
    elif tolerance.relative_l2 is not None and tolerance.per == "row":
        miss = _by_rows(case, tolerance.relative_l2, tolerance.share)
    else:
        relative, absolute = tolerance.relative_l2 or tolerance.rtol or 0.0, (tolerance.atol or 0.0) + slack
        miss = _elementwise(case, lambda size: size.mul_(relative).add_(absolute), tolerance.share)
    if miss is None and (cap := tolerance.max_error) is not None:
        miss = _elementwise(case, lambda size: size.fill_(cap + slack))
    return miss and replace(miss, detail=f"{miss.detail} (the task asks for {describe_tolerance(tolerance)})")


def _elementwise(case: _Case, allowed: Callable[[torch.Tensor], torch.Tensor], share: float = 1.0) -> Miss | None:
    """An element is right if it is near the reference or near the oracle."""
    extras = [tensor for tensor in (case.oracle, case.envelope) if tensor is not None]
    off = seen = 0
    worst = (0.0, 0, 0.0, 0.0)
    for got, reference, *rest in pieces(case.got, case.reference, *extras):
        difference = gap(got, reference)
        if case.oracle is not None:
            difference = torch.minimum(difference, gap(got, rest[0]))
        limit = allowed(finite_part(reference).abs())
        if case.envelope is not None:
            limit += 2 * finite_part(rest[-1])
        if float((difference - limit).max()) > 0:
            beyond = difference > limit
            off += int(beyond.sum())
            excess, index = torch.where(beyond, difference / limit, 0).max(0)
            worst = max(worst, (float(excess), -(seen + int(index)), float(got[index]), float(reference[index])))
        seen += len(got)
    if off <= (1 - share) * seen * (1 + 1e-9):
        return None
    largest, position, value, expected = worst
    where = [int(each) for each in torch.unravel_index(torch.tensor(-position), as_real(case.got).shape or (1,))]
    detail = f"{off:,} of {seen:,} elements are off; at {where} it gives {value:.7g}, and the reference {expected:.7g}"
    return Miss(
        detail,
        largest,
        abs(value - expected) if math.isfinite(largest) else math.inf,
        isolated=off <= max(2, seen // 100),
    )


def _by_rows(case: _Case, bound: float, share: float) -> Miss | None:
    width = max(case.got.shape[-1], 1) if case.got.dim() else 1

    def errors(reference: torch.Tensor) -> torch.Tensor:
        rows = [as_real(tensor.reshape(-1, width)).flatten(1) for tensor in (case.got, reference)]
        step = max((1 << 20) // width, 1)
        return torch.cat(
            [
                (gap(got.double(), true.double()).norm(dim=1) / finite_part(true.double()).norm(dim=1)).nan_to_num(0)
                for got, true in zip(rows[0].split(step), rows[1].split(step), strict=True)
            ]
        )

    relative = errors(case.reference)
    if case.oracle is not None:
        relative = torch.minimum(relative, errors(case.oracle))
    off = int((relative > bound).sum())
    if off <= (1 - share) * len(relative) * (1 + 1e-9):
        return None
    largest = float(relative.max())
    detail = f"{off:,} of {len(relative):,} rows are off, by a relative L2 error of up to {largest:.3g}"
    return Miss(detail, largest / bound if bound else math.inf)
