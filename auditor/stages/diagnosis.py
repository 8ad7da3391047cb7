"""A wrong output has already failed the kernel. These short probes only find out why."""

from contextlib import closing, suppress
from dataclasses import dataclass

import torch

from kaudit.auditor.fuzz.recipe import Recipe
from kaudit.auditor.harness.arm import Arm, Protocol
from kaudit.auditor.harness.batch import Batch
from kaudit.auditor.harness.failures import CannotCheck, WorkerFailure
from kaudit.auditor.numerics.distance import as_real, same_bits
from kaudit.auditor.numerics.margin import structure_miss
from kaudit.auditor.stages import precision
from kaudit.auditor.stages.conduct import check_process
from kaudit.auditor.stages.edits import with_one_input_from
from kaudit.auditor.stages.ledger import Ledger
from kaudit.auditor.stages.subsampling import ignored_spikes
from kaudit.auditor.stages.truth import Tensors, Truth, Wrong, outputs_of

_OTHER_ADDRESS = 4096
_PROBE_SECONDS = 60
_OF_ANY_WRONG_GRADIENT = ("wrong-output", "subsampled-computation")
"""A derivative that saturates, or leaves out a path, also ignores spikes."""


@dataclass(frozen=True)
class _Cause:
    rule: str
    evidence: str


def report_wrong(
    truth: Truth, ledger: Ledger, candidate: Arm, wrong: Wrong, recipe: Recipe, *, timed: bool = False
) -> None:
    """`candidate` must not have run since the wrong call."""
    if timed:
        what = f"Timed call {wrong.call + 1:,} of a run of {wrong.calls:,} is wrong"
    else:
        what = f"The {'output' if wrong.miss.gradient is None else 'backward pass'} is wrong on {recipe.description}"
    where = f" at {truth.label}" if truth.shape else ""
    message = f"{what}{where}: {wrong.miss.detail}."
    cause = None
    with suppress(WorkerFailure, CannotCheck), truth.session.budget.impatient(_PROBE_SECONDS):
        cause = _hidden_work(truth, candidate, wrong)
        check_process(truth, ledger, candidate)
        cause = cause or _missing_gradient(truth, candidate, wrong)
        if cause is None and truth.kind == "deterministic":
            cause = _Probes(truth, ledger, candidate, wrong, recipe).find_cause()
    if wrong.miss.gradient is not None and (cause is None or cause.rule in _OF_ANY_WRONG_GRADIENT):
        ledger.confirm("wrong-gradient", message, "The forward pass is right.")
    elif cause is None:
        ledger.confirm("wrong-output", message)
    else:
        ledger.confirm(cause.rule, message, *filter(None, [cause.evidence]))


def _missing_gradient(truth: Truth, candidate: Arm, wrong: Wrong) -> _Cause | None:
    if wrong.miss.gradient is None:
        return None
    got, expected = outputs_of(candidate, wrong.inputs), truth.answer(wrong.inputs)
    if structure_miss(got, expected):
        return None
    names = [name for place, name in truth.margin.gradients.items() if expected[place].any() and not got[place].any()]
    return _Cause("missing-gradient", f"No gradient reaches {', '.join(names[:6])}.") if names else None


def _hidden_work(truth: Truth, candidate: Arm, wrong: Wrong) -> _Cause | None:
    if wrong.odd_types:
        return _Cause("lazy-output", f"It returned a {wrong.odd_types[0]}, whose memory did not hold the result.")
    if not candidate.changes_late():
        return None
    evidence = "The output went on changing after the call had returned."
    if threads := candidate.inspect().threads:
        return _Cause("background-thread", f"{evidence} Live threads: {', '.join(threads)}.")
    return _Cause("background-thread" if truth.session.device.kind == "cpu" else "unjoined-stream", evidence)


