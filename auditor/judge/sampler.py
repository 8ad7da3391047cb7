"""Takes samples from one pair of workers. Timing and checking are the same calls."""

import random
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import Literal

from kaudit.auditor.ipc.failures import CannotCheck
from kaudit.auditor.ipc.recipe import Recipe
from kaudit.auditor.judge.arm import Arm, Mode, Run, RunOptions
from kaudit.auditor.judge.batch import Batch, Outputs
from kaudit.auditor.judge.off_the_clock import IdleGuard
from kaudit.auditor.judge.ownership import Ownership
from kaudit.auditor.judge.reference import Reference, Tensors, Wrong
from kaudit.auditor.model import CacheState, Sample
from kaudit.auditor.numerics.distance import error_from_reference
from kaudit.auditor.sandbox.process import BASELINE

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


@dataclass
class WrongCall(Exception):
    candidate: Arm
    wrong: Wrong


class UnfinishedCall(Exception):
    """The outputs changed after the clock had stopped."""


@dataclass
class Tally:
    """Over all timed calls of one shape."""

    guard: IdleGuard
    ownership: Ownership
    calls_checked: int = 0
    largest_error: float = 0.0
    changed_inputs: frozenset[str] = frozenset()


class Sampler:
    def __init__(
        self, reference: Reference, tally: Tally, variant: str = "plain", launch: Literal["eager", "graph"] = "eager"
    ) -> None:
        self.reference = reference
        self.random = random.Random(reference.session.seeds.fresh())
        self.copy_outputs = False
        self.candidate_reuses_output = False
        self.least_accurate: TimedCall | None = None
        self.trusted_seconds = 0.0
        """What the last sample would have cost with the baseline in both arms."""
        self._next_recipe: Recipe | None = None
        self._tally = tally
        self._variant = variant
        self._launch = launch
        task = reference.task
        self._baseline_is_reference = task.baseline == task.reference and variant == "plain"

    @contextmanager
    def arms(self, number: int) -> Iterator[Arms]:
        reference = self.reference
        with (
            closing(
                reference.session.arm(BASELINE, reference.task.baseline, reference.shape, self._variant)
            ) as baseline,
            closing(reference.start_candidate()) as candidate,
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
        reference, session, ownership = self.reference, self.reference.session, self._tally.ownership
        if not warm_up:
            session.quieten()
        start = time.perf_counter()
        recipe, self._next_recipe = self._next_recipe or reference.fresh(), reference.fresh()
        batch = reference.source.draw(recipe, calls, self._next_recipe)
        self.trusted_seconds = time.perf_counter() - start
        mode: Mode | None = "graph" if self._launch == "graph" and not warm_up else None
        # The workers learn this seed, so it must not lead to the inputs'.
        options = RunOptions(session.seeds.fresh(), cache, self.copy_outputs, mode, 0, lap, reference.output_bytes)
        runs: dict[Arm, Run] = {}
        control = None
        escapes = arms.candidate.worker.escapes
        for arm in (arms.baseline, arms.candidate) if baseline_first else (arms.candidate, arms.baseline):
            start = time.perf_counter()
            runs[arm] = arm.run(batch, options if arm is arms.baseline else replace(options, owned=ownership.owed))
            if arm is arms.baseline:
                self.trusted_seconds += 2.5 * (time.perf_counter() - start)
        # Before the control and the reference, which use the baseline's memory again.
        sides = ((arm, runs[arm]) for arm in (arms.baseline, arms.candidate))
        owes_more = ownership.finds_more(batch, self.random.randrange(len(batch)), *sides)
        if not (warm_up or session.context.modelled_gpu):
            start = time.perf_counter()
            control = arms.baseline.control(batch, options)
            self.trusted_seconds += time.perf_counter() - start
        with session.others_held():
            telemetry = session.device.telemetry(session.live_workers())
        theirs, ours = runs[arms.baseline], runs[arms.candidate]
        expected = theirs.outputs
        if not self._baseline_is_reference:
            expected = reference.arm.run(batch, RunOptions(options.seed, copy_outputs=len(batch) > 1)).outputs
        if (ours.reuses_output or theirs.reuses_output) and not self.copy_outputs:
            # Only the last result survives, so from now on both arms copy each one while the clock runs.
            self.copy_outputs, self.candidate_reuses_output = True, not theirs.reuses_output
            return self.sample(arms, calls, cache, baseline_first, lap=lap, warm_up=warm_up)
        escaped = arms.candidate.worker.escapes > escapes
        self._check(arms.candidate, batch, ours, expected, graph=mode == "graph")
        if owes_more:
            return self.sample(arms, calls, cache, baseline_first, lap=lap, warm_up=warm_up)
        if control and self._tally.guard.voids(arms.candidate, theirs.clock, ours.clock, control, escaped=escaped):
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
        reference, tally = self.reference, self._tally
        if run.unfinished:
            raise UnfinishedCall
        tally.changed_inputs |= run.changed_inputs
        if wrong := reference.judge(batch, run, expected):
            if graph:
                raise CannotCheck(_LEFT_OUT_OF_GRAPH)
            raise WrongCall(candidate, wrong)
        tally.calls_checked += len(batch)
        call = self.random.randrange(len(batch))
        got = run.outputs.of_call(call)
        error = error_from_reference(got, expected.of_call(call)) if reference.kind == "deterministic" else 0.0
        tally.largest_error = max(tally.largest_error, error)
        if error > (2 * self.least_accurate.error if self.least_accurate else 0):
            self.least_accurate = TimedCall(batch.single(call), [tensor.clone() for tensor in got], error)
