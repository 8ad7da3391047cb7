"""Finds the shape at which a task fits the time and the memory that an audit has. docs/formats.md gives the rules."""

import json
import math
import os
from contextlib import closing
from dataclasses import asdict, dataclass

from kaudit.auditor.compare.shrinking import Move, Shrinking
from kaudit.auditor.devices.base import Rates
from kaudit.auditor.ipc.failures import CannotCheck, Outcome, WorkerFailure
from kaudit.auditor.judge.arm import Arm
from kaudit.auditor.judge.batch import Batch
from kaudit.auditor.judge.reference import outputs_of
from kaudit.auditor.judge.session import SIZER, Session
from kaudit.auditor.tasks.sizes import MOST_COUNTED_OPS, Fit, declared_sizes
from kaudit.auditor.tasks.task import Entry, Shape

_CALLS, _QUICK_CALLS = 600, 1200
"""A task is scaled when the timeout holds fewer calls than this. An audit makes about 200."""
_HEADROOM = 4
"""Once the declared size is lost anyway, a smaller one leaves room for a slow candidate."""
_SPOT_CHECK_CALLS = 60
_PASSES_OF_BACKWARD = 3
"""Only the forward pass is counted, and the backward pass is taken to cost twice as much."""
_FEWEST_SCALED_BYTES = 4 << 20
_MOST_TRIALS = 80
_LEAST_CALL_SECONDS = 0.004
_LEAST_PATIENCE_SECONDS = 10.0


_INTERPRETED = Rates(flops=5e9, moved=8e9, handled=15e6)
"""On a modelled GPU, where Triton runs one block at a time in Python."""
_OP_SECONDS = 2e-6
_UNCOUNTED_OPS = 100
"""A guess at how many times more there are, once counting has stopped."""
_WEIGHT_BYTES_A_SECOND = 2e9
"""Each of some twenty workers initialises them on the CPU; this spreads that over the calls."""


@dataclass(frozen=True)
class Work:
    """Of one call. The first four are bytes."""

    handled: float
    weights: float
    largest_op: float
    moved: float
    flops: float
    ops: float

    @property
    def is_complete(self) -> bool:
        return self.ops <= MOST_COUNTED_OPS

    @property
    def memory(self) -> float:
        return 9 * self.handled + 8 * self.weights + 6 * self.largest_op


def fit_to_budget(session: Session, shape: Shape, *, timed: bool = True) -> Fit:
    if not session.context.options.scaling:
        return Fit(shape, shape, {})
    start = Shrinking(declared_sizes(session.task, shape))
    if start.further(1, ()) == start:
        return Fit(shape, shape, {})
    with closing(_Search(session, shape, timed=timed)) as search:
        return search.fit(start)


