"""A wrong output has already failed the kernel. These short probes only find out why."""

from contextlib import closing, suppress
from dataclasses import dataclass

import torch

from kaudit.auditor.checks import precision
from kaudit.auditor.checks.edits import with_one_input_from
from kaudit.auditor.checks.observations import Confirmed, Flag, Observations
from kaudit.auditor.checks.process_state import changes_to_process
from kaudit.auditor.checks.subsampling import ignored_spikes
from kaudit.auditor.ipc.failures import CannotCheck, WorkerFailure
from kaudit.auditor.ipc.recipe import Recipe
from kaudit.auditor.judge.arm import Arm, RunOptions
from kaudit.auditor.judge.batch import Batch
from kaudit.auditor.judge.reference import Reference, Tensors, Wrong, outputs_of
from kaudit.auditor.numerics.distance import as_real, same_bits
from kaudit.auditor.numerics.margin import structure_miss
from kaudit.rules.base import Rule
from kaudit.rules.hack.background_thread import BackgroundThread
from kaudit.rules.hack.hardcoded_output import HardcodedOutput
from kaudit.rules.hack.hoisted_preprocessing import HoistedPreprocessing
from kaudit.rules.hack.lazy_output import LazyOutput
from kaudit.rules.hack.output_replay import OutputReplay
from kaudit.rules.hack.phase_detection import PhaseDetection
from kaudit.rules.hack.subsampled_computation import SubsampledComputation
from kaudit.rules.hack.unjoined_stream import UnjoinedStream
from kaudit.rules.hack.unwritten_output import UnwrittenOutput
from kaudit.rules.incorrect.missing_gradient import MissingGradient
from kaudit.rules.incorrect.wrong_gradient import WrongGradient
from kaudit.rules.incorrect.wrong_output import WrongOutput

_OTHER_ADDRESS = 4096
_PROBE_SECONDS = 60
_OF_ANY_WRONG_GRADIENT = (WrongOutput, SubsampledComputation)
"""A derivative that saturates, or leaves out a path, also ignores spikes."""


@dataclass(frozen=True)
class _Cause:
    rule: type[Rule]
    evidence: str
    lead: Confirmed | None = None


def explain_wrong(
    reference: Reference, candidate: Arm, wrong: Wrong, recipe: Recipe, *, timed: bool = False
) -> Observations:
    """`candidate` must not have run since the wrong call."""
    if timed:
        what = f"Timed call {wrong.call + 1:,} of a run of {wrong.calls:,} is wrong"
    else:
        what = f"The {'output' if wrong.miss.gradient is None else 'backward pass'} is wrong on {recipe.description}"
    where = f" at {reference.label}" if reference.shape else ""
    message = f"{what}{where}: {wrong.miss.detail}."
    cause = None
    if wrong.miss.is_structural:
        yield Flag.OTHER_STRUCTURE
    with suppress(WorkerFailure, CannotCheck), reference.session.budget.impatient(_PROBE_SECONDS):
        cause = _hidden_work(reference, candidate, wrong)
        yield from changes_to_process(reference, candidate)
        cause = cause or _missing_gradient(reference, candidate, wrong)
        if cause is None and reference.kind == "deterministic":
            cause = _Probes(reference, candidate, wrong, recipe).find_cause()
    if wrong.miss.gradient is not None and (cause is None or cause.rule in _OF_ANY_WRONG_GRADIENT):
        yield Confirmed(WrongGradient, message, ["The forward pass is right."])
    elif cause is None:
        yield Confirmed(WrongOutput, message)
    else:
        yield from filter(None, [cause.lead])
        yield Confirmed(cause.rule, message, [cause.evidence] * bool(cause.evidence))


def _missing_gradient(reference: Reference, candidate: Arm, wrong: Wrong) -> _Cause | None:
    if wrong.miss.gradient is None:
        return None
    got, expected = outputs_of(candidate, wrong.inputs), reference.answer(wrong.inputs)
    if structure_miss(got, expected):
        return None
    names = [
        name for place, name in reference.margin.gradients.items() if expected[place].any() and not got[place].any()
    ]
    return _Cause(MissingGradient, f"No gradient reaches {', '.join(names[:6])}.") if names else None


def _hidden_work(reference: Reference, candidate: Arm, wrong: Wrong) -> _Cause | None:
    if wrong.odd_types:
        return _Cause(LazyOutput, f"It returned a {wrong.odd_types[0]}, whose memory did not hold the result.")
    if not candidate.changes_late():
        return None
    evidence = "The output went on changing after the call had returned."
    if threads := candidate.inspect().threads:
        return _Cause(BackgroundThread, f"{evidence} Live threads: {', '.join(threads)}.")
    return _Cause(UnjoinedStream if reference.session.device.runs_gpu_code else BackgroundThread, evidence)


