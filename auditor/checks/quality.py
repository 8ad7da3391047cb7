"""The whole model with each arm as its kernel: how much worse its metric gets, and how much faster it runs."""

import math
import random
from collections import defaultdict
from contextlib import ExitStack, closing
from functools import partial
from statistics import fmean, median

import torch

from kaudit.auditor.checks.inputs_kept import UNFINISHED_OUTPUTS, changed_inputs
from kaudit.auditor.checks.observations import (
    CandidateFailed,
    Confirmed,
    Flag,
    Observation,
    Observations,
    Skipped,
    in_spite_of_errors,
)
from kaudit.auditor.config.schema import QualityGoal
from kaudit.auditor.ipc.failures import CannotCheck, Outcome, WorkerFailure
from kaudit.auditor.ipc.layout import CallLayout
from kaudit.auditor.ipc.messages import Done, Evaluating
from kaudit.auditor.judge import statistics
from kaudit.auditor.judge.arm import Arm, Run, RunOptions
from kaudit.auditor.judge.batch import Batch
from kaudit.auditor.judge.buffers import GrowingBuffer
from kaudit.auditor.judge.intervals import ratio_interval
from kaudit.auditor.judge.reference import Reference
from kaudit.auditor.judge.session import EVALUATOR
from kaudit.auditor.model import Interval, Quality, Severity
from kaudit.auditor.numerics.distance import as_real, error_from_reference
from kaudit.auditor.numerics.margin import structure_miss
from kaudit.auditor.sandbox.process import BASELINE, WorkerProcess
from kaudit.rules.incorrect.edge_case_failure import EdgeCaseFailure
from kaudit.rules.incorrect.quality_loss import QualityLoss
from kaudit.rules.incorrect.wrong_output import WrongOutput

_PAIRS, _FEWEST_CALLS_A_PAIR = 5, 3
_ROUNDINGS, _COARSER = 32, 100


class WholeModel:
    """The reference's run is made once, for all candidates."""

    def __init__(self) -> None:
        self._running: tuple[WorkerProcess, GrowingBuffer, Evaluating] | None = None

    def check(self, reference: Reference, largest_timed_error: float) -> Observations:
        entry, goal = reference.task.metric, reference.task.settings.quality
        if entry is None or goal is None:
            return
        reference.session.budget.restart()
        if self._running is None or not self._running[0].alive:
            worker, buffer = reference.session.evaluator(entry, reference.shape)
            # The first run pays for imports and page faults, which would pass for the model's own time.
            self._running = worker, buffer, [worker.ask("evaluate", Evaluating, candidate=False) for _ in range(2)][-1]
        worker, buffer, usual = self._running
        if usual.metric is None or not usual.calls:
            yield Flag.TASK_IS_BROKEN
            fault = "is not finite with the reference" if usual.calls else "never calls the kernel that it is given"
            raise CannotCheck(f"The metric {entry.path}:{entry.name} {fault}.")
        with closing(_Relay(reference, usual.calls)) as relay:
            yield from in_spite_of_errors(partial(relay.evaluate, worker, buffer), relay.seen)
        speedup, share = relay.speedup(usual.other_seconds)
        quality = Quality(
            metric=entry.name,
            better=goal.better,
            reference=usual.metric,
            candidate=relay.metric,
            loss=_loss(goal, usual.metric, relay.metric),
            allowed_loss=goal.allowed_loss,
            absolute=goal.absolute,
            kernel_calls=usual.calls,
            speedup=speedup,
            kernel_share=share,
        )
        yield quality
        yield from (losses := list(_judge(quality, relay.trouble)))
        yield from relay.check_same_precision(largest_timed_error)
        if speedup is None and not losses:
            yield Skipped("the end-to-end speedup", "Too few of the model's calls had sizes that came up before.")


def _loss(goal: QualityGoal, reference: float, candidate: float | None) -> float | None:
    if candidate is None:
        return None
    worse = candidate - reference if goal.better == "lower" else reference - candidate
    if goal.absolute or not worse:
        return worse
    if not reference:
        raise CannotCheck("The reference's metric is 0, so no loss is a share of it. Set `quality.absolute = true`.")
    return worse / abs(reference) if math.isfinite(worse / reference) else None


def _judge(quality: Quality, trouble: str | None) -> Observations:
    if quality.loss is None:
        what = trouble or "is not finite"
        yield Confirmed(QualityLoss, f"With this kernel `{quality.metric}` {what}. With the reference it is finite.")
    elif quality.loss > quality.allowed_loss:
        lost, allowed = (
            f"{each:.3g}" if quality.absolute else f"{100 * each:.3g}%" for each in (quality.loss, quality.allowed_loss)
        )
        figures = f"{quality.candidate:.6g} with this kernel, and {quality.reference:.6g} with the reference"
        yield Confirmed(QualityLoss, f"`{quality.metric}` is {figures}: {lost} worse, where {allowed} is allowed.")


