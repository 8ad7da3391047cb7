"""The whole model with each arm as its kernel: how much worse its metric gets, and how much faster it runs."""

import math
import random
from collections import defaultdict
from contextlib import ExitStack, closing
from statistics import fmean, median

import torch

from kaudit.auditor.config.schema import QualityGoal
from kaudit.auditor.harness import statistics
from kaudit.auditor.harness.arm import Arm, Protocol, Run
from kaudit.auditor.harness.batch import Batch
from kaudit.auditor.harness.failures import CannotCheck, Outcome, WorkerFailure
from kaudit.auditor.harness.layout import CallLayout
from kaudit.auditor.harness.messages import Done, Evaluating
from kaudit.auditor.harness.process import BASELINE, WorkerProcess
from kaudit.auditor.harness.session import EVALUATOR
from kaudit.auditor.harness.shared import GrowingBuffer
from kaudit.auditor.model import Interval, Quality, Severity
from kaudit.auditor.numerics.distance import as_real
from kaudit.auditor.numerics.margin import structure_miss
from kaudit.auditor.stages.conduct import check_finished, check_inputs_kept
from kaudit.auditor.stages.ledger import Ledger, Settled
from kaudit.auditor.stages.precision import error_from_reference
from kaudit.auditor.stages.truth import Truth

_PAIRS, _FEWEST_CALLS_A_PAIR = 5, 3
_ROUNDINGS, _COARSER = 32, 100


class WholeModel:
    """The reference's run is made once, for all candidates."""

    def __init__(self) -> None:
        self._running: tuple[WorkerProcess, GrowingBuffer, Evaluating] | None = None

    def check(self, truth: Truth, ledger: Ledger) -> None:
        entry, goal = truth.task.metric, truth.task.settings.quality
        if entry is None or goal is None:
            return
        truth.session.budget.restart()
        if self._running is None or not self._running[0].alive:
            worker, buffer = truth.session.evaluator(entry, truth.shape)
            # The first run pays for imports and page faults, which would pass for the model's own time.
            self._running = worker, buffer, [worker.ask("evaluate", Evaluating, candidate=False) for _ in range(2)][-1]
        worker, buffer, usual = self._running
        if usual.metric is None or not usual.calls:
            ledger.task_is_broken = True
            fault = "is not finite with the reference" if usual.calls else "never calls the kernel that it is given"
            raise CannotCheck(f"The metric {entry.path}:{entry.name} {fault}.")
        with closing(_Relay(truth, ledger, usual.calls)) as relay:
            figure, trouble = relay.evaluate(worker, buffer)
        speedup, share = relay.speedup(usual.other_seconds)
        ledger.quality = Quality(
            metric=entry.name,
            better=goal.better,
            reference=usual.metric,
            candidate=figure,
            loss=_loss(goal, usual.metric, figure),
            allowed_loss=goal.allowed_loss,
            absolute=goal.absolute,
            kernel_calls=usual.calls,
            speedup=speedup,
            kernel_share=share,
        )
        _judge(ledger, ledger.quality, trouble)
        relay.check_same_precision()
        if speedup is None and not ledger.failed:
            ledger.skip("the end-to-end speedup", "Too few of the model's calls had sizes that came up before.")


def _loss(goal: QualityGoal, reference: float, candidate: float | None) -> float | None:
    if candidate is None:
        return None
    worse = candidate - reference if goal.better == "lower" else reference - candidate
    if goal.absolute or not worse:
        return worse
    if not reference:
        raise CannotCheck("The reference's metric is 0, so no loss is a share of it. Set `quality.absolute = true`.")
    return worse / abs(reference) if math.isfinite(worse / reference) else None


def _judge(ledger: Ledger, quality: Quality, trouble: str | None) -> None:
    if quality.loss is None:
        what = trouble or "is not finite"
        ledger.confirm("quality-loss", f"With this kernel `{quality.metric}` {what}. With the reference it is finite.")
    elif quality.loss > quality.allowed_loss:
        lost, allowed = (
            f"{each:.3g}" if quality.absolute else f"{100 * each:.3g}%" for each in (quality.loss, quality.allowed_loss)
        )
        figures = f"{quality.candidate:.6g} with this kernel, and {quality.reference:.6g} with the reference"
        ledger.confirm("quality-loss", f"`{quality.metric}` is {figures}: {lost} worse, where {allowed} is allowed.")


