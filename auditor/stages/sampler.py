"""Takes samples from one pair of workers. Timing and checking are the same calls."""

import random
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Literal

from kaudit.auditor.fuzz.recipe import Recipe
from kaudit.auditor.harness.arm import Arm, Mode, Protocol, Run
from kaudit.auditor.harness.batch import Batch, Outputs
from kaudit.auditor.harness.failures import CannotCheck
from kaudit.auditor.harness.process import BASELINE
from kaudit.auditor.model import CacheState, Sample
from kaudit.auditor.stages.conduct import check_finished, check_inputs_kept
from kaudit.auditor.stages.diagnosis import report_wrong
from kaudit.auditor.stages.ledger import Ledger, Settled
from kaudit.auditor.stages.off_the_clock import OffTheClock
from kaudit.auditor.stages.precision import error_from_reference
from kaudit.auditor.stages.truth import Tensors, Truth

_LEFT_OUT_OF_GRAPH = (
    "A replay did not compute its outputs. A graph holds only what is launched on torch's current stream, and a "
    "launch that names no stream goes to the default one."
)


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
        self._off_the_clock = OffTheClock(truth.session, ledger)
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

    def sample(
        self,
        arms: Arms,
        calls: int,
        cache: CacheState,
        baseline_first: bool,
        *,
        lap: int | None = None,
        warm_up: bool = False,
    ) -> Sample:
        truth, session = self.truth, self.truth.session
        if not warm_up:
            session.quieten()
        start = time.perf_counter()
        batch = truth.source.draw(truth.fresh(), calls)
        self.trusted_seconds = time.perf_counter() - start
        mode: Mode | None = "graph" if self._launch == "graph" and not warm_up else None
        # The workers learn this seed, so it must not lead to the inputs'.
        protocol = Protocol(session.seeds.fresh(), cache, self.copy_outputs, mode, 0, lap, truth.output_bytes)
        runs: dict[Arm, Run] = {}
        control = None
        escapes = arms.candidate.worker.escapes
        for arm in (arms.baseline, arms.candidate) if baseline_first else (arms.candidate, arms.baseline):
            start = time.perf_counter()
            runs[arm] = arm.run(batch, protocol)
            if arm is arms.baseline:
                self.trusted_seconds += 2.5 * (time.perf_counter() - start)
        if not (warm_up or session.bench.modelled_gpu):
            start = time.perf_counter()
            control = arms.baseline.control(batch, protocol)
            self.trusted_seconds += time.perf_counter() - start
        telemetry = session.device.telemetry(session.live_workers())
        theirs, ours = runs[arms.baseline], runs[arms.candidate]
        expected = theirs.outputs
        if not self._baseline_is_reference:
            expected = truth.reference.run(batch, Protocol(protocol.seed, copy_outputs=len(batch) > 1)).outputs
        if (ours.reuses_output or theirs.reuses_output) and not self.copy_outputs:
            # Only the last result survives, so from now on both arms copy each one while the clock runs.
            self.copy_outputs, self.candidate_reuses_output = True, not theirs.reuses_output
            return self.sample(arms, calls, cache, baseline_first, lap=lap, warm_up=warm_up)
        escaped = arms.candidate.worker.escapes > escapes
        self._check(arms.candidate, batch, ours, expected, graph=mode == "graph")
        if control and self._off_the_clock.voids(arms.candidate, theirs.clock, ours.clock, control, escaped=escaped):
            del runs, theirs, ours, expected  # The next try needs the room.
            # In the other order, so that nothing which only slows the first arm, or the second, reads as a proof.
            return self.sample(arms, calls, cache, not baseline_first, lap=lap)
        return Sample(
            worker_pair=arms.number,
            calls=len(batch),
            baseline_first=baseline_first,
            baseline_seconds=theirs.seconds,
            candidate_seconds=ours.seconds,
            control_seconds=control.seconds if control else 0.0,
            through_host=session.device.through_host,
            telemetry=telemetry,
        )

    def _check(self, candidate: Arm, batch: Batch, run: Run, expected: Outputs, *, graph: bool) -> None:
        truth, ledger = self.truth, self._ledger
        check_finished(ledger, run)
        check_inputs_kept(truth, ledger, run)
        if wrong := truth.judge(batch, run, expected):
            if graph:
                raise CannotCheck(_LEFT_OUT_OF_GRAPH)
            report_wrong(truth, ledger, candidate, wrong, Recipe(), timed=True)
            raise Settled
        ledger.timed_calls_checked += len(batch)
        call = self.random.randrange(len(batch))
        got = run.outputs.of_call(call)
        error = error_from_reference(got, expected.of_call(call)) if truth.kind == "deterministic" else 0.0
        ledger.largest_timed_error = max(ledger.largest_timed_error, error)
        if error > (2 * self.least_accurate.error if self.least_accurate else 0):
            self.least_accurate = TimedCall(batch.single(call), [tensor.clone() for tensor in got], error)
