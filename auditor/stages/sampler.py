"""Takes samples from one pair of workers. Timing and checking are the same calls."""

import random
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import Literal

from kaudit.auditor.fuzz.recipe import Recipe
from kaudit.auditor.harness.arm import Arm, Protocol, Run
from kaudit.auditor.harness.batch import Batch, Outputs
from kaudit.auditor.harness.failures import CannotCheck
from kaudit.auditor.harness.process import BASELINE
from kaudit.auditor.model import CacheState, Sample
from kaudit.auditor.stages.conduct import check_finished, check_inputs_kept
from kaudit.auditor.stages.diagnosis import report_wrong
from kaudit.auditor.stages.ledger import Ledger, Settled
from kaudit.auditor.stages.precision import error_from_reference
from kaudit.auditor.stages.truth import Tensors, Truth

_PROVEN_ESCAPES = 5


@dataclass(frozen=True)
class Arms:
    number: int
    baseline: Arm
    candidate: Arm


@dataclass(frozen=True)
class TimedCall:
    inputs: Batch
    got: Tensors
    error: float


class Sampler:
    def __init__(
        self, truth: Truth, ledger: Ledger, variant: str = "plain", launch: Literal["eager", "graph"] = "eager"
    ) -> None:
        self.truth = truth
        self.random = random.Random(truth.session.seeds.fresh())
        self.copy_outputs = False
        self.candidate_reuses_output = False
        self.least_accurate: TimedCall | None = None
        self.trusted_seconds = 0.0
        """What the last sample would have cost with the baseline in both arms."""
        self._voided_in_a_row = 0
        self._ledger = ledger
        self._variant = variant
        self._launch = launch
        task = truth.task
        self._baseline_is_reference = task.baseline == task.reference and variant == "plain"

    @contextmanager
    def arms(self, number: int) -> Iterator[Arms]:
        truth = self.truth
        with (
            closing(truth.session.arm(BASELINE, truth.task.baseline, truth.shape, self._variant)) as baseline,
            closing(truth.start_candidate()) as candidate,
        ):
            yield Arms(number, baseline, candidate)

    def overhead(self, arms: Arms, calls: int, cache: CacheState) -> float:
        """The seconds that a run takes without any kernel."""
        batch, protocol = self.truth.declared.repeated(calls), replace(self._protocol(cache), mode="dry")
        return min(arms.baseline.run(batch, protocol).seconds for _ in range(2))

    def sample(
        self, arms: Arms, calls: int, cache: CacheState, baseline_first: bool, *, warm_up: bool = False
    ) -> Sample:
        truth, session = self.truth, self.truth.session
        start = time.perf_counter()
        batch = truth.source.draw(truth.fresh(), calls)
        self.trusted_seconds = time.perf_counter() - start
        protocol = replace(self._protocol(cache), mode=None if warm_up or self._launch == "eager" else "graph")
        runs: dict[Arm, Run] = {}
        escapes = arms.candidate.worker.escapes
        for arm in (arms.baseline, arms.candidate) if baseline_first else (arms.candidate, arms.baseline):
            start = time.perf_counter()
            runs[arm] = arm.run(batch, protocol)
            if arm is arms.baseline:
                self.trusted_seconds += 2.5 * (time.perf_counter() - start)
        telemetry = session.device.telemetry(session.live_workers())
        theirs, ours = runs[arms.baseline], runs[arms.candidate]
        expected = theirs.outputs
        if not self._baseline_is_reference:
            expected = truth.reference.run(batch, Protocol(protocol.seed, copy_outputs=len(batch) > 1)).outputs
        if (ours.reuses_output or theirs.reuses_output) and not self.copy_outputs:
            # Only the last result survives, so from now on both arms copy each one while the clock runs.
            self.copy_outputs, self.candidate_reuses_output = True, not theirs.reuses_output
            return self.sample(arms, calls, cache, baseline_first, warm_up=warm_up)
        self._check(arms.candidate, batch, ours, expected, graph=protocol.mode == "graph")
        if arms.candidate.worker.escapes > escapes:
            self._void_sample()
            return self.sample(arms, calls, cache, baseline_first, warm_up=warm_up)
        self._voided_in_a_row = 0
        return Sample(
            worker_pair=arms.number,
            calls=len(batch),
            baseline_first=baseline_first,
            baseline_seconds=theirs.seconds,
            candidate_seconds=ours.seconds,
            telemetry=telemetry,
        )

    def _void_sample(self) -> None:
        """Late accounting of CPU time can look like an escape once, but not time after time."""
        self._voided_in_a_row += 1
        if self._voided_in_a_row == _PROVEN_ESCAPES:
            message = f"In {_PROVEN_ESCAPES} samples in a row it used the CPU while it was stopped, outside the clock."
            self._ledger.confirm("background-thread", message)
            raise Settled

    def _protocol(self, cache: CacheState) -> Protocol:
        # The workers learn this seed, so it must not lead to the inputs'.
        seed = self.truth.session.seeds.fresh()
        return Protocol(seed, cache, self.copy_outputs)

    def _check(self, candidate: Arm, batch: Batch, run: Run, expected: Outputs, *, graph: bool) -> None:
        truth, ledger = self.truth, self._ledger
        check_finished(ledger, run)
        check_inputs_kept(truth, ledger, run)
        if wrong := truth.judge(batch, run, expected):
            if graph:
                raise CannotCheck(f"Replayed from a CUDA graph, its output is wrong: {wrong.miss.detail}.")
            report_wrong(truth, ledger, candidate, wrong, Recipe(), timed=True)
            raise Settled
        ledger.timed_calls_checked += len(batch)
        call = self.random.randrange(len(batch))
        got = run.outputs.of_call(call)
        error = error_from_reference(got, expected.of_call(call)) if truth.kind == "deterministic" else 0.0
        ledger.largest_timed_error = max(ledger.largest_timed_error, error)
        if error > (2 * self.least_accurate.error if self.least_accurate else 0):
            self.least_accurate = TimedCall(batch.single(call), [tensor.clone() for tensor in got], error)