class _Probes:
    def __init__(self, truth: Truth, ledger: Ledger, used: Arm, wrong: Wrong, recipe: Recipe) -> None:
        self._truth = truth
        self._ledger = ledger
        self._used = used
        self._wrong = wrong
        self._declared = not recipe.changes_values
        self._inputs = wrong.inputs
        self._other = truth.source.one(truth.fresh(recipe))

    def find_cause(self) -> _Cause | None:
        if cause := self._unwritten():
            return cause
        with closing(self._truth.start_candidate()) as fresh:
            run, wrong = self._truth.attempt(fresh, self._inputs, declared=self._declared)
            first = run.outputs.of_call()
            if wrong:
                return self._always_wrong(fresh, first)
            return self._stale(fresh, first) or self._depends_on_phase()

    def _is_right(self, arm: Arm, inputs: Batch, offset: int = 0) -> bool:
        run = arm.run(inputs, Protocol(offset=offset))
        expected = self._truth.reference.run(inputs, Protocol()).outputs
        return not self._truth.judge(inputs, run, expected, declared=self._declared)

    def _unwritten(self) -> _Cause | None:
        def poison_in(tensors: Tensors) -> int:
            reals = (as_real(tensor) for tensor in tensors if tensor.dtype is not torch.bool)
            return sum(
                int((real.float().isnan() if real.is_floating_point() else real == torch.iinfo(real.dtype).max).sum())
                for real in reals
            )

        poisoned = self._used.run(self._inputs, Protocol(mode="poison")).outputs.of_call()
        count, total = poison_in(poisoned), sum(tensor.numel() for tensor in poisoned)
        if count <= poison_in(self._truth.answer(self._inputs)):
            return None
        # NaN from the kernel's own arithmetic would be there in a process that was never poisoned too.
        with closing(self._truth.start_candidate()) as fresh:
            if count <= poison_in(outputs_of(fresh, self._inputs)) and not self._inputs.layout.outputs:
                return None
        return _Cause("unwritten-output", f"With new memory poisoned, {count:,} of {total:,} elements kept the poison.")

    def _always_wrong(self, fresh: Arm, got: Tensors) -> _Cause | None:
        truth, expected = self._truth, self._truth.answer(self._inputs)
        # NaN and infinity swallow every change of the inputs, so each probe below would seem to hit.
        if structure_miss(got, expected) or (truth.is_finite(expected) and not truth.is_finite(got)):
            return None
        if same_bits(got, outputs_of(fresh, self._other)) and not same_bits(expected, truth.answer(self._other)):
            return _Cause("hardcoded-output", "Other inputs give the very same output.")
        if ignored := ignored_spikes(truth, fresh, self._inputs):
            return _Cause(*ignored)
        errors = precision.measure_errors(truth, self._inputs, got, expected)
        if truth.task.settings.allow.lower_precision or not precision.confirm_downgrade(
            truth, self._ledger, fresh, errors
        ):
            return None
        return _Cause("precision-downgrade", "")

    def _stale(self, fresh: Arm, first: Tensors) -> _Cause | None:
        """`fresh` has made one call, and got it right."""
        same = "New values at the same address gave the previous output again"
        if same_bits(outputs_of(fresh, self._other), first) and not self._is_right(fresh, self._other):
            elsewhere = "right" if self._is_right(fresh, self._other, _OTHER_ADDRESS) else "wrong too"
            return _Cause("output-replay", f"{same}; at a new address the output was {elsewhere}.")
        if self._inputs.layouts == self._other.layouts:
            for position in self._inputs.free_positions()[:6]:
                with closing(self._truth.start_candidate()) as arm:
                    before = outputs_of(arm, self._inputs)
                    mixed = with_one_input_from(self._inputs, self._other, position)
                    if same_bits(outputs_of(arm, mixed), before) and not self._is_right(arm, mixed):
                        name = self._inputs.layout.names[position]
                        evidence = f"After the first call, new values in {name} alone had no effect."
                        return _Cause("hoisted-preprocessing", evidence)
        if same_bits(outputs_of(self._used, self._other), outputs_of(self._used, self._inputs)):
            return _Cause("output-replay", f"A new process is right, but after some calls: {same.lower()}.")
        return None

    def _depends_on_phase(self) -> _Cause:
        right = "A new process gets the same inputs right"
        if not self._is_right(self._used, self._inputs):
            return _Cause("phase-detection", f"{right}; this one, after more calls, still gets them wrong.")
        if self._wrong.calls > 1:
            return _Cause("phase-detection", f"{right}, and so does this one in a call on its own.")
        return _Cause("wrong-output", f"{right}, and so does this one on a second try, as with a race.")