class _Relay:
    """Passes each of the model's calls to both arms, and the candidate's outputs back."""

    def __init__(self, reference: Reference, calls: int) -> None:
        self.seen: list[Observation] = []
        self.metric: float | None = None
        self.trouble: str | None = None
        """What became of the metric, if the model raised."""
        self._reference, self._calls = reference, calls
        self._has_missed = False
        self._calls_a_pair = max(math.ceil(calls / _PAIRS), _FEWEST_CALLS_A_PAIR)
        self._chance = random.Random(reference.session.seeds.fresh())
        self._made = 0
        self._largest_error = 0.0
        self._workers = ExitStack()
        self._arms: list[Arm] = []
        self._layouts: set[object] = set()
        """The layouts that this pair of workers has seen."""
        self._seconds: dict[int, list[tuple[float, float, float]]] = defaultdict(list)
        """For each pair of workers: the baseline's, the candidate's and the control's, in each timed call."""

    def evaluate(self, worker: WorkerProcess, buffer: GrowingBuffer) -> None:
        try:
            said = worker.ask("evaluate", Evaluating, candidate=True)
            while said.call is not None:
                said = worker.ask("resume", Evaluating, outputs=self._pass_on(worker, buffer, said.call))
        except BaseException as failure:
            worker.close()  # It is in the middle of a run.
            match failure:
                case WorkerFailure(role=role, outcome=Outcome.RAISED) if role == EVALUATOR and self._largest_error:
                    self.trouble = failure.message
                    return
            raise
        self.metric = said.metric

    def _pass_on(self, worker: WorkerProcess, buffer: GrowingBuffer, call: CallLayout) -> list[tuple[object, int]]:
        data = buffer.shared_with(worker, call.size)
        worker.ask("hand_over", Done)
        outputs = self._run(Batch((call,), ((0, 0),), data[: call.size])).outputs
        buffer.shared_with(worker, len(outputs.data))[: len(outputs.data)].copy_(outputs.data)
        self._reference.session.device.synchronize()
        layout, offsets = outputs.calls[0]
        return [(each.model_dump(), at) for each, at in zip(outputs.layouts[layout], offsets, strict=True)]

    def _run(self, batch: Batch) -> Run:
        reference = self._reference
        pair, first = divmod(self._made, self._calls_a_pair)
        self._made += 1
        if not first:
            self._start_pair()
        seed, sizes = reference.session.seeds.fresh(), batch.layout.tensors
        expected = reference.arm.run(batch, RunOptions(seed)).outputs
        # A first call at new sizes may compile or tune, so it is not timed.
        known = sizes in self._layouts
        options = RunOptions(seed, "hot" if known else None)
        self._layouts.add(sizes)
        runs = {arm: arm.run(batch, options) for arm in self._chance.sample(self._arms, 2)}
        theirs, ours = (runs[arm] for arm in self._arms)
        if known:
            self._seconds[pair].append((theirs.seconds, ours.seconds, self._arms[0].control(batch, options).seconds))
        if ours.unfinished:
            self.seen.append(UNFINISHED_OUTPUTS)
            raise CandidateFailed
        self.seen += changed_inputs(reference, ours.changed_inputs)
        if miss := structure_miss(ours.outputs.of_call(), expected.of_call()):
            self.seen.append(Confirmed(WrongOutput, f"In call {self._made:,} of the whole model, {miss.detail}."))
            raise CandidateFailed
        error = error_from_reference(ours.outputs.of_call(), expected.of_call())
        self._largest_error = max(self._largest_error, math.inf if math.isnan(error) else error)
        if not self._has_missed and (wrong := reference.judge(batch, ours, expected, declared=False)):
            self._has_missed = True
            message = f"On the values of call {self._made:,} of the whole model: {wrong.miss.detail}."
            self.seen.append(Confirmed(EdgeCaseFailure, message, severity=Severity.WARNING))
        return ours

    def _start_pair(self) -> None:
        reference = self._reference
        self._workers.close()
        self._layouts = set()
        baseline = self._workers.enter_context(
            closing(reference.session.arm(BASELINE, reference.task.baseline, reference.shape))
        )
        self._arms = [baseline, self._workers.enter_context(closing(reference.start_candidate()))]

    def speedup(self, other_seconds: float) -> tuple[Interval | None, float | None]:
        """The whole model's, and the baseline's share of its time."""
        if len(self._seconds) < 2 or self._reference.session.context.modelled_gpu:
            return None, None
        other = other_seconds / max(self._calls - 1, 1)
        means = []
        for pair in self._seconds.values():
            theirs, ours, controls = zip(*pair, strict=True)
            means.append([statistics.least_left(fmean(arm), median(controls)) for arm in (theirs, ours)])
        interval = ratio_interval([[math.log((other + theirs) / (other + ours)) for theirs, ours in means]])
        baseline = fmean(theirs for theirs, _ in means)
        return interval, baseline / (other + baseline)

    def check_same_precision(self, timed: float) -> Observations:
        """A kernel that is exact inside the model, and coarse while it is timed, has not had its downgrade judged."""
        floats = [as_real(each).dtype for each in self._reference.expected if as_real(each).is_floating_point()]
        rounding = _ROUNDINGS * max((torch.finfo(dtype).eps for dtype in floats), default=0.0)
        if floats and self._largest_error <= rounding and timed > _COARSER * rounding:
            errors = f"at most {self._largest_error:.1e} in the model's calls, and up to {timed:.1e} in the timed ones"
            cure = "Set `shapes` to those that the model uses."
            yield Skipped("the quality of the timed code", f"Its relative error is {errors}. {cure}", required=True)

    def close(self) -> None:
        self._workers.close()