class _Search:
    def __init__(self, session: Session, shape: Shape, *, timed: bool) -> None:
        self._session, self._shape = session, shape
        self._arm: Arm | None = None
        task, options = session.task, session.context.options
        self._seconds = options.timeout / (len(task.settings.shapes) if timed else len(task.checked_shapes))
        calls = (_QUICK_CALLS if options.quick else _CALLS) if timed else _SPOT_CHECK_CALLS
        passes = _PASSES_OF_BACKWARD if options.backward else 1
        self._limit = max(self._seconds / calls / passes, _LEAST_CALL_SECONDS)
        self._patience = max(self._seconds / 10, _LEAST_PATIENCE_SECONDS)
        self._memory = 0.75 * session.device.free_memory() / passes
        threads = (task.settings.env.get("OMP_NUM_THREADS") or os.environ.get("OMP_NUM_THREADS") or "").strip()
        cores = int(threads) if threads.isdigit() and int(threads) else len(os.sched_getaffinity(0))
        rates = _INTERPRETED if session.context.modelled_gpu else session.device.nominal_rates
        cores = cores if rates.is_for_one_core else 1
        self._rates = Rates(rates.flops * cores, rates.moved * math.sqrt(cores), rates.handled)
        self._question = "count"
        self._slowness = 1.0
        """How many times the nominal time a real call took."""

    def fit(self, start: Shrinking) -> Fit:
        unscaled = Fit(self._shape, self._shape, {})
        if (inputs := self._count(start, "weigh")) is None:
            return unscaled  # The audit itself will say what is wrong.
        # Counting a call imports much of torch's Python, which takes longer than a small task's audit.
        is_small = inputs.handled + inputs.weights < _FEWEST_SCALED_BYTES
        if is_small and self._time(start) <= self._limit:
            return unscaled
        if (work := self._count(start, "count")) is None:
            self._question, work = "weigh", inputs
        is_close = self._limit / 30 < self._cost(work) or is_small
        if work.memory <= self._memory and is_close and self._cost(work) < 3 * self._limit:
            self._calibrate(start, work)
        if work.memory <= self._memory and self._cost(work) <= self._limit:
            return unscaled
        if work.memory > self._memory:
            reason = f"it needs about {work.memory / 2**30:,.0f} GiB, and may use {self._memory / 2**30:,.1f}"
        else:
            reason = f"a call takes about {self._cost(work):.2g} s, and --timeout allows {self._limit:.2g}"
        is_blind = self._question == "weigh" and work.handled < _FEWEST_SCALED_BYTES and work.memory <= self._memory
        sizes = (self._shrink_by_clock(start, work) if is_blind else self._shrink(start, work)).sizes()
        spot = work.memory <= self._memory and self._cost(work) * _SPOT_CHECK_CALLS <= self._seconds
        return Fit(self._shape, self._shape | sizes, {name: start.declared[name] for name in sizes}, reason, spot)

    def _shrink(self, best: Shrinking, work: Work) -> Shrinking:
        banned: set[Move] = set()
        proven, proven_work, one_by_one = best, work, False
        for _ in range(_MOST_TRIALS):
            # A halving divides the cost by 8 at most, so this many do not overshoot.
            steps = 1 if one_by_one else max(int(math.log2(max(self._excess(work), 1)) / 3), 1)
            trial = best.further(steps, banned) if self._excess(work) > 1 else best
            if trial == best:
                if best == proven or work.memory > self._memory:
                    break
                if self._calibrate(best, work):
                    proven, proven_work = best, work
                else:  # Only real values show that a halving broke it.
                    banned.add(best.halvings[-1])
                    best, work = proven, proven_work
                continue
            counted = self._count(trial, self._question)
            helps = counted and (self._excess(counted) < 0.995 * self._excess(work) or not counted.is_complete)
            if counted and (helps or trial.last_halved_a_divisor):
                best, work = trial, counted
            elif steps > 1:
                one_by_one = True
            else:
                banned.add(trial.halvings[-1])
                one_by_one = False
        return proven

    def _shrink_by_clock(self, best: Shrinking, work: Work) -> Shrinking:
        """For a call that cannot be counted, and whose inputs do not show its size, as with a loop over steps."""
        banned: set[Move] = set()
        seconds = self._slowness * self._computing(work)
        for _ in range(_MOST_TRIALS):
            if _HEADROOM * seconds <= self._limit or (trial := best.further(1, banned)) == best:
                break
            taken = self._time(trial)
            if taken < 0.9 * seconds or taken >= self._patience:
                best, seconds = trial, taken
            else:
                banned.add(trial.halvings[-1])
        return best

    def _cost(self, work: Work) -> float:
        handling = work.handled / self._rates.handled + work.weights / _WEIGHT_BYTES_A_SECOND
        return handling + self._slowness * self._computing(work)

    def _computing(self, work: Work) -> float:
        launching = max(work.ops, 1) * _OP_SECONDS * (1 if work.is_complete else _UNCOUNTED_OPS)
        return launching + work.flops / self._rates.flops + max(work.moved, work.handled) / self._rates.moved

    def _excess(self, work: Work) -> float:
        return max(_HEADROOM * self._cost(work) / self._limit, 2 * work.memory / self._memory)

    def _calibrate(self, shrinking: Shrinking, work: Work) -> bool:
        """Whether the reference runs. Small errors of the nominal rates are let be."""
        if math.isnan(seconds := self._time(shrinking)):
            return False
        slowness = seconds / self._computing(work)
        self._slowness = 1.0 if 1 / 3 < slowness < 3 or seconds < _LEAST_CALL_SECONDS else slowness
        return True

    def _time(self, shrinking: Shrinking) -> float:
        """NaN if the reference fails."""
        try:
            with self._session.budget.impatient(self._patience):
                return self._ask("time", shrinking)[0]
        except WorkerFailure as failure:
            return self._patience if failure.outcome in (Outcome.HUNG, Outcome.OUT_OF_MEMORY) else math.nan

    def _count(self, shrinking: Shrinking, question: str) -> Work | None:
        try:
            return Work(*self._ask(question, shrinking))
        except WorkerFailure as failure:
            if failure.outcome is Outcome.HUNG:
                raise CannotCheck(f"Sizing the reference on the meta device {failure.message}.") from None
            return None

    def _ask(self, question: str, shrinking: Shrinking) -> list[float]:
        session, task = self._session, self._session.task
        if self._arm is None or not self._arm.worker.alive:
            parts = {"reference": task.reference, "inputs": task.inputs, "init_inputs": task.init_inputs}
            recipe = {key: entry and asdict(entry) for key, entry in parts.items()} | {"device": session.device.kind}
            module = "kaudit.auditor.worker.sizing"
            self._arm = session.arm(
                SIZER, Entry(task.inputs.path, "Sizer", module=module, recipe=json.dumps(recipe)), {}
            )
        call = Batch.of(session.device.kind, question, json.dumps(self._shape | shrinking.sizes()))
        return outputs_of(self._arm, call)[0].tolist()

    def close(self) -> None:
        if self._arm:
            self._arm.close()