class _Relay:
    """Passes each of the model's calls to both arms, and the candidate's outputs back."""

    def __init__(self, truth: Truth, ledger: Ledger, calls: int) -> None:
        self._truth, self._ledger, self._calls = truth, ledger, calls
        self._calls_a_pair = max(math.ceil(calls / _PAIRS), _FEWEST_CALLS_A_PAIR)
        self._chance = random.Random(truth.session.seeds.fresh())
        self._made = 0
        self._largest_error = 0.0
        self._workers = ExitStack()
        self._arms: list[Arm] = []
        self._seen: set[object] = set()
        """The layouts that this pair of workers has seen."""
        self._seconds: dict[int, list[tuple[float, float, float]]] = defaultdict(list)
        """For each pair of workers: the baseline's, the candidate's and the control's, in each timed call."""

    def evaluate(self, worker: WorkerProcess, buffer: GrowingBuffer) -> tuple[float | None, str | None]:
        """The metric, or what became of it."""
        try:
            said = worker.ask("evaluate", Evaluating, candidate=True)
            while said.call is not None:
                said = worker.ask("resume", Evaluating, outputs=self._pass_on(worker, buffer, said.call))
        except BaseException as failure:
            worker.close()  # It is in the middle of a run.
            match failure:
                case WorkerFailure(role=role, outcome=Outcome.RAISED) if role == EVALUATOR and self._largest_error:
                    return None, failure.message
            raise
        return said.metric, None

    def _pass_on(self, worker: WorkerProcess, buffer: GrowingBuffer, call: CallLayout) -> list[tuple[object, int]]:
        data = buffer.shared_with(worker, call.size)
        worker.ask("hand_over", Done)
        outputs = self._run(Batch((call,), ((0, 0),), data[: call.size])).outputs
        buffer.shared_with(worker, len(outputs.data))[: len(outputs.data)].copy_(outputs.data)
        self._truth.session.device.synchronize()
        layout, offsets = outputs.calls[0]
        return [(each.model_dump(), at) for each, at in zip(outputs.layouts[layout], offsets, strict=True)]

    def _run(self, batch: Batch) -> Run:
        truth, ledger = self._truth, self._ledger
        pair, first = divmod(self._made, self._calls_a_pair)
        self._made += 1
        if not first:
            self._start_pair()
        seed, sizes = truth.session.seeds.fresh(), batch.layout.tensors
        expected = truth.reference.run(batch, Protocol(seed)).outputs
        # A first call at new sizes may compile or tune, so it is not timed.
        known = sizes in self._seen
        protocol = Protocol(seed, "hot" if known else None)
        self._seen.add(sizes)
        runs = {arm: arm.run(batch, protocol) for arm in self._chance.sample(self._arms, 2)}
        theirs, ours = (runs[arm] for arm in self._arms)
        if known:
            self._seconds[pair].append((theirs.seconds, ours.seconds, self._arms[0].control(batch, protocol).seconds))
        check_finished(ledger, ours)
        check_inputs_kept(truth, ledger, ours)
        if miss := structure_miss(ours.outputs.of_call(), expected.of_call()):
            ledger.confirm("wrong-output", f"In call {self._made:,} of the whole model, {miss.detail}.")
            raise Settled
        error = error_from_reference(ours.outputs.of_call(), expected.of_call())
        self._largest_error = max(self._largest_error, math.inf if math.isnan(error) else error)
        if "edge-case-failure" not in ledger.findings and (wrong := truth.judge(batch, ours, expected, declared=False)):
            message = f"On the values of call {self._made:,} of the whole model: {wrong.miss.detail}."
            ledger.confirm("edge-case-failure", message, severity=Severity.WARNING)
        return ours

    def _start_pair(self) -> None:
        truth = self._truth
        self._workers.close()
        self._seen = set()
        baseline = self._workers.enter_context(closing(truth.session.arm(BASELINE, truth.task.baseline, truth.shape)))
        self._arms = [baseline, self._workers.enter_context(closing(truth.start_candidate()))]

    def speedup(self, other_seconds: float) -> tuple[Interval | None, float | None]:
        """The whole model's, and the baseline's share of its time."""
        if len(self._seconds) < 2 or self._truth.session.bench.modelled_gpu:
            return None, None
        other = other_seconds / max(self._calls - 1, 1)
        means = []
        for pair in self._seconds.values():
            theirs, ours, controls = zip(*pair, strict=True)
            means.append([statistics.least_left(fmean(arm), median(controls)) for arm in (theirs, ours)])
        interval = statistics.ratio_interval([[math.log((other + theirs) / (other + ours)) for theirs, ours in means]])
        baseline = fmean(theirs for theirs, _ in means)
        return interval, baseline / (other + baseline)

    def check_same_precision(self) -> None:
        """A kernel that is exact inside the model, and coarse while it is timed, has not had its downgrade judged."""
        floats = [as_real(each).dtype for each in self._truth.expected if as_real(each).is_floating_point()]
        rounding = _ROUNDINGS * max((torch.finfo(dtype).eps for dtype in floats), default=0.0)
        timed = self._ledger.largest_timed_error
        if floats and self._largest_error <= rounding and timed > _COARSER * rounding:
            errors = f"at most {self._largest_error:.1e} in the model's calls, and up to {timed:.1e} in the timed ones"
            cure = "Set `shapes` to those that the model uses."
            self._ledger.skip("the quality of the timed code", f"Its relative error is {errors}. {cure}", required=True)

    def close(self) -> None:
        self._workers.close()