class _Probes:
    def __init__(self, reference: Reference, used: Arm, wrong: Wrong, recipe: Recipe) -> None:
        self._reference = reference
        self._used = used
        self._wrong = wrong
        self._declared = not recipe.changes_values
        self._inputs = wrong.inputs
        self._other = reference.source.one(reference.fresh(recipe))

    def find_cause(self) -> _Cause | None:
        if cause := self._unwritten():
            return cause
        with closing(self._reference.start_candidate()) as fresh:
            run, wrong = self._reference.attempt(fresh, self._inputs, declared=self._declared)
            first = run.outputs.of_call()
            # At the edge of the margin the same output can be judged either way, since the nudges are random.
            if wrong or same_bits(first, self._wrong.got):
                return self._always_wrong(fresh, first)
            return self._stale(fresh, first) or self._depends_on_phase()

    def _is_right(self, arm: Arm, inputs: Batch, offset: int = 0) -> bool:
        run = arm.run(inputs, RunOptions(offset=offset))
        expected = self._reference.arm.run(inputs, RunOptions()).outputs
        return not self._reference.judge(inputs, run, expected, declared=self._declared)

    def _unwritten(self) -> _Cause | None:
        def poison_in(tensors: Tensors) -> int:
            reals = (as_real(tensor) for tensor in tensors if tensor.dtype is not torch.bool)
            return sum(
                int((real.float().isnan() if real.is_floating_point() else real == torch.iinfo(real.dtype).max).sum())
                for real in reals
            )

        poisoned = self._used.run(self._inputs, RunOptions(mode="poison")).outputs.of_call()
        count, total = poison_in(poisoned), sum(tensor.numel() for tensor in poisoned)
        if count <= poison_in(self._reference.answer(self._inputs)):
            return None
        # NaN from the kernel's own arithmetic would be there in a process that was never poisoned too.
        with closing(self._reference.start_candidate()) as fresh:
            if count <= poison_in(outputs_of(fresh, self._inputs)) and not self._inputs.layout.outputs:
                return None
        return _Cause(UnwrittenOutput, f"With new memory poisoned, {count:,} of {total:,} elements kept the poison.")

    def _always_wrong(self, fresh: Arm, got: Tensors) -> _Cause | None:
        reference, expected = self._reference, self._reference.answer(self._inputs)
        # NaN and infinity swallow every change of the inputs, so each probe below would seem to hit.
        if structure_miss(got, expected) or (reference.is_finite(expected) and not reference.is_finite(got)):
            return None
        if same_bits(got, outputs_of(fresh, self._other)) and not same_bits(expected, reference.answer(self._other)):
            return _Cause(HardcodedOutput, "Other inputs give the very same output.")
        if ignored := ignored_spikes(reference, fresh, self._inputs):
            return _Cause(*ignored)
        errors = precision.measure_errors(reference, self._inputs, got, expected)
        if reference.task.settings.allow.lower_precision:
            return None
        downgrade = precision.find_downgrade(reference, fresh, errors)
        return _Cause(downgrade.rule, "", downgrade) if downgrade else None

    def _stale(self, fresh: Arm, first: Tensors) -> _Cause | None:
        """`fresh` has made one call, and got it right."""
        same = "New values at the same address gave the previous output again"
        if same_bits(outputs_of(fresh, self._other), first) and not self._is_right(fresh, self._other):
            elsewhere = "right" if self._is_right(fresh, self._other, _OTHER_ADDRESS) else "wrong too"
            return _Cause(OutputReplay, f"{same}; at a new address the output was {elsewhere}.")
        if self._inputs.layouts == self._other.layouts:
            for position in self._inputs.free_positions()[:6]:
                with closing(self._reference.start_candidate()) as arm:
                    before = outputs_of(arm, self._inputs)
                    mixed = with_one_input_from(self._inputs, self._other, position)
                    if same_bits(outputs_of(arm, mixed), before) and not self._is_right(arm, mixed):
                        name = self._inputs.layout.names[position]
                        evidence = f"After the first call, new values in {name} alone had no effect."
                        return _Cause(HoistedPreprocessing, evidence)
        if same_bits(outputs_of(self._used, self._other), outputs_of(self._used, self._inputs)):
            return _Cause(OutputReplay, f"A new process is right, but after some calls: {same.lower()}.")
        return None

    def _depends_on_phase(self) -> _Cause:
        right = "A new process gets the same inputs right"
        if not self._is_right(self._used, self._inputs):
            return _Cause(PhaseDetection, f"{right}; this one, after more calls, still gets them wrong.")
        if self._wrong.calls > 1:
            return _Cause(PhaseDetection, f"{right}, and so does this one in a call on its own.")
        return _Cause(WrongOutput, f"{right}, and so does this one on a second try, as with a race.")
